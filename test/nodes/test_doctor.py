"""`koopman doctor` against a running graph."""

import json
import sys

import numpy as np
import pytest
from command_logs import DT_NS, FLOAT_ARRAY, JOINT_STATE, write_servo_bag
from sensor_msgs.msg import JointState
from std_msgs.msg import Float64MultiArray

import koopman_ros as kr
from koopman_ros.cli.main import run_cli
from koopman_ros.serving.graph_checks import TopicSnapshot, check_topic, list_requirements

STATE_TEMPLATE = kr.MessageTemplate(JOINT_STATE, ["position.j0"])


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("servo")
    bag = write_servo_bag(directory / "bag", "/arm/commands", FLOAT_ARRAY, ["data[0]"])
    kr.train_controller(bag, verify=False).save(directory / "controller")
    kr.train(kr.read(bag, inputs="commands.data"), kind="linear", history=1).save(directory / "model")
    return directory


def create_snapshot(template=STATE_TEMPLATE, period_ns=DT_NS, age_ns=0):
    stamps_ns = period_ns * np.arange(1, 30)
    payloads = template.pack_many(stamps_ns, np.zeros((len(stamps_ns), 1)))
    return TopicSnapshot({"/driver": JOINT_STATE}, {}, payloads, (stamps_ns + age_ns).tolist())


@pytest.mark.parametrize(
    ("snapshot", "level", "message"),
    [
        (create_snapshot(), "ok", "at 50 Hz"),
        (create_snapshot(period_ns=5 * DT_NS), "error", "its rate is 10 Hz; expected at least 50 Hz"),
        (create_snapshot(age_ns=2 * 10**9), "warning", "2 s old"),
        (create_snapshot(age_ns=10**18), "warning", "use_sim_time"),
        (
            create_snapshot(kr.MessageTemplate(JOINT_STATE, ["position.hip"])),
            "error",
            "no finite position.j0",
        ),
        (TopicSnapshot({"/driver": JOINT_STATE}), "error", "no message arrived"),
        (TopicSnapshot({"/driver": FLOAT_ARRAY}), "error", f"expected {JOINT_STATE}"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_sensor_topic_is_checked(directory, snapshot, level, message):
    requirement = list_requirements(directory / "controller", {})["joint_states"]
    *_, finding = check_topic("/joint_states", requirement, snapshot, [])
    assert finding.level == level
    assert message in finding.message


def test_model_needs_its_inputs_and_a_plan(directory):
    roles = {topic: entry.role for topic, entry in list_requirements(directory / "model", {}).items()}
    assert roles == {"joint_states": "fields", "arm/commands": "fields", "plan": "plan"}


def test_running_robot_passes_in_its_namespace_and_is_named_from_another(graph, directory):
    publisher = graph.node.create_publisher(JointState, "/left/joint_states", 10)
    commands = graph.collect_messages(Float64MultiArray, "/left/arm/commands")
    rows = iter(range(1, 10**9))
    graph.node.create_timer(0.02, lambda: publisher.publish(STATE_TEMPLATE.pack(next(rows) * DT_NS, [0.0])))

    def run_doctor(*arguments):
        command = [sys.executable, "-m", "koopman_ros", "doctor", directory / "controller", "--json"]
        process = graph.start_process([*command, *arguments])
        graph.wait_until(lambda: process.poll() is not None)
        findings = json.loads(process.output)["findings"]
        return process.returncode, {
            (finding["subject"], finding["level"]): finding["message"] for finding in findings
        }

    status, findings = run_doctor("--namespace", "left")
    assert status == 0
    assert "rmw_" in findings["middleware", "ok"]
    assert "at 50 Hz" in findings["/left/joint_states", "ok"]
    assert "subscriber: /probe" in findings["/left/arm/commands", "ok"]
    status, findings = run_doctor()
    assert status == 1
    assert "the graph has /left/joint_states" in findings["/joint_states", "error"]
    assert "no subscriber" in findings["/arm/commands", "error"]
    assert not commands


def test_missing_file_is_a_user_error(tmp_path, capsys):
    assert run_cli(["doctor", str(tmp_path / "missing")]) == 2
    assert "there is no model file" in capsys.readouterr().err
