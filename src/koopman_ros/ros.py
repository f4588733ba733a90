"""Helpers for programs that run ROS 2 nodes beside this package's. Importing this module requires rclpy."""

from koopman_ros.nodes.support.domain import isolate_domain
from koopman_ros.nodes.support.executor import create_executor, spin_until

__all__ = ["create_executor", "isolate_domain", "spin_until"]
