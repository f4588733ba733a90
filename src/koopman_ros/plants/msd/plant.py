"""The chain as a `Plant`, and the episodes of its sweep."""

from functools import partial

import numpy as np

from koopman_ros.errors import KoopmanError
from koopman_ros.plants.base import Plant, Scenario
from koopman_ros.plants.msd.config import MsdConfig
from koopman_ros.plants.msd.kernel import ChainConstants, integrate_chain
from koopman_ros.plants.signals import SignalDriver, generate_chirp, generate_multisine, generate_staircase


class Chain(Plant):
    """The mass-spring-damper chain, initially at rest.

    Args:
        config: The chain's settings.
        rng: The generator of the measurement noise. By default it has the seed 0.
    """

    command_field = "effort"
    state_patterns = ("joint_states.position.*", "joint_states.velocity.*")

    def __init__(self, config: MsdConfig, rng: np.random.Generator | None = None) -> None:
        joint_names = [f"mass_{index + 1}" for index in range(config.masses)]
        self.config = config
        self.dt = config.dt
        self.topics = {"joint_states": "sensor_msgs/msg/JointState"}
        self.channels = [
            f"joint_states.{field}.{name}" for field in ("position", "velocity") for name in joint_names
        ]
        self.actuators = joint_names[-1:]
        self.state = np.zeros(2 * config.masses)
        self._constants = tuple(ChainConstants(config.mass, config.k1, config.k2, config.b1, config.b2))
        self._rng = rng or np.random.default_rng(0)

    def measure(self) -> np.ndarray:
        """Return the positions [m] and then the velocities [m/s], with measurement noise."""
        return self._add_noise(self.state.copy())

    def step(self, setpoint: np.ndarray) -> np.ndarray:
        """Apply the force `setpoint` [N] for one sample, and return it. There is no saturation."""
        self._integrate_inputs(setpoint)
        return np.array(setpoint, float)

    def run(self, inputs: np.ndarray) -> np.ndarray:
        """Apply an input sequence in one compiled call.

        Args:
            inputs: The force on the last mass [N], shape (samples, 1).

        Returns:
            The measurements, shape (samples, 2 masses). Row k is measured before input k is applied.
        """
        return self._add_noise(self._integrate_inputs(inputs))

    def _integrate_inputs(self, inputs: np.ndarray) -> np.ndarray:
        substep_count = self.config.substeps
        forces = np.asarray(inputs, float).ravel() + self.config.disturbance
        step_size = self.config.dt / substep_count
        states = integrate_chain(self._constants, forces, step_size, substep_count, self.state)
        if not np.isfinite(self.state).all():
            raise KoopmanError(
                f"the chain's simulation diverged; increase 'substeps' from {substep_count}, "
                "or apply a smaller force"
            )
        return states

    def _add_noise(self, states: np.ndarray) -> np.ndarray:
        if not self.config.noise:
            return states
        return states + self._rng.normal(0, self.config.noise, states.shape)


def create_scenario(config: MsdConfig, seed: int, episode_index: int) -> Scenario:
    """Create one episode of the sweep. Consecutive episodes cycle through `sweep.signals`."""
    signal_name = config.sweep.signals[episode_index % len(config.sweep.signals)]
    input_rng, noise_rng = np.random.default_rng([seed, episode_index]).spawn(2)
    driver = SignalDriver(partial(_generate_excitation, config, signal_name, input_rng))
    info = {"signal": signal_name, "settings": config.model_dump(mode="json")}
    return Scenario(Chain(config, noise_rng), driver, config.sample_count, info)


def _generate_excitation(config: MsdConfig, signal_name: str, rng: np.random.Generator) -> np.ndarray:
    """Generate the input force [N] of one episode, shape (samples,)."""
    sweep = config.sweep
    band = (sweep.band[0] * config.dt, sweep.band[1] * config.dt)
    if signal_name == "staircase":
        signal = generate_staircase(rng, config.sample_count, sweep.heights, sweep.widths)
    elif signal_name == "multisine":
        signal = generate_multisine(rng, config.sample_count, band)
    else:
        signal = generate_chirp(rng, config.sample_count, band)
    return sweep.amplitude * signal
