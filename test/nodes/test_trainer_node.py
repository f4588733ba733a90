import pytest
from rclpy.parameter import Parameter
from std_msgs.msg import String
from std_srvs.srv import Trigger
from toy_robots import write_arm_bag

import koopman_ros as kr
from koopman_ros.nodes.predictor import PredictorNode
from koopman_ros.nodes.support.qos import HISTORY_QOS, LATCHED_QOS
from koopman_ros.nodes.trainer import TrainerNode, TrainerParameters
from koopman_ros.registry import Registry

CHANNEL_PATTERNS = {"states": "joint_states.position.*", "inputs": ["command.position.*"]}


def test_service_call_trains_a_model_that_the_predictor_serves(graph, tmp_path):
    out = tmp_path / "model.safetensors"
    predictor = graph.add_node(PredictorNode())
    trainer = graph.add_node(
        TrainerNode({"data": str(tmp_path / "bag"), "out": str(out), "kind": "linear", **CHANNEL_PATTERNS})
    )
    assert graph.call_service(Trigger, "trainer/start").success
    graph.wait_for_status("trainer", lambda status: "check the path" in status["message"])

    write_arm_bag(tmp_path / "bag")
    assert graph.call_service(Trigger, "trainer/start").success
    graph.wait_until(lambda: predictor.has_model)
    assert predictor.settings.model == str(out)
    assert predictor.forecaster.model.input_names == [
        "/arm/command.position.hip",
        "/arm/command.position.knee",
    ]

    saved_bytes = out.read_bytes()
    second_response = graph.call_service(Trigger, "trainer/start")
    assert not second_response.success
    assert "already exists" in second_response.message
    assert out.read_bytes() == saved_bytes
    trainer.set_parameters([Parameter("out", value=str(tmp_path / "second"))])
    assert graph.call_service(Trigger, "trainer/start").success
    graph.wait_until(lambda: predictor.settings.model == str(tmp_path / "second"))


def test_training_starts_after_the_configured_bag_count(graph, tmp_path):
    files = {"data": str(write_arm_bag(tmp_path / "bag")), "out": str(tmp_path / "model")}
    trainer = graph.add_node(TrainerNode({**files, "kind": "linear", "after_bags": 2}))
    bags = graph.create_publisher(String, "bags", HISTORY_QOS)
    for _ in range(2):
        bags.publish(String(data="first"))
    assert graph.wait_for_status("trainer") == {"message": "idle", "model": ""}
    bags.publish(String(data="second"))
    graph.wait_until(lambda: trainer.model_path)


def test_progress_is_reported_and_an_interrupt_saves_the_best_model(graph, tmp_path):
    pytest.importorskip("torch")
    announced = graph.collect_messages(String, "model", LATCHED_QOS)
    out = tmp_path / "model"
    trainer = graph.start_node(
        "trainer",
        data=write_arm_bag(tmp_path / "bag", row_count=4000),
        out=out,
        budget=3600,
        autostart=True,
        **CHANNEL_PATTERNS,
    )
    status = graph.wait_for_status("trainer", lambda status: int(status.get("step", 0)) > 0)
    assert 0 < float(status["fraction"]) < 1
    assert "already running" in graph.call_service(Trigger, "trainer/start").message
    trainer.stop()
    assert kr.load(out).kind == "koopman"
    graph.wait_until(lambda: [message.data for message in announced] == [str(out)])


def test_invalid_input_exits_with_one_error_line_and_overwrites_nothing(graph, tmp_path):
    (tmp_path / "existing_file").write_text("existing")
    assert (
        "already exists"
        in graph.start_node("trainer", data=tmp_path, out=tmp_path / "existing_file").expect_error()
    )
    assert (tmp_path / "existing_file").read_text() == "existing"
    trainer = graph.start_node("trainer", data=tmp_path / "absent", out=tmp_path / "model", autostart=True)
    assert "check the path" in trainer.expect_error()


def test_config_file_is_not_overridden_by_defaults(graph, tmp_path):
    config = tmp_path / "config.yaml"
    config.write_text("kind: linear\nseed: 3")
    files = {
        "data": str(write_arm_bag(tmp_path / "bag")),
        "out": str(tmp_path / "model"),
        "config": str(config),
    }
    trainer = graph.add_node(TrainerNode({**files, "autostart": True}))
    graph.wait_until(lambda: trainer.model_path)
    model = kr.load(trainer.model_path)
    assert (model.kind, model.settings["seed"]) == ("linear", 3)


def test_kind_is_validated_against_the_registry(monkeypatch):
    parameters = {"data": "bag", "out": "model", "kind": "custom"}
    with pytest.raises(kr.KoopmanError, match="unknown model kind 'custom'"):
        TrainerParameters.load(parameters)
    registry = Registry("model kind", "koopman_ros.test_kinds", {"custom": "custom_package:CustomEstimator"})
    monkeypatch.setattr("koopman_ros.nodes.trainer.ESTIMATORS", registry)
    assert TrainerParameters.load(parameters).kind == "custom"
