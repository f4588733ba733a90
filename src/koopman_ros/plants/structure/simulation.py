"""Open-loop and closed-loop runs of the building under a ground motion, and their figures of merit."""

from dataclasses import dataclass
from typing import Protocol, cast

import numpy as np
from numpy.typing import ArrayLike

from koopman_ros.errors import KoopmanError
from koopman_ros.numerics import runge_kutta
from koopman_ros.numerics.numba_cache import compile_with_dependencies
from koopman_ros.plants.base import ControllerChannels, match_controller_channels
from koopman_ros.plants.structure import kernel
from koopman_ros.plants.structure.config import MAX_DURATION, StructureConfig
from koopman_ros.plants.structure.kernel import (
    ELASTIC_STIFFNESS,
    HYSTERETIC_STRENGTH,
    Simulator,
    step_simulator,
)
from koopman_ros.plants.structure.model import check_state_is_finite, create_simulator
from koopman_ros.plants.structure.motions import GroundMotion
from koopman_ros.plants.structure.plant import VALVE_CHANNEL, get_channel_names, get_noise_std

FIGURE_UNITS = {
    "peak_roof_displacement": "m",
    "rms_roof_displacement": "m",
    "peak_drift": "m",
    "peak_roof_acceleration": "m/s²",
    "peak_stroke": "m",
    "peak_force": "N",
    "peak_voltage": "V",
    "cost": "",
}


class FeedbackController(Protocol):
    """The interface that `simulate` requires of a controller."""

    def reset(self) -> None:
        """Reset the controller's state before a run."""

    def command(self, measurement: np.ndarray) -> ArrayLike:
        """Return the valve voltage [V] for the next sample, as a scalar or an array of shape (1,).

        `measurement` holds the channels of `get_channel_names`. A controller that also has `dt`,
        `sensor_names` and `input_names`, as a trained one does, receives only its `sensor_names`.
        """


@dataclass(frozen=True)
class Response:
    """The trajectory of a building with n storeys. Row k of each array refers to the time k dt.

    Attributes:
        time: The time [s], shape (samples,).
        states: The state as defined in `kernel`, shape (samples, 3 n + 4).
        measurements: The measurements including noise, shape (samples, 2 n + 4).
        commands: The valve voltage [V] after saturation, shape (samples,).
        drifts: The interstorey drifts [m], shape (samples, n).
        storey_forces: The restoring forces [N], shape (samples, n).
        roof_acceleration: The absolute acceleration of the roof [m/s²], shape (samples,).
        figures: The figures of merit, with the keys and the units of `FIGURE_UNITS`.
    """

    time: np.ndarray
    states: np.ndarray
    measurements: np.ndarray
    commands: np.ndarray
    drifts: np.ndarray
    storey_forces: np.ndarray
    roof_acceleration: np.ndarray
    figures: dict[str, float]


def compute_figures_of_merit(simulator: Simulator) -> dict[str, float]:
    """Return the figures of merit of the samples simulated so far, with the keys of `FIGURE_UNITS`.

    Raises:
        KoopmanError: If the simulation has diverged.
    """
    check_state_is_finite(simulator)
    statistics = simulator.statistics[0]
    duration = max(statistics["sample_count"], 1) * simulator.constants[0]["dt"]
    rms_displacement = np.sqrt(statistics["squared_roof_displacement_integral"] / duration)
    return {
        name: float(rms_displacement if name == "rms_roof_displacement" else statistics[name])
        for name in FIGURE_UNITS
    }


def simulate(
    config: StructureConfig,
    motion: GroundMotion,
    controller: FeedbackController | np.ndarray | None = None,
    duration: float | None = None,
    seed: int = 0,
    noise: np.ndarray | None = None,
) -> Response:
    """Simulate the building from rest under a ground motion.

    Args:
        config: The building's settings.
        motion: The ground acceleration.
        controller: A feedback controller, an open-loop voltage sequence [V] that is padded with zeros,
            or None for 0 V.
        duration: The simulated time [s]. By default it is the duration of `motion`.
        seed: The seed of the measurement noise.
        noise: The standard deviation of each measured channel, in place of `config.noise`.

    Raises:
        KoopmanError: If `duration` is out of range, the controller does not match the building, or the
            simulation diverges.
    """
    duration = motion.duration if duration is None else duration
    if not config.dt <= duration <= MAX_DURATION:
        raise KoopmanError(
            f"duration is {duration:g} s; give a duration of {config.dt:g} to {MAX_DURATION:g} s"
        )
    simulator = create_simulator(config, motion)
    sample_count = round(duration / config.dt)
    state_log = np.zeros((sample_count, len(simulator.state) + 1))  # the last column is the roof acceleration
    commands = np.zeros(sample_count)
    measurements = np.zeros((sample_count, len(simulator.measurement)))
    noise_std = get_noise_std(config) if noise is None else noise
    if np.any(noise_std):
        measurements += noise_std * np.random.default_rng(seed).standard_normal(measurements.shape)
    measurements[0] += simulator.measurement

    arrays = (*simulator, state_log, measurements, commands)
    if controller is None or isinstance(controller, np.ndarray):
        open_loop_commands = np.ravel([] if controller is None else controller)[:sample_count]
        commands[: len(open_loop_commands)] = open_loop_commands
        _simulate_samples(0, sample_count, *arrays)
    else:
        sensor_indices = _find_sensor_indices(config, controller)
        controller.reset()
        for k, measurement in enumerate(measurements):
            sensor_values = measurement if sensor_indices is None else measurement[sensor_indices]
            commands[k : k + 1] = controller.command(sensor_values)
            _simulate_samples(k, k + 1, *arrays)

    figures = compute_figures_of_merit(simulator)
    states = state_log[:, :-1]
    drifts = np.diff(states[:, : config.storeys], prepend=0)
    elastic_forces = simulator.storey_parameters[:, ELASTIC_STIFFNESS] * drifts
    hysteretic_forces = simulator.storey_parameters[:, HYSTERETIC_STRENGTH] * states[:, -config.storeys :]
    return Response(
        time=np.arange(sample_count) * config.dt,
        states=states,
        measurements=measurements,
        commands=commands,
        drifts=drifts,
        storey_forces=elastic_forces + hysteretic_forces,
        roof_acceleration=state_log[:, -1],
        figures=figures,
    )


def _find_sensor_indices(config: StructureConfig, controller: FeedbackController) -> np.ndarray | None:
    """Return the indices of the controller's sensors in a measurement, or None if it reads all in order."""
    if not hasattr(controller, "sensor_names"):
        return None
    channels = get_channel_names(config.storeys)
    named_controller = cast(ControllerChannels, controller)
    indices = match_controller_channels(named_controller, config.dt, channels, [VALVE_CHANNEL]).sensors
    return None if indices.tolist() == list(range(len(channels))) else indices


@compile_with_dependencies(kernel, runge_kutta)
def _simulate_samples(start: int, stop: int, *arrays: np.ndarray) -> None:
    """Apply `commands[start:stop]`, and log the state and the measurement after each command.

    `arrays` holds the fields of a `Simulator`, then the state log, the measurements and the commands.
    Numba dispatches on separate arrays much faster than on a named tuple. The measurements are added to
    the noise that their array already holds.
    """
    simulator = Simulator(*arrays[:-3])
    state_log, measurements, commands = arrays[-3:]
    for k in range(start, stop):
        commands[k] = step_simulator(simulator, commands[k])
        if k + 1 < len(state_log):
            for i in range(len(simulator.state)):
                state_log[k + 1, i] = simulator.state[i]
            state_log[k + 1, -1] = simulator.statistics[0].roof_acceleration
            for i in range(len(simulator.measurement)):
                measurements[k + 1, i] += simulator.measurement[i]
