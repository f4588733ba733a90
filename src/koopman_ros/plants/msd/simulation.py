"""Open-loop and closed-loop runs of the chain, and their figures of merit."""

from dataclasses import dataclass

import numpy as np

from koopman_ros.plants.base import Driver
from koopman_ros.plants.msd.config import MsdConfig
from koopman_ros.plants.msd.control import RATE_WEIGHT
from koopman_ros.plants.msd.plant import Chain, create_scenario


@dataclass(frozen=True)
class ChainResponse:
    """The trajectory of one run.

    Attributes:
        inputs: The force [N], shape (samples, 1). Row k acts between rows k and k + 1 of `states`.
        states: The measured positions [m] and velocities [m/s], shape (samples, 2 masses).
    """

    inputs: np.ndarray
    states: np.ndarray

    @property
    def figures(self) -> dict[str, float]:
        """The figures of merit, in SI units."""
        positions, velocities = np.split(self.states, 2, axis=1)
        signal_energies = (positions**2 + velocities**2).sum(axis=0)  # one per mass
        return {
            "peak_force": float(np.abs(self.inputs).max()),
            "peak_displacement": float(np.abs(positions).max()),
            "peak_velocity": float(np.abs(velocities).max()),
            "rms_last_displacement": float(np.sqrt(np.mean(positions[:, -1] ** 2))),
            "energy_share_of_last_five": float(signal_energies[-5:].sum() / (signal_energies.sum() or 1)),
        }


def simulate(config: MsdConfig, seed: int = 0, episode: int = 0) -> ChainResponse:
    """Simulate one episode of the sweep in one compiled call. The values equal those that `collect` records.

    Args:
        config: The chain's settings.
        seed: The random seed of the sweep.
        episode: The episode's index in the sweep.
    """
    scenario = create_scenario(config, seed, episode)
    assert isinstance(scenario.plant, Chain)
    inputs = scenario.driver.plan(scenario.steps)
    return ChainResponse(inputs, scenario.plant.run(inputs))


def simulate_tracking(chain: Chain, driver: Driver, reference: np.ndarray) -> dict[str, float]:
    """Run the chain in closed loop, and evaluate how the last mass tracks a reference.

    Args:
        chain: The plant.
        driver: The controller, which must already have been given `reference`.
        reference: The piecewise-constant position reference [m], shape (samples,).

    Returns:
        `ChainResponse.figures`, the tracking `cost`, and `steady_error` [m]: the largest absolute error
        at three quarters of a constant segment of the reference.
    """
    inputs = np.empty((len(reference), 1))
    states = np.empty((len(reference), len(chain.state)))
    for k in range(len(reference)):
        inputs[k] = chain.step(driver.advance())
        states[k] = chain.state
    errors = states[:, chain.config.masses - 1] - reference
    segments = np.split(errors, np.flatnonzero(np.diff(reference)) + 1)
    input_changes = np.diff(inputs[:, 0], prepend=0)
    return ChainResponse(inputs, states).figures | {
        "steady_error": float(max(abs(segment[3 * len(segment) // 4]) for segment in segments)),
        "cost": float(errors @ errors + RATE_WEIGHT * np.sum(input_changes**2)),
    }
