"""A learned model in place of the robot."""

import numpy as np
import pytest
from command_logs import pack_trajectory
from node_controllers import LONG_TIMEOUTS
from rclpy.serialization import deserialize_message
from sensor_msgs.msg import JointState

import koopman_ros as kr
from koopman_ros.nodes.controller import ControllerNode
from koopman_ros.nodes.model_plant import ModelPlantNode
from koopman_ros.serving.model_plant import ModelPlant


def test_controller_node_swings_up_the_model_on_the_logged_topics(graph, tmp_path):
    path = str(tmp_path / "controller")
    kr.train_controller("pendulum", episodes=6, verify=False).save(path)
    states, commands = (graph.collect_messages(JointState, topic) for topic in ("joint_states", "command"))
    parameters = {"model": path, "start": ["*.pivot=0.3"], "lockstep": True, "real_time_factor": 5.0}
    plant_node = graph.add_node(ModelPlantNode(parameters))
    graph.wait_until(lambda: len(states) > 5)
    assert list(states[-1].position) == [0.3]

    graph.add_node(ControllerNode({"controller": path} | LONG_TIMEOUTS))
    graph.wait_until(lambda: abs(abs(states[-1].position[0]) - np.pi) + abs(states[-1].velocity[0]) < 0.01)
    assert max(abs(command.effort[0]) for command in commands) > 5
    assert not plant_node.plant.rejected_count


def test_trajectory_command_drives_the_model():
    commands = np.random.default_rng(0).normal(size=(300, 1))
    names = (["/joint_states.position.hip"], ["/arm/joint_trajectory.positions.hip"])
    data = kr.Dataset.from_arrays(np.roll(commands, 1), commands, 0.1, *names)
    topics = {"arm/joint_trajectory": {"type": "trajectory_msgs/msg/JointTrajectory"}}
    model = kr.train(data.replace_schema(sampling={"topics": topics}), kind="linear", history=1)
    plant = ModelPlant(model, np.zeros(1), {}, 0.0, 0)
    assert (plant.command_topic, list(plant.topic_types)) == ("arm/joint_trajectory", ["joint_states"])
    plant.receive_command(pack_trajectory(["hip"], [0.0, 0.1], [[[0.5]], [[0.7]]]), 10**9)
    positions = []
    for stamp_ns in 10**8 * np.arange(10, 13):
        plant.step(int(stamp_ns))
        payload = plant.serialize_measurements(0)["joint_states"]
        positions.append(deserialize_message(payload, JointState).position[0])
    assert positions == pytest.approx([0.5, 0.7, 0.7], abs=1e-3)
