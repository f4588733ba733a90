"""`ChannelSchema`: its stored form, and the check that a model accepts only data of its own channels."""

import pytest
from toy_systems import simulate_duffing

import koopman_ros as kr
from koopman_ros.data.schema import ChannelSchema


def create_dataset(state_names=None, input_names=None):
    return kr.Dataset.from_arrays(*simulate_duffing(episodes=3, steps=100), 0.1, state_names, input_names)


def train_linear(state_names=None, input_names=None):
    return kr.train(create_dataset(state_names, input_names), kind="linear", history=2, horizon=10)


@pytest.mark.parametrize("function", [kr.fine_tune, kr.evaluate])
@pytest.mark.parametrize(
    ("state_names", "input_names", "message"),
    [
        (["knee", "ankle"], ["torque"], "states differ from the model's: it lacks hip and has ankle"),
        (["hip", "knee"], ["current"], "inputs differ from the model's: it lacks torque and has current"),
    ],
)
def test_other_channels_are_rejected_by_name(function, state_names, input_names, message):
    model = train_linear(["hip", "knee"], ["torque"])
    with pytest.raises(kr.KoopmanError, match=message):
        function(model, create_dataset(state_names, input_names))


def test_default_names_and_other_namespaces_match():
    model = train_linear(["/a/joints.hip", "/a/joints.knee"], ["/a/command.torque"])
    expected = kr.evaluate(model, create_dataset(model.state_names, model.input_names)).nmse
    for prefix in ("", "/fleet/b"):
        data = create_dataset([f"{prefix}/joints.hip", f"{prefix}/joints.knee"], [f"{prefix}/command.torque"])
        assert kr.evaluate(model, data).nmse == expected
        assert kr.evaluate(train_linear(), data).nmse == pytest.approx(expected)
    assert kr.evaluate(model, create_dataset()).nmse == expected
    with pytest.raises(kr.KoopmanError, match=r"has /b/targets\.hip"):
        kr.evaluate(model, create_dataset(["/b/targets.hip", "/b/targets.knee"], ["/b/command.torque"]))


def test_json_round_trip_preserves_the_stored_keys():
    stored = {
        "dt": 0.01,
        "state_names": ["qx", "qy", "qz", "qw", "yaw"],
        "input_names": ["torque", "wind"],
        "disturbance_names": ["wind"],
        "angle_names": ["yaw"],
        "quaternion_names": [["qx", "qy", "qz", "qw"]],
        "sampling": {"format": 1},
    }
    assert ChannelSchema.from_json(stored | {"kind": "linear"}).to_json() == stored


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dt": 0.2}, "dt is 0.1 s but the data's is 0.2 s"),
        ({"state_names": ["knee", "hip"]}, "ordered differently"),
        ({"input_names": []}, "has 1 inputs but the data has 0"),
    ],
)
def test_incompatible_schema_is_rejected(changes, message):
    data = create_dataset(["hip", "knee"], ["torque"])
    changed_data = data.replace_schema(**changes)
    assert changed_data.episodes is data.episodes
    with pytest.raises(kr.KoopmanError, match=message):
        data.schema.check_compatible(changed_data.schema)
