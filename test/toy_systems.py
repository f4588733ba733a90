"""Small simulated systems and random models for tests.

A simulation returns states of shape (episodes, steps, states) and inputs of shape (episodes, steps, inputs).
"""

from dataclasses import dataclass, fields, replace

import numpy as np

import koopman_ros as kr
from koopman_ros.data.schema import ChannelSchema
from koopman_ros.io.container import StoredObject
from koopman_ros.models.bilinear_dynamics import BilinearDynamics
from koopman_ros.models.dynamics import DYNAMICS_TYPES, Dynamics
from koopman_ros.models.lifted_dynamics import LiftedDynamics
from koopman_ros.models.model import Model
from koopman_ros.models.network_structure import BilinearTerm
from koopman_ros.models.normalizer import Normalizer
from koopman_ros.models.residual_mlp import DenseLayer, ResidualMlp
from koopman_ros.models.state_space_dynamics import StateSpaceDynamics

LINEAR_A = np.array([[0.95, 0.2, 0.0], [-0.2, 0.95, 0.0], [0.1, 0.0, 0.7]])
LINEAR_B = np.array([[0.0], [0.3], [0.5]])
# The `normalizer_fields` of a model with 7 states: one drifting, two angles and a quaternion.
ANCHORED_FIELDS = {
    "drifting_indices": np.array([0]),
    "angle_indices": np.array([1, 2]),
    "angle_periods": np.array([2 * np.pi, 360.0]),
    "quaternion_indices": np.array([[3, 4, 5, 6]]),
    "reference_quaternions": np.array([[0.0, 0.6, 0.0, 0.8]]),
}


def sample_held_inputs(rng, episodes, steps, channels):
    """Return uniform random inputs, each held for five steps."""
    return np.repeat(rng.uniform(-1, 1, (episodes, steps // 5, channels)), 5, axis=1)


def simulate_system(step, initial_states, inputs):
    """Return the states of x' = step(x, u), from `initial_states` of shape (episodes, states)."""
    states = [initial_states]
    for u in inputs.swapaxes(0, 1)[:-1]:
        states.append(step(states[-1], u))
    return np.stack(states, axis=1)


def simulate_linear_system(seed=0, episodes=6, steps=200):
    rng = np.random.default_rng(seed)
    inputs = sample_held_inputs(rng, episodes, steps, 1)
    initial_states = rng.normal(size=(episodes, 3))
    states = simulate_system(lambda x, u: x @ LINEAR_A.T + u @ LINEAR_B.T, initial_states, inputs)
    return states + np.array([10.0, -3.0, 0.0]), inputs


def step_duffing(x, u):
    velocity = x[:, 1] + 0.15 * (2 * u[:, 0] - 0.8 * x[:, 1] - 0.5 * x[:, 0] - 2 * x[:, 0] ** 3)
    return np.stack([x[:, 0] + 0.15 * velocity, velocity], axis=1)


def simulate_duffing(seed=0, episodes=8, steps=250):
    rng = np.random.default_rng(seed)
    inputs = sample_held_inputs(rng, episodes, steps, 1)
    return simulate_system(step_duffing, 0.5 * rng.normal(size=(episodes, 2)), inputs), inputs


def simulate_varied_springs(seed=0, episodes=30, steps=200, spread=0.6):
    """Simulate Duffing oscillators with process noise, whose input gain and load vary by episode."""
    rng = np.random.default_rng(seed)
    inputs = rng.uniform(-1, 1, (episodes, steps, 1))
    input_gains = 1 + spread * rng.uniform(-1, 1, (episodes, 1))
    loads = spread * rng.uniform(-0.5, 0.5, (episodes, 1))

    def advance_state(x, u):
        return step_duffing(x, input_gains * u + loads) + 0.005 * rng.normal(size=x.shape)

    return simulate_system(advance_state, np.zeros((episodes, 2)), inputs), inputs


def create_dataset(states, inputs=None):
    return kr.Dataset.from_arrays(states, inputs, dt=0.1)


def create_random_mlp(rng, inputs, outputs, widths, activation, dtype, size=1.0):
    """Return a network with hidden layers of `widths`, whose output weights are scaled by `size`."""

    def sample_matrix(row_count, column_count):
        return rng.normal(size=(row_count, column_count)) / np.sqrt(max(row_count, 1))

    hidden = [
        DenseLayer(2 * sample_matrix(input_width, width), rng.normal(size=width))
        for input_width, width in zip([inputs, *widths], widths, strict=False)
    ]
    readout_scale = 0.002 if activation == "cubic" else 0.2
    readout = readout_scale * size * sample_matrix(widths[-1], outputs) if widths else None
    weight = size * sample_matrix(inputs, outputs)
    bias = 0.1 * rng.normal(size=outputs)
    return ResidualMlp(weight, bias, hidden, readout, activation).astype(dtype)


def create_random_model(
    shape,
    seed=0,
    state_count=7,
    input_count=3,
    history=4,
    order=19,
    widths=(70, 21),
    activation="silu",
    normalizer_fields=None,
    **overrides,
):
    """Return an untrained model.

    `shape` is "lifted", "bilinear", "discrete", "continuous", "context" or "linear". `overrides` are
    fields of `Model` or of `ChannelSchema`.
    """
    rng = np.random.default_rng(seed)
    widths = [] if shape == "linear" else list(widths)
    dtype = np.float64 if shape == "linear" else np.float32

    def create_network(inputs, outputs, size=1.0):
        return create_random_mlp(rng, inputs, outputs, widths, activation, dtype, size)

    encoder_history = min(2, history) if shape == "context" else history
    encoder = create_network(encoder_history * state_count + (encoder_history - 1) * input_count, order)
    decoder = create_network(order, state_count)
    if shape in ("lifted", "bilinear"):
        input_window = min(2, history)
        complex_poles = rng.uniform(-0.7, 0.7, (order // 3, 2)).astype(dtype)
        real_poles = rng.uniform(-1, 1, order - 2 * len(complex_poles)).astype(dtype)
        input_network = create_network(input_window * input_count, order)
        dynamics = LiftedDynamics(
            encoder, input_network, decoder, complex_poles, real_poles, history, input_window
        )
        if shape == "bilinear":
            projection, injection = (0.2 * rng.normal(size=(2, 11, order)) / np.sqrt(order)).astype(dtype)
            term = BilinearTerm(
                create_network(input_window * input_count, 11), projection.T.copy(), injection
            )
            dynamics = BilinearDynamics.from_lifted(dynamics, term)
    else:
        step = create_network(order + input_count, order, 0.02 if shape == "continuous" else 0.5)
        context_encoder = (
            create_network(3 * state_count + 2 * input_count, 2 * 3) if shape == "context" else None
        )
        dynamics = StateSpaceDynamics(encoder, step, decoder, history, shape == "continuous", context_encoder)

    normalizer = replace(_create_random_normalizer(rng, state_count, input_count), **normalizer_fields or {})
    schema = ChannelSchema(0.01, [f"x{i}" for i in range(state_count)], [f"u{i}" for i in range(input_count)])
    schema_overrides = {
        field.name: overrides.pop(field.name) for field in fields(schema) if field.name in overrides
    }
    kind = {"lifted": "koopman", "bilinear": "bilinear", "linear": "linear"}.get(shape, "neural")
    return Model(kind, replace(schema, **schema_overrides), normalizer, dynamics, **overrides)


def _create_random_normalizer(rng, state_count, input_count):
    scale = rng.uniform(0.5, 2, state_count)
    return Normalizer(
        mean=rng.normal(size=state_count),
        scale=scale,
        std=scale,
        input_mean=rng.normal(size=input_count),
        input_scale=rng.uniform(0.5, 2, input_count),
        drifting_indices=np.empty(0, int),
        angle_indices=np.empty(0, int),
        angle_periods=np.empty(0),
        quaternion_indices=np.empty((0, 4), int),
        reference_quaternions=np.empty((0, 4)),
    )


@dataclass(frozen=True)
class OpaqueDynamics(Dynamics):
    """Built-in dynamics behind the minimal interface: the same results, but no compiled kernel."""

    type_tag = "test_opaque"

    inner: Dynamics
    history: int
    input_window: int

    @property
    def order(self):
        return self.inner.order

    def encode(self, history):
        return self.inner.encode(history)

    def rollout(self, z, inputs):
        return self.inner.rollout(z, inputs)

    def decode(self, z):
        return self.inner.decode(z)

    def to_arrays(self):
        description, arrays = self.inner.to_arrays()
        return StoredObject({"type": self.inner.type_tag, "inner": description}, arrays)

    @classmethod
    def from_arrays(cls, description, arrays):
        inner = DYNAMICS_TYPES[description["type"]].from_arrays(description["inner"], arrays)
        return cls(inner, inner.history, inner.input_window)
