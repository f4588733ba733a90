"""Included by the other launch files: `ros2 launch` exits with status 1 if one of this package's nodes fails.

It otherwise ignores the status of its processes, and XML launch files have no event handlers.
"""

from launch.actions import RegisterEventHandler
from launch.event_handlers import OnProcessExit
from launch.events.process import ProcessExited
from launch.utilities import normalize_to_list_of_substitutions, perform_substitutions
from launch_ros.actions import Node

from launch import LaunchContext, LaunchDescription


def check_exit_status(event: ProcessExited, context: LaunchContext) -> None:
    """Raise on a non-zero exit status, or on a fatal signal to a node that is not respawned."""
    if not isinstance(event.action, Node) or not is_own_node(event.action, context):
        return
    is_respawned = bool((event.env or {}).get("KOOPMAN_LAUNCH"))
    was_killed = event.returncode < 0 and not context.is_shutdown
    if event.returncode > 0 or (was_killed and not is_respawned):
        raise RuntimeError(
            f"{event.process_name} failed with status {event.returncode}; see its output above"
        )


def is_own_node(node: Node, context: LaunchContext) -> bool:
    """Return whether `node` belongs to this package."""
    package = perform_substitutions(context, normalize_to_list_of_substitutions(node.node_package or ""))
    return package == "koopman_ros"


def generate_launch_description() -> LaunchDescription:
    """Register the exit handler."""
    return LaunchDescription([RegisterEventHandler(OnProcessExit(on_exit=check_exit_status))])
