"""Adds a controller kind from outside the package, and uses it through the public interface."""

import numpy as np
import pytest

import koopman_ros as kr
from koopman_ros.extensions import (
    CONTROLLER_DESIGNERS,
    Controller,
    ControllerDesigner,
    ControllerParameters,
    ControlSettings,
    create_wiring,
)


class ProportionalSettings(ControlSettings):
    decay: float = 0.0  # the desired ratio x[k+1] / x[k]; 0 is deadbeat control


class ProportionalController(Controller):
    """Static state feedback, u = -gain x."""

    kind = "proportional"

    def __init__(self, wiring, gain, info=None):
        super().__init__(wiring, info)
        self.gain = gain

    def compute_command(self, measurement):
        return -self.gain @ measurement

    def reset_state(self):
        pass

    def get_parameters(self):
        return ControllerParameters(metadata={}, arrays={"gain": self.gain})

    @classmethod
    def from_parameters(cls, wiring, info, parameters):
        return cls(wiring, parameters.arrays["gain"], info)


def design_proportional_controller(request):
    """Fit x' = A x + B u by least squares, and choose the gain that brings A - B gain nearest to decay I."""
    episodes = request.data.episodes
    regressors = np.vstack([np.hstack([episode.states, episode.inputs])[:-1] for episode in episodes])
    next_states = np.vstack([episode.states[1:] for episode in episodes])
    state_count = next_states.shape[1]
    A, B = np.hsplit(np.linalg.lstsq(regressors, next_states, rcond=None)[0].T, [state_count])
    gain = np.linalg.pinv(B) @ (A - request.settings.decay * np.eye(state_count))
    wiring = create_wiring(request.data, request.settings)
    return ProportionalController(wiring, gain, {"scores": {"max_gain": float(np.abs(gain).max())}})


DESIGNER = ControllerDesigner(ProportionalSettings, ProportionalController, design_proportional_controller)
CONTROLLER_DESIGNERS.register("proportional", DESIGNER)


def step_plant(state, command):
    return 0.9 * state + 0.5 * command


@pytest.fixture(scope="module")
def data():
    inputs = np.random.default_rng(0).normal(size=(200, 1))
    states = np.zeros((200, 1))
    for k in range(199):
        states[k + 1] = step_plant(states[k], inputs[k])
    return kr.Dataset.from_arrays(states, inputs, dt=0.1)


def test_registered_kind_is_designed_saved_and_loaded(data, tmp_path):
    controller = kr.train_controller(data, "proportional", decay=0.5)
    controller.save(tmp_path / "controller")
    loaded = kr.load_controller(tmp_path / "controller")

    assert isinstance(loaded, ProportionalController)
    assert step_plant(1.0, loaded.command([1.0])) == pytest.approx([0.5])
    assert loaded.info["settings"]["decay"] == 0.5
    assert loaded.info["scores"] == {"max_gain": pytest.approx(0.8)}


def test_registered_kind_inherits_limits_and_safe_command(data):
    controller = kr.train_controller(data, "proportional", limits={"u0": 2.0}, safe_command="hold")
    assert controller.command([100.0]).tolist() == [-2.0]
    assert controller.command([np.nan]).tolist() == [-2.0]
    assert "not finite" in controller.failure


def test_registered_kind_is_designed_for_built_in_plant():
    controller = kr.train_controller("msd", "proportional", masses=2, episodes=1, sweep={"duration": 10})
    assert controller.gain.shape == (1, 4)
    assert controller.limits.tolist() == [[-1.5], [1.5]]  # from the plant's control defaults


def test_unknown_setting_is_rejected(data):
    with pytest.raises(kr.KoopmanError, match="unknown setting 'deccay'; did you mean 'decay'"):
        kr.train_controller(data, "proportional", deccay=0.5)


def test_registered_name_must_equal_kind_of_controller_class(data):
    CONTROLLER_DESIGNERS.register("misnamed", DESIGNER)
    with pytest.raises(kr.KoopmanError, match=r"ProportionalController\.kind differs.*'misnamed'"):
        kr.train_controller(data, "misnamed")
