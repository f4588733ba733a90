import ast
import os
import signal
import sys
from pathlib import Path

import pytest
from pydantic import TypeAdapter
from rcl_interfaces.srv import SetParameters
from rclpy.parameter import Parameter

import koopman_ros.nodes
from koopman_ros.errors import KoopmanError
from koopman_ros.io.settings import Settings
from koopman_ros.nodes.support.base_node import BaseNode
from koopman_ros.nodes.support.diagnostics import WARN, NodeStatus
from koopman_ros.nodes.support.domain import isolate_domain
from koopman_ros.nodes.support.runtime import run_node
from koopman_ros.serving.node_parameters import NameList


class Limits(Settings):
    low: float = 0.0


class ExampleParameters(Settings):
    gain: float = 1.5
    names: list[str] = []  # noqa: RUF012
    label: str | None = None
    limits: Limits = Limits()


class ExampleNode(BaseNode[ExampleParameters]):
    mutable_parameters = ("gain",)

    def __init__(self):
        super().__init__("example", ExampleParameters)

    def get_status(self):
        return NodeStatus(WARN, "only an example", {"settings": self.settings.model_dump_json()})

    def apply_settings(self, settings):
        if settings.gain < 0:
            raise KoopmanError("gain is negative")

    def close(self):
        print("closed")


def start_example_node(graph, *parameters):
    command = [sys.executable, __file__, "--ros-args"]
    for parameter in parameters:
        command += ["-p", parameter]
    return graph.start_process(command)


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_parameters_are_typed_and_a_signal_closes_the_node(graph, signal_number):
    process = start_example_node(
        graph, "gain:=2", "names:=[]", "label:=''", "limits.low:=-1", "use_sim_time:=true"
    )
    status = graph.wait_for_status("example")
    assert status["settings"] == '{"gain":2.0,"names":[],"label":null,"limits":{"low":-1.0}}'
    process.stop(signal_number)
    assert "closed" in process.output
    assert process.output.count("only an example") == 1


@pytest.mark.parametrize(
    ("parameter", "expected_text"),
    [("gian:=2.0", "did you mean 'gain'"), ("gain:=high", "'gain' is 'high'"), ("gain:=.nan", "finite")],
)
def test_invalid_parameter_exits_with_one_error_line(graph, parameter, expected_text):
    assert expected_text in start_example_node(graph, parameter).expect_error()


def test_only_a_valid_change_to_a_mutable_parameter_is_applied(graph):
    node = graph.add_node(ExampleNode())
    changes = [("gain", 3), ("gain", -1.0), ("gain", "high"), ("label", "new")]
    request = SetParameters.Request(
        parameters=[Parameter(name, value=value).to_parameter_msg() for name, value in changes]
    )
    results = graph.call_service(SetParameters, "/example/set_parameters", request).results
    assert [result.successful for result in results] == [True, False, False, False]
    assert results[1].reason == "gain is negative"
    assert node.settings == ExampleParameters(gain=3.0)


def test_isolate_domain_reserves_a_domain_and_removes_static_peers(monkeypatch):
    monkeypatch.setattr(os, "environ", {"ROS_STATIC_PEERS": "127.0.0.1", "ROS_DOMAIN_ID": "0"})
    reservations = []
    domains = set()
    for _ in range(30):
        reservations.append(isolate_domain())
        domains.add(os.environ["ROS_DOMAIN_ID"])
    for reservation in reservations:
        reservation.close()
    assert len(domains) == 30
    assert "0" not in domains
    assert set(os.environ.items()) - {("ROS_DOMAIN_ID", os.environ["ROS_DOMAIN_ID"])} == {
        ("ROS_AUTOMATIC_DISCOVERY_RANGE", "LOCALHOST")
    }


def iterate_node_class_elements():
    """Yield every syntax tree element inside the package's node classes."""
    for path in Path(koopman_ros.nodes.__file__).parent.rglob("*.py"):
        for definition in ast.parse(path.read_text()).body:
            if isinstance(definition, ast.ClassDef) and "Node" in "".join(map(ast.unparse, definition.bases)):
                yield from ast.walk(definition)


def test_nodes_neither_use_nor_override_private_members_of_rclpy(graph):
    members = {*dir(graph.node), "_set_parameters"}  # the latter only in some releases
    private_members = {name for name in members if name.startswith("_") and not name.endswith("__")}
    used_names = {
        getattr(element, "attr", None) or getattr(element, "name", None)
        for element in iterate_node_class_elements()
    }
    assert "create_publisher" in used_names
    assert used_names & private_members == set()


def test_nodes_shadow_no_member_of_rclpy(graph):
    defined_names = set()
    for element in iterate_node_class_elements():
        if isinstance(element, ast.FunctionDef):
            defined_names.add(element.name)
        elif isinstance(element, ast.Attribute) and isinstance(element.ctx, ast.Store):
            defined_names.add(ast.unparse(element).removeprefix("self."))
    extended_methods = {"__init__", "create_subscription", "declare_parameters", "resolve_topic_name"}
    assert defined_names & set(dir(graph.node)) == extended_methods


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("*.position.*", ("*.position.*",)),
        ("a, b.csv", ("a, b.csv",)),
        ("[ab].data[0]", ("[ab].data[0]",)),
        ("[2026-01-05, 20260106]", ("2026-01-05", "20260106")),
        ("[*.q, state.motor[3].q,x[0, 2]]", ("*.q", "state.motor[3].q", "x[0, 2]")),
        ("['a, b', \"c]\"]", ("a, b", "c]")),
    ],
)
def test_name_lists_are_parsed_from_strings(text, expected):
    assert TypeAdapter(NameList).validate_python(text) == expected


if __name__ == "__main__":
    run_node(ExampleNode)
