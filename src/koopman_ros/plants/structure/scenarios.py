"""The building's episodes: the identification sweep, and the response to a given ground motion."""

from functools import partial

import numpy as np

from koopman_ros.plants.base import Scenario
from koopman_ros.plants.signals import SignalDriver, generate_multisine, generate_staircase
from koopman_ros.plants.structure.config import StructureConfig
from koopman_ros.plants.structure.motions import GroundMotion, synthetic_motion
from koopman_ros.plants.structure.plant import Building


def create_scenario(config: StructureConfig, seed: int, episode_index: int) -> Scenario:
    """Create one episode of the sweep: a synthetic earthquake, with random valve voltages."""
    motion_rng, command_rng, noise_rng = np.random.default_rng([seed, episode_index]).spawn(3)
    motion = synthetic_motion(config.motions, motion_rng, config.sweep.duration)
    steps = max(round(config.sweep.duration / config.dt), 1)
    limit = config.actuator.voltage_limit * (config.device == "active")
    driver = SignalDriver(lambda: _generate_excitation_burst(config, command_rng).clip(-limit, limit))
    info = {"motion": motion.info, "settings": config.model_dump(mode="json")}
    return Scenario(Building(config, motion, noise_rng, period=steps), driver, steps, info)


def create_record_scenario(config: StructureConfig, motion: GroundMotion, seed: int = 0) -> Scenario:
    """Create an episode in which `motion` occurs once and the driver commands 0 V.

    Args:
        config: The building's settings.
        motion: The ground acceleration, which also sets the episode's duration.
        seed: The seed of the measurement noise.
    """
    building = Building(config, motion, np.random.default_rng(seed))
    driver = SignalDriver(partial(np.zeros, 1000))
    info = {"motion": motion.info, "settings": config.model_dump(mode="json")}
    return Scenario(building, driver, max(round(motion.duration / config.dt), 1), info)


def _generate_excitation_burst(config: StructureConfig, rng: np.random.Generator) -> np.ndarray:
    """Generate 1 to 3 s of valve voltage [V], with a random signal type and amplitude.

    A staircase excites the valve dynamics and the delay, a multisine covers a controller's bandwidth,
    and zero input exposes the free response.
    """
    sample_count = max(round(rng.uniform(1, 3) / config.dt), 1)
    amplitude = np.exp(rng.uniform(*np.log(config.sweep.voltage)))
    signal_type = rng.choice(["staircase", "multisine", "zero"], p=[0.45, 0.45, 0.1])
    if signal_type == "staircase":
        max_width = int(2 ** rng.uniform(0, 5.5))
        return amplitude * generate_staircase(rng, sample_count, (-100, 100), (1, max_width))
    if signal_type == "multisine":
        max_frequency = np.exp(rng.uniform(np.log(3), np.log(40)))  # [Hz]
        band = (0.3 * config.dt, min(max_frequency * config.dt, 0.5))
        return amplitude * generate_multisine(rng, sample_count, band)
    return np.zeros(sample_count)
