"""The controller node on real topics."""

import time
from dataclasses import replace

import numpy as np
import pytest
from command_logs import FLOAT_ARRAY, design_servo_controller, write_servo_bag
from diagnostic_msgs.msg import DiagnosticArray, DiagnosticStatus
from node_controllers import LONG_TIMEOUTS
from sensor_msgs.msg import JointState
from std_msgs.msg import Float64MultiArray
from toy_control import create_building_controller

from koopman_ros.errors import KoopmanError
from koopman_ros.nodes.controller import ControllerNode
from koopman_ros.nodes.logger import LoggerNode
from koopman_ros.nodes.structure import StructureNode
from koopman_ros.plants import load_config
from koopman_ros.plants.structure import create_scenario

JOINTS = ["floor_1", "floor_2", "floor_3", "stroke"]


def test_loop_across_processes_equals_the_offline_loop_in_every_episode(graph, tmp_path):
    controller = create_building_controller()
    controller.save(tmp_path / "controller")
    expected = []
    for episode in range(2):
        plant = create_scenario(load_config("structure"), 0, episode).plant
        controller.reset()
        expected += [plant.step(controller.command(plant.measure()))[0] for _ in range(100)]

    commands = graph.collect_messages(JointState, "/site/command")
    process = graph.start_node(
        "controller", namespace="/site", controller=tmp_path / "controller", **LONG_TIMEOUTS
    )
    sweep = {"episodes": 2, "duration": 0.5, "real_time_factor": 0.0, "driver": "topic", "timeout": 60.0}
    graph.add_node(StructureNode(sweep, namespace="/site"))
    graph.wait_until(lambda: len(commands) == 200)
    assert np.count_nonzero(expected) > 190
    np.testing.assert_equal([command.effort[0] for command in commands], expected)
    process.stop()


def start_controller_node(graph, tmp_path, safe_command, **parameters):
    create_building_controller(slice(4), safe_command=safe_command).save(tmp_path / "controller")
    node = graph.add_node(
        ControllerNode({"controller": str(tmp_path / "controller")} | LONG_TIMEOUTS | parameters)
    )
    setpoints = graph.collect_messages(JointState, "setpoint")
    publisher = graph.create_publisher(JointState, "joint_states")
    graph.wait_until(lambda: node._setpoint_publishers[0].get_subscription_count())
    sample = JointState(name=JOINTS, position=[1.0, 2.0, 3.0, 4.0])
    sample.header.stamp.sec = 5
    return node, setpoints, lambda: publisher.publish(sample)


@pytest.mark.parametrize("safe_command", ["zero", "hold"])
def test_stale_measurements_give_the_safe_command_and_a_diagnostic(graph, tmp_path, safe_command):
    _, setpoints, publish_sample = start_controller_node(graph, tmp_path, safe_command, stale_after=0.05)
    assert "/joint_states.position.floor_1" in graph.wait_for_status("controller")["message"]
    assert not setpoints
    publish_sample()
    graph.wait_until(lambda: len(setpoints) >= 2)
    command, fallback = (setpoint.effort[0] for setpoint in setpoints[:2])
    assert command != 0 and fallback == (command if safe_command == "hold" else 0)
    assert graph.wait_for_status("controller", lambda status: "stale" in status["message"])["answered"] == "1"


def test_safe_command_is_published_on_shutdown(graph, tmp_path):
    node, setpoints, publish_sample = start_controller_node(graph, tmp_path, "zero")
    publish_sample()
    graph.wait_until(lambda: setpoints)
    graph.remove_node(node)
    graph.wait_until(lambda: len(setpoints) == 2)
    assert setpoints[0].effort[0] != 0 == setpoints[1].effort[0]


def test_missing_file_is_rejected(graph, tmp_path):
    assert (
        "no controller file" in graph.start_node("controller", controller=tmp_path / "absent").expect_error()
    )


@pytest.mark.parametrize("parameter", ["mapping", "reference"])
def test_entry_without_an_equals_sign_is_rejected(graph, tmp_path, parameter):
    create_building_controller().save(tmp_path / "controller")
    with pytest.raises(KoopmanError, match=f"'knee' in `{parameter}` is not of the form"):
        ControllerNode({"controller": str(tmp_path / "controller"), parameter: "knee"})


@pytest.mark.parametrize("node_name", ["controller", "renamed"])
def test_second_controller_in_a_namespace_is_rejected_and_the_first_continues(graph, tmp_path, node_name):
    _, setpoints, publish_sample = start_controller_node(graph, tmp_path, "zero")
    second = graph.start_node("controller", "-r", f"__node:={node_name}", controller=tmp_path / "controller")
    graph.wait_until(lambda: second.poll() is not None or "controlling with" in second.output)
    assert "controlling with" not in second.output
    assert "/controller already publishes commands on /setpoint" in second.expect_error()
    publish_sample()
    graph.wait_until(lambda: setpoints)
    assert setpoints[0].effort[0] != 0


def test_exactly_one_of_two_simultaneous_controllers_starts(graph, tmp_path):
    create_building_controller().save(tmp_path / "controller")
    processes = [graph.start_node("controller", controller=tmp_path / "controller") for _ in range(2)]

    def count_started():
        return sum("controlling with" in process.output for process in processes)

    graph.wait_until(lambda: count_started() == 2 or any(process.poll() is not None for process in processes))
    (rejected_process,) = [process for process in processes if process.poll() is not None]
    assert "already publishes" in rejected_process.expect_error()
    graph.wait_for_status("controller")
    assert count_started() == 1


def test_lock_blocks_neither_another_namespace_nor_a_replacement(graph, tmp_path):
    first, _, _ = start_controller_node(graph, tmp_path, "zero")
    parameters = {"controller": str(tmp_path / "controller")}
    graph.add_node(ControllerNode(parameters, namespace="/other"))
    graph.remove_node(first)
    graph.add_node(ControllerNode(parameters))
    assert (
        "waiting for /joint_states"
        in graph.wait_for_status("controller", lambda status: "other" not in status["message"])["message"]
    )


def test_logger_does_not_record_the_lock_topic(graph, tmp_path):
    start_controller_node(graph, tmp_path, "zero")
    logger = graph.add_node(LoggerNode({"out": str(tmp_path / "bags")}))
    graph.wait_until(lambda: "/setpoint" in logger._subscription_manager.topics)
    assert not [topic for topic in logger._subscription_manager.topics if topic.endswith("_lock")]


def create_sample(position, stamp_ns):
    sample = JointState(name=["j0", "j1"], position=position)
    sample.header.stamp.sec, sample.header.stamp.nanosec = divmod(stamp_ns, 10**9)
    return sample


def test_parameters_supply_what_a_controller_file_does_not_store(graph, tmp_path):
    bag = write_servo_bag(tmp_path / "bag", "/commands", FLOAT_ARRAY, ["data[0]", "data[1]"])
    controller = design_servo_controller(bag, ["commands.data"])
    del controller.wiring.schema.sampling["topics"]["commands"]["array_lengths"]
    controller.wiring = replace(
        controller.wiring, feedback_sensors={}, safe_command="auto", holding_offsets={}
    )
    controller.save(tmp_path / "controller")
    parameters = {"controller": str(tmp_path / "controller"), "sensor_ranges": "*j0=-0.5:0.5"} | LONG_TIMEOUTS
    missing_parameters = {
        "array_lengths": "data=3",
        "constant_fields": "commands.data[2]=0.9",
        "safe_command": "hold",
        "initial_command": ["commands.data[0]=*position.j0", "commands.data[1]=0.25"],
    }
    for name, value in missing_parameters.items():
        with pytest.raises(KoopmanError, match=f"`{name}`"):
            ControllerNode(parameters)
        parameters[name] = value
    node = graph.add_node(ControllerNode(parameters))
    setpoints = graph.collect_messages(Float64MultiArray, "setpoint")
    publisher = graph.create_publisher(JointState, "joint_states")
    graph.wait_until(
        lambda: (
            graph.node.count_publishers("/setpoint")
            and node._setpoint_publishers[-1].get_subscription_count()
        )
    )
    publisher.publish(create_sample([-0.3, 0.0], 10**9))
    graph.wait_for_status("controller", lambda status: "holding the pose" in status["message"])
    assert node.controller.last_command.tolist() == [-0.3, 0.25]
    node.controller.track([-0.3, 0.0])
    publisher.publish(create_sample([-0.3, 0.0], 10**9 + 20_000_000))
    graph.wait_until(lambda: setpoints)
    assert setpoints[0].data[2] == 0.9
    publisher.publish(create_sample([0.6, 0.0], 2 * 10**9))
    graph.wait_for_status(
        "controller", lambda status: "j0 is outside its plausible range" in status["message"]
    )


@pytest.mark.parametrize(("position", "age", "cause"), [(999.0, 0, "plausible range"), (0.0, 900, "late")])
def test_invalid_measurement_gives_the_safe_command_and_an_error(graph, tmp_path, position, age, cause):
    bag = write_servo_bag(
        tmp_path / "bag", "/command", "sensor_msgs/msg/JointState", ["effort.j0", "effort.j1"]
    )
    design_servo_controller(bag, ["command.effort"]).save(tmp_path / "controller")
    node = graph.add_node(ControllerNode({"controller": str(tmp_path / "controller")} | LONG_TIMEOUTS))
    setpoints = graph.collect_messages(JointState, "setpoint")
    diagnostics = graph.collect_messages(DiagnosticArray, "/diagnostics")
    publisher = graph.create_publisher(JointState, "joint_states")
    graph.wait_until(lambda: node._setpoint_publishers[0].get_subscription_count())
    publisher.publish(create_sample([position, 0.0], (int(time.time()) - age) * 10**9))
    graph.wait_until(lambda: setpoints)
    assert list(setpoints[0].effort) == [0, 0]
    graph.wait_until(lambda: diagnostics and cause in diagnostics[-1].status[0].message)
    assert diagnostics[-1].status[0].level == DiagnosticStatus.ERROR
