"""A model kind with dynamics of its own, added from outside the package in this one file."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest

import koopman_ros as kr
from koopman_ros.extensions import DYNAMICS_TYPES, ESTIMATORS, Dynamics, Estimator, Learner, StoredObject


def compute_features(z, u):
    return np.concatenate([z, z**2, z**3, u, np.ones_like(z[..., :1])], axis=-1)


@dataclass(frozen=True)
class PolynomialDynamics(Dynamics):
    """z[k+1] = [z, z², z³, u, 1] W, where z is the normalized state."""

    weights: np.ndarray
    type_tag = "polynomial"
    history = 1

    @property
    def order(self):
        return self.weights.shape[1]

    def encode(self, history):
        return history

    def rollout(self, z, inputs):
        trajectory = []
        for u in inputs.swapaxes(0, 1):
            z = compute_features(z, u) @ self.weights
            trajectory.append(z)
        return np.stack(trajectory, axis=1)

    def decode(self, z):
        return z.copy()

    def to_arrays(self):
        return StoredObject({}, {"weights": self.weights})

    @classmethod
    def from_arrays(cls, description, arrays):
        return cls(arrays["weights"])


class PolynomialLearner(Learner):
    """Ridge regression of the next state, whose penalty halves at every step."""

    first_round_steps = 40

    def __init__(self, problem):
        rows = problem.rows
        indices = rows.find_window_indices(history=1, steps=1)
        states = rows.get_normalized_states(problem.normalizer, indices, np.arange(2))
        inputs = rows.get_normalized_inputs(problem.normalizer, indices, history=1, steps=1)
        self.features = compute_features(states[:, 0], inputs[:, 0])
        self.targets = states[:, 1]
        self.ridge = 1.0

    def step(self, progress):
        self.ridge /= 2

    def export(self):
        gram = self.features.T @ self.features + self.ridge * np.eye(self.features.shape[1])
        return PolynomialDynamics(np.linalg.solve(gram, self.features.T @ self.targets))

    def state_dict(self):
        return {"ridge": self.ridge}

    def load_state_dict(self, state):
        self.ridge = state["ridge"]


class PolynomialEstimator(Estimator):
    def create_candidates(self, context, best):
        return [partial(PolynomialLearner, context.problem)]


DYNAMICS_TYPES.register("polynomial", PolynomialDynamics)
ESTIMATORS.register("polynomial", PolynomialEstimator)


def simulate_cubic_spring(seed):
    inputs = np.repeat(np.random.default_rng(seed).uniform(-1, 1, (8, 50, 1)), 5, axis=1)
    states = np.zeros((8, 250, 2))
    for k in range(249):
        position, velocity = states[:, k].T
        velocity = velocity + 0.15 * (2 * inputs[:, k, 0] - 0.8 * velocity - 0.5 * position - 2 * position**3)
        states[:, k + 1] = np.column_stack([position + 0.15 * velocity, velocity])
    return kr.Dataset.from_arrays(states, inputs, dt=0.1)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "polynomial.safetensors"
    kr.train(simulate_cubic_spring(seed=0), kind="polynomial").save(path)
    return kr.load(path)


def test_the_new_kind_is_trained_saved_and_forecasts_exactly(model):
    (episode, *_) = simulate_cubic_spring(seed=1).episodes
    future = model.forecast(episode.states[:30], episode.inputs[:79], steps=50)
    low, high = model.band(episode.states[:30], episode.inputs[:79], steps=50)

    assert model.kind == "polynomial"
    np.testing.assert_allclose(future, episode.states[30:80], atol=1e-5)
    assert (low <= future).all() and (future <= high).all()
    assert len(model.spectrum().eigenvalues) == 2


def test_the_new_kind_is_reported_beside_the_linear_baseline(model, tmp_path):
    evaluation = kr.save_report(model, simulate_cubic_spring(seed=1), tmp_path / "report.html")

    assert evaluation.nmse < 1e-6 * evaluation.linear_nmse
    assert "polynomial model" in (tmp_path / "report.html").read_text("utf-8")
