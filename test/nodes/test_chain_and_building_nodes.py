"""The chain and building nodes reproduce the offline simulations."""

import numpy as np
from sensor_msgs.msg import JointState

from koopman_ros.nodes.msd import MsdNode
from koopman_ros.nodes.structure import StructureNode
from koopman_ros.nodes.support.qos import STREAM_QOS
from koopman_ros.plants import load_config, msd
from koopman_ros.plants.structure import simulate
from koopman_ros.plants.structure.lqr import BaselineLqr
from koopman_ros.plants.structure.records import read_record

ONE_EPISODE = {"episodes": 1, "real_time_factor": 0.0, "subscribers": 1}


def test_msd_node_publishes_the_offline_sweep(graph):
    states = graph.collect_messages(JointState, "joint_states")
    graph.add_node(MsdNode({**ONE_EPISODE, "seed": 2, "duration": 5.0}))
    graph.wait_until(lambda: len(states) == 50)
    expected = msd.simulate(load_config("msd"), 2).states[:50]
    np.testing.assert_equal([[*state.position, *state.velocity] for state in states], expected)


def test_lqr_over_topics_equals_the_offline_run(graph, tmp_path):
    record = tmp_path / "record.txt"
    config = load_config("structure")
    np.savetxt(record, 0.4 * np.sin(np.arange(51) / 4))
    lqr = BaselineLqr(config)
    commands = []
    setpoints = graph.node.create_publisher(JointState, "setpoint", STREAM_QOS)

    def publish_setpoint(state):
        commands.append(lqr.command(np.array([*state.position, *state.velocity, state.effort[-1], 0.0])))
        setpoints.publish(JointState(header=state.header, name=["valve"], effort=commands[-1:]))

    graph.node.create_subscription(JointState, "joint_states", publish_setpoint, STREAM_QOS)
    parameters = {"record": str(record), "units": "g", "dt": 0.02, "driver": "topic", "timeout": 60.0}
    node = graph.add_node(StructureNode(ONE_EPISODE | parameters))
    graph.wait_until(lambda: node.is_finished)
    np.testing.assert_equal(
        commands, simulate(config, read_record(record, "g", 0.02), BaselineLqr(config)).commands
    )


def test_column_parameter_selects_the_acceleration(graph, tmp_path):
    record = tmp_path / "record.txt"
    # Column 1 peaks at 99 g, and would be rejected.
    np.savetxt(record, [[0.0, 99.0, 0.3], [0.02, 0.1, -0.4], [0.04, 0.0, 0.0]])
    parameters = {"record": str(record), "units": "g", "column": 2, "subscribers": 0}
    node = graph.add_node(StructureNode(ONE_EPISODE | parameters))
    graph.wait_until(lambda: node.is_finished)
    assert node.failure is None


def test_record_without_units_is_rejected(graph, tmp_path):
    (tmp_path / "record.txt").write_text("0 0.1\n0.02 0.2\n0.04 0.1\n")
    assert "units" in graph.start_node("structure", record=tmp_path / "record.txt").expect_error()
