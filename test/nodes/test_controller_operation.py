"""Operating `controller_node`: output topic, enabling, dry run, parameters and simulation time."""

import numpy as np
import pytest
from command_logs import DT_NS, FLOAT_ARRAY, step_servo, write_servo_bag
from node_controllers import LONG_TIMEOUTS
from rcl_interfaces.srv import DescribeParameters
from rclpy.parameter import Parameter
from rclpy.time import Time
from rosgraph_msgs.msg import Clock
from sensor_msgs.msg import JointState
from std_msgs.msg import Float64MultiArray
from std_srvs.srv import SetBool

import koopman_ros as kr
from koopman_ros.nodes.controller import ControllerNode, ControllerParameters

COMMAND_TOPIC = "/arm_controller/commands"


@pytest.fixture(scope="module")
def controller_path(tmp_path_factory):
    directory = tmp_path_factory.mktemp("servo")
    bag = write_servo_bag(directory / "bag", COMMAND_TOPIC, FLOAT_ARRAY, ["data[0]"])
    kr.train_controller(bag, verify=False).save(directory / "controller")
    return str(directory / "controller")


class Servo:
    """A joint that keeps its last command, in lockstep with a new `ControllerNode`."""

    def __init__(self, graph, controller_path, parameters, topic=COMMAND_TOPIC, **options):
        self.graph = graph
        self.position = np.array([-0.4])
        self.row = 0
        self.node = graph.add_node(
            ControllerNode({"controller": controller_path} | LONG_TIMEOUTS | parameters, **options)
        )
        self.commands = graph.collect_messages(Float64MultiArray, topic)
        self.publisher = graph.create_publisher(JointState, "joint_states")
        graph.wait_until(self.node._setpoint_publishers[0].get_subscription_count)

    def run(self, row_count):
        """Simulate `row_count` samples, and return the commands that answered them."""
        command_count = len(self.commands)
        for _ in range(row_count):
            self.row += 1
            expected_count = len(self.commands) - self.node.response_count
            state = JointState(name=["j0"], position=self.position.tolist())
            state.header.stamp = Time(nanoseconds=self.row * DT_NS).to_msg()
            self.publisher.publish(state)
            self.graph.wait_until(
                lambda count=expected_count: (
                    self.node.runner.stamp_ns == self.row * DT_NS
                    and len(self.commands) - self.node.response_count == count
                )
            )
            if self.commands[command_count:]:
                self.position = step_servo(self.position, self.commands[-1].data)
        return [command.data[0] for command in self.commands[command_count:]]

    def set_enabled(self, is_enabled):
        assert self.graph.call_service(
            SetBool, "/controller/enable", SetBool.Request(data=is_enabled)
        ).success

    def set_reference(self, value):
        assert self.node.set_parameters([Parameter("reference", value=f"*j0={value}")])[0].successful


def test_disabling_holds_the_command_and_enabling_restarts_from_the_new_pose(graph, controller_path):
    servo = Servo(graph, controller_path, {"start_enabled": False, "reference": "*j0=0.5"})
    assert servo.run(3) == []
    assert graph.wait_for_status("controller")["message"] == "disabled"
    servo.set_enabled(True)
    commands = servo.run(3)
    assert len(commands) == 3

    servo.set_enabled(False)
    graph.wait_until(lambda: len(servo.commands) == 4)
    assert servo.commands[-1].data[0] == commands[-1]
    servo.position = np.array([0.0])  # moved by another node
    assert servo.run(5) == []

    servo.set_enabled(True)
    assert servo.run(3) == []  # the earlier reference is not resumed
    servo.set_reference(0.0)
    assert servo.run(3) == pytest.approx([0.0] * 3, abs=1e-3)


def test_dry_run_publishes_only_on_its_own_topic(graph, controller_path):
    parameters = {"dry_run": True, "reference": "*j0=0.5"}
    servo = Servo(graph, controller_path, parameters, "/controller/dry_run")
    assert servo.run(40)[-1] == pytest.approx(0.5, abs=1e-2)
    for topic in (COMMAND_TOPIC, f"{COMMAND_TOPIC}/_lock", "/setpoint", "/plan"):
        assert graph.node.count_publishers(topic) == 0


@pytest.mark.parametrize(
    ("parameters", "ros_args"), [({"output_topic": "other"}, []), ({}, ["-r", "setpoint:=other"])]
)
def test_parameter_or_remapping_replaces_the_output_topic(graph, controller_path, parameters, ros_args):
    servo = Servo(graph, controller_path, parameters, "/other", cli_args=["--ros-args", *ros_args])
    servo.set_reference(0.0)
    assert len(servo.run(2)) == 2
    assert graph.node.count_publishers(COMMAND_TOPIC) == 0


def test_parameters_have_descriptions_and_ranges(graph, controller_path):
    graph.add_node(ControllerNode({"controller": controller_path}))
    request = DescribeParameters.Request(names=list(ControllerParameters.model_fields))
    response = graph.call_service(DescribeParameters, "/controller/describe_parameters", request)
    descriptors = {descriptor.name: descriptor for descriptor in response.descriptors}
    assert descriptors.keys() == ControllerParameters.model_fields.keys()
    assert all(descriptor.description for descriptor in descriptors.values())
    assert descriptors["stale_after"].floating_point_range[0].from_value == 0


def test_measurements_become_stale_in_simulation_time(graph, controller_path):
    ros_args = ["--ros-args", "-p", "use_sim_time:=true"]
    servo = Servo(graph, controller_path, {"stale_after": 0.2, "reference": "*j0=0.5"}, cli_args=ros_args)
    clock_publisher = graph.create_publisher(Clock, "/clock")

    def set_time(time_ns):
        clock_publisher.publish(Clock(clock=Time(nanoseconds=time_ns).to_msg()))
        graph.wait_until(lambda: servo.node.get_simulation_time_ns() == time_ns)

    set_time(DT_NS)
    servo.run(1)
    for _ in range(2):  # a pause of at least one diagnostics period, which is five times `stale_after`
        graph.wait_for_status("controller")
    assert not servo.node.failure_counts
    set_time(20 * DT_NS)
    graph.wait_until(lambda: servo.node.failure_counts["the measurements are stale"])
