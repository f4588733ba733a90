"""The chain's default control task: the last mass tracks a position reference."""

import math

import numpy as np

from koopman_ros.plants.msd.config import MsdConfig
from koopman_ros.type_aliases import JsonObject

RATE_WEIGHT = 0.01  # the tracking cost is Σ (error² + RATE_WEIGHT Δu²)
FORCE_LIMIT = 1.5  # [N]
REFERENCE_STEP_DURATION = 20.0  # [s]
REFERENCE_MAGNITUDE_RANGE = (0.1, 0.5)  # [m]


def get_control_defaults(config: MsdConfig, kind: str | None = None) -> JsonObject:
    """Return the default settings of `train_controller` for a controller of `kind`."""
    position_channel = f"joint_states.position.mass_{config.masses}"
    force_channel = f"command.effort.mass_{config.masses}"
    defaults: JsonObject = {"weights": {position_channel: 1.0}, "limits": {force_channel: FORCE_LIMIT}}
    if kind == "neural":
        return defaults
    return defaults | {
        "reference": {position_channel: 0.0},
        "rate_weights": {force_channel: RATE_WEIGHT},
        "offset_gain": 0.2,
        "episodes": 20,
        "model": {"kind": "koopman", "history": 2, "horizon": 20, "steps": 4000},
    }


def sample_step_reference(config: MsdConfig, seed: int = 0, level: float | None = None) -> np.ndarray:
    """Sample a piecewise-constant position reference for the last mass.

    Args:
        config: The chain's settings.
        seed: The seed of the random levels.
        level: A constant reference [m], in place of the random levels.

    Returns:
        The reference [m] at the end of each sample of an episode, shape (samples,).
    """
    if level is not None:
        return np.full(config.sample_count, level)
    rng = np.random.default_rng(seed)
    samples_per_level = max(round(REFERENCE_STEP_DURATION / config.dt), 1)
    level_count = math.ceil(config.sample_count / samples_per_level)
    magnitudes = rng.uniform(*REFERENCE_MAGNITUDE_RANGE, level_count)
    signs = rng.choice([-1, 1], level_count)
    return np.repeat(magnitudes * signs, samples_per_level)[: config.sample_count]
