"""ROS 2 nodes: one executable a module, their shared code in `support`, and `koopman demo` in `demo`.

This is the only package that imports rclpy. Nodes move messages; the computation is in `koopman_ros.serving`.
"""

from koopman_ros.nodes import launch_end

# Before the node's module is imported, so that an import error ends the launch instead of a respawn loop.
if launch_end.is_node_executable():
    launch_end.set_end_launch_on_exit(True)
