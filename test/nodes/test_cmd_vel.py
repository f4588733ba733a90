"""`cmd_vel` on the gait and controller nodes: both message types, and the default timeout."""

import sys

import pytest
from geometry_msgs.msg import Twist, Vector3
from node_controllers import create_speed_controller_node
from sensor_msgs.msg import JointState
from std_msgs.msg import String

from koopman_ros.nodes.controller import ControllerNode
from koopman_ros.nodes.gait import GaitNode

WAIT_TIMEOUT = 30.0  # [s]
TELEOP_PROGRAM = """
import sys
from geometry_msgs.msg import Twist, TwistStamped, Vector3
from koopman_ros.nodes.support.base_node import BaseNode
from koopman_ros.nodes.support.runtime import run_node
from koopman_ros.io.settings import Settings

def create_teleop():
    twist = Twist(linear=Vector3(x=float(sys.argv[2])))
    message = twist if sys.argv[1] == "Twist" else TwistStamped(twist=twist)
    node = BaseNode("teleop", Settings)
    publisher = node.create_publisher(type(message), "cmd_vel", 10)
    node.create_steady_timer(0.05, lambda: publisher.publish(message))
    return node

run_node(create_teleop)
"""


@pytest.fixture(params=["gait", "controller"])
def start_node(request, graph, tmp_path):
    """Starts the node with the given parameters, and returns a getter of its commanded forward speed."""

    def start_gait(**parameters):
        node = graph.add_node(GaitNode({"follow_episodes": False, "gait": "trot", **parameters}))
        states = graph.create_publisher(JointState, "joint_states")
        graph.node.create_timer(0.05, lambda: states.publish(JointState()))
        return lambda: node.runner.driver.command.velocity[0]

    def start_controller(**parameters):
        node = graph.add_node(create_speed_controller_node(tmp_path, **parameters))
        return lambda: node.controller.reference[-1, 0]

    return start_gait if request.param == "gait" else start_controller


def test_speed_is_zero_by_default_after_cmd_vel_ends(graph, start_node):
    get_speed = start_node()
    publisher = graph.create_publisher(Twist, "cmd_vel")
    graph.wait_until(lambda: get_speed() == 0.3 or publisher.publish(Twist(linear=Vector3(x=0.3))))
    graph.wait_until(lambda: get_speed() == 0, WAIT_TIMEOUT)


def test_subscription_follows_the_published_type(graph, start_node):
    get_speed = start_node(cmd_vel_timeout=0.0)
    # Each teleop is a process of its own, since DDS allows a process one type for each topic.
    for message_type, speed in [("TwistStamped", 0.2), ("Twist", 0.3), ("TwistStamped", 0.4)]:
        teleop = graph.start_process([sys.executable, "-c", TELEOP_PROGRAM, message_type, str(speed)])
        graph.wait_until(lambda speed=speed: get_speed() == speed, WAIT_TIMEOUT)
        teleop.stop()


def test_unsupported_type_is_reported(graph):
    graph.add_node(GaitNode())
    graph.create_publisher(String, "cmd_vel", subscriber_count=0)
    graph.wait_for_status(
        "gait", lambda status: "ignoring std_msgs/msg/String on /cmd_vel" in status["message"]
    )


def test_controller_does_not_track_its_own_output(graph, tmp_path):
    original = graph.add_node(create_speed_controller_node(tmp_path))
    parameters = original.settings.model_dump()
    node = graph.add_node(
        ControllerNode(parameters, namespace="base", cli_args=["--ros-args", "-r", "setpoint:=cmd_vel"])
    )
    status = graph.wait_for_status("/base/controller")
    assert "cmd_vel" not in status["message"]
    assert node.count_subscribers("/base/cmd_vel") == 0
