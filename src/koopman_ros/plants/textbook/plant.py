"""A textbook plant as a `Plant`, and the episodes of its logging experiment."""

from collections.abc import Iterator
from functools import cache

import numpy as np
from pydantic import Field, NonNegativeFloat
from scipy.linalg import solve_discrete_are

from koopman_ros.data.dataset import Dataset
from koopman_ros.io.settings import Settings
from koopman_ros.plants.base import Plant, Scenario
from koopman_ros.plants.messages import JOINT_STATE_TYPE
from koopman_ros.plants.signals import SignalDriver
from koopman_ros.plants.textbook.definitions import DEFINITIONS, TextbookDefinition
from koopman_ros.plants.textbook.equations import integrate_sample

SET_POINT_ROWS = 100  # samples between the steps of the set point


class TextbookConfig(Settings):
    """The settings of every textbook plant."""

    noise: NonNegativeFloat = 0.0  # the standard deviation of the sensor noise, in each channel's unit
    duration: float | None = Field(default=None, gt=0, le=1e5)  # [s] of an episode; None: the plant's own


class TextbookPlant(Plant):
    """One of the plants in `DEFINITIONS`. Every state is measured, and the inputs do not saturate.

    Args:
        name: A key of `DEFINITIONS`.
        state: The initial state, (states,).
        noise: The standard deviation of the sensor noise.
        rng: The generator of that noise. By default it has the seed 0.
    """

    def __init__(
        self, name: str, state: np.ndarray, noise: float = 0.0, rng: np.random.Generator | None = None
    ) -> None:
        self.definition = DEFINITIONS[name]
        self.dt = self.definition.dt
        self.channels = self.definition.channels
        self.state_patterns = self.channels
        self.topics = {channel.partition(".")[0]: JOINT_STATE_TYPE for channel in self.channels}
        self.actuators = self.definition.actuators
        self.command_field = self.definition.command_field
        self.state = np.array(state, float)
        self._noise = noise
        self._rng = rng or np.random.default_rng(0)

    def measure(self) -> np.ndarray:
        """Return the state with sensor noise."""
        return self.state + self._rng.normal(0, self._noise, len(self.state))

    def step(self, setpoint: np.ndarray) -> np.ndarray:
        """Apply `setpoint` for one sample, and return it."""
        inputs = np.array(setpoint, float)
        self.state = integrate_sample(self.definition.equations.value, self.state, inputs, self.dt)
        return inputs

    def get_idle_setpoint(self) -> np.ndarray:
        """Return the input that holds the plant at the origin."""
        return np.full(len(self.actuators), self.definition.trim)


def create_scenario(name: str, config: TextbookConfig, seed: int, episode_index: int) -> Scenario:
    """Create one episode of the logging experiment of the plant `name`."""
    definition = DEFINITIONS[name]
    rng, noise_rng = np.random.default_rng([seed, episode_index]).spawn(2)
    initial_state = rng.uniform(-1, 1, len(definition.channels)) * definition.initial_range
    blocks = _generate_input_blocks(name, initial_state, rng)
    row_count = max(round(config.duration / definition.dt), 1) if config.duration else definition.row_count
    return Scenario(
        TextbookPlant(name, initial_state, config.noise, noise_rng),
        SignalDriver(lambda: next(blocks), len(definition.actuators)),
        row_count,
        {"settings": config.model_dump(mode="json")},
    )


def simulate_dataset(
    name: str, seed: int = 0, episode_count: int | None = None, noise: float = 0.0
) -> Dataset:
    """Return the logs that `koopman collect` would record for the plant `name`, without writing bags."""
    states = []
    inputs = []
    for episode_index in range(episode_count or DEFINITIONS[name].episode_count):
        scenario = create_scenario(name, TextbookConfig(noise=noise), seed, episode_index)
        plant = scenario.plant
        inputs.append(scenario.driver.plan(scenario.steps))
        states.append(np.empty((scenario.steps, len(plant.channels))))
        for row, setpoint in enumerate(inputs[-1]):
            states[-1][row] = plant.measure()
            plant.step(setpoint)
    return Dataset.from_arrays(states, inputs, plant.dt, plant.channels, plant.command_channels)


@cache
def compute_feedback_gain(name: str) -> np.ndarray:
    """Return the gain K (inputs, states) of the logging experiment of the plant `name`."""
    definition = DEFINITIONS[name]
    if definition.feedback_gain:
        return np.array(definition.feedback_gain, float)
    if not definition.set_point_range:
        return np.zeros((len(definition.actuators), len(definition.channels)))
    return _design_lqr_gain(definition)


def _design_lqr_gain(definition: TextbookDefinition) -> np.ndarray:
    state_count = len(definition.channels)
    step_size = 1e-7
    responses = [
        integrate_sample(
            definition.equations.value, row[:state_count], definition.trim + row[state_count:], definition.dt
        )
        for row in step_size * np.eye(state_count + len(definition.actuators))
    ]
    A, B = np.hsplit(np.transpose(responses) / step_size, [state_count])
    R = np.eye(B.shape[1])
    cost = solve_discrete_are(A, B, np.eye(state_count), R)
    return np.linalg.solve(R + B.T @ cost @ B, B.T @ cost @ A)


def _generate_input_blocks(
    name: str, initial_state: np.ndarray, rng: np.random.Generator
) -> Iterator[np.ndarray]:
    """Yield the inputs (SET_POINT_ROWS, inputs) of each set point.

    The feedback acts on a noise-free copy of the plant, so that future inputs are known and can be published.
    """
    plant = TextbookPlant(name, initial_state)
    definition = plant.definition
    gain = compute_feedback_gain(name)
    low, high = np.reshape(definition.excitation_range, (-1, 2)).T
    while True:
        set_point = rng.uniform(-1, 1, len(initial_state)) * (definition.set_point_range or 0.0)
        levels = rng.uniform(low, high, (SET_POINT_ROWS // definition.hold_rows, len(low)))
        inputs = definition.trim + np.repeat(levels, definition.hold_rows, axis=0)
        if definition.set_point_range:
            for row in inputs:
                row += gain @ (set_point - plant.state)
                plant.step(row)
        yield inputs
