"""What the ROS nodes compute, without ROS: serialized messages in, serialized messages out.

`forecaster` and `health_monitor` serve a model, `controller_runner` a controller, and `playback` a bag.
"""
