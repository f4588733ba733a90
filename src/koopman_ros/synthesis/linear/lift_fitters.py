"""System identification for LQR and MPC: fits a `Lift` to the logs and to any closed-loop trajectories."""

from abc import ABC, abstractmethod
from dataclasses import replace

import numpy as np
from scipy.linalg import solve_toeplitz

from koopman_ros.control.cycle_lift import CycleLift
from koopman_ros.control.lift import Lift
from koopman_ros.control.model_lift import ModelLift
from koopman_ros.control.task import TrackingTask
from koopman_ros.control.wiring import Wiring
from koopman_ros.data.dataset import Dataset, Episode
from koopman_ros.errors import KoopmanError, format_names
from koopman_ros.models.model import Model
from koopman_ros.synthesis.designer import DesignRequest
from koopman_ros.synthesis.linear.cycle_fitting import fit_cycle, fit_periodic_transition
from koopman_ros.synthesis.linear.settings import LinearSettings
from koopman_ros.synthesis.linear.trajectory import Trajectory
from koopman_ros.synthesis.model_training import train_plant_model
from koopman_ros.type_aliases import JsonObject

# White noise with this fraction of a disturbance's variance regularises its autoregression. Less
# regularisation gains little on disturbances like the logged ones, and is harmful on broadband ones.
AUTOREGRESSION_NOISE_FRACTION = 0.3


class LiftFitter(ABC):
    """Holds the identification data of one design, and fits a lift to it.

    Attributes:
        data: The logs, without the states and disturbances that are not sensors.
        scores: Entries for the controller's `info["scores"]`.
        notes: Entries for the controller's `info["notes"]`.
    """

    def __init__(self, request: DesignRequest[LinearSettings], wiring: Wiring, task: TrackingTask) -> None:
        self.data = drop_unmeasured_channels(request.data, wiring.sensor_names)
        self.scores: dict[str, float] = {}
        self.notes: list[str] = []
        self._request = request
        self._wiring = wiring
        self._task = task

    @abstractmethod
    def fit_lift(self) -> Lift:
        """Fit a lift to all the data so far, and update `scores` and `notes`."""

    @abstractmethod
    def add_trajectories(self, trajectories: list[Trajectory]) -> None:
        """Add closed-loop data for the next fit."""

    @abstractmethod
    def sample_reference(self, rng: np.random.Generator) -> np.ndarray:
        """Return a random reference (references,) that occurs in the data."""


class ModelLiftFitter(LiftFitter):
    """Fits a `ModelLift`, with the caller's model or a newly trained one."""

    def fit_lift(self) -> Lift:
        """Train the model unless the caller passed one, and fit the disturbance autoregression."""
        settings = self._request.settings
        model = self._request.model or train_control_model(self.data, self._request, settings.model)
        self.scores |= {name: model.scores[name] for name in ("nmse", "linear_nmse") if name in model.scores}
        self.notes = model.notes
        coefficients = _fit_disturbance_autoregression(
            self.data, model.normalizer.input_mean, settings.disturbance_history
        )
        return ModelLift(replace(model, baseline=None), coefficients, self._task, settings.get_offset_gain())

    def add_trajectories(self, trajectories: list[Trajectory]) -> None:
        """Append each trajectory to `data` as an episode."""
        column_boundaries = [len(self.data.state_names), len(self._wiring.sensor_names)]
        episodes = []
        for trajectory in trajectories:
            states, disturbances, commands = np.hsplit(trajectory.values, column_boundaries)
            time = self.data.dt * np.arange(len(states))
            episodes.append(Episode(time, states, np.hstack([commands, disturbances])))
        self.data = replace(self.data, episodes=self.data.episodes + episodes)

    def sample_reference(self, rng: np.random.Generator) -> np.ndarray:
        """Return the tracked states of a random row of a random episode."""
        episode = self.data.episodes[rng.integers(len(self.data.episodes))]
        return rng.choice(episode.states)[self._task.tracked_indices]


class CycleLiftFitter(LiftFitter):
    """Fits a `CycleLift`. The orbits are fitted once, to the logs; closed-loop data refines the dynamics."""

    def __init__(self, request: DesignRequest[LinearSettings], wiring: Wiring, task: TrackingTask) -> None:
        super().__init__(request, wiring, task)
        input_count = len(wiring.input_names)
        channel_names = wiring.sensor_names + wiring.input_names
        episodes = [
            np.hstack([episode.states, episode.inputs[:, input_count:], episode.inputs[:, :input_count]])
            for episode in self.data.episodes
        ]
        has_fault = [bool(episode.info.get("fault")) for episode in self.data.episodes]
        cycle, trajectories = fit_cycle(episodes, has_fault, channel_names, input_count, task.tracked_indices)
        self._cycle = cycle
        self._trajectories = trajectories
        self._logged_references = np.array(
            [trajectory.reference for trajectory in trajectories if not trajectory.has_fault]
        )

        self.scores["period"] = cycle.period
        duration = cycle.period * self.data.dt
        self.notes.append(
            f"{len(trajectories)} of {len(episodes)} episodes repeat a cycle of {duration:g} s."
        )
        for index, (low, high) in zip(task.tracked_indices, cycle.reference_range.T, strict=True):
            self.notes.append(f"References for {channel_names[index]} range from {low:.2g} to {high:.2g}.")

    def fit_lift(self) -> Lift:
        """Fit the periodic dynamics. The initial phase is the one with the command nearest to idle."""
        input_count = len(self._wiring.input_names)
        reference = self._task.initial_reference.clip(*self._cycle.reference_range)
        commands = self._cycle.evaluate(reference)[:, -input_count:]
        initial_phase = int(np.linalg.norm(commands - self._wiring.idle_command, axis=1).argmin())
        transition = fit_periodic_transition(self._cycle, self._trajectories, input_count)
        offset_gain = self._request.settings.get_offset_gain()
        return CycleLift(self._cycle, transition, self._task, offset_gain, initial_phase)

    def add_trajectories(self, trajectories: list[Trajectory]) -> None:
        """Append `trajectories` to those from the logs."""
        self._trajectories += trajectories

    def sample_reference(self, rng: np.random.Generator) -> np.ndarray:
        """Return the reference of a random fault-free episode of the logs."""
        return rng.choice(self._logged_references)


def train_control_model(data: Dataset, request: DesignRequest[LinearSettings], settings: JsonObject) -> Model:
    """Train a model with `settings`. A Koopman model is by default one that linear control can use."""
    is_linear_kind = settings.get("kind", "koopman") in ("koopman", "linear")
    defaults = {"for_control": is_linear_kind, "seed": request.settings.seed}
    return train_plant_model(data, defaults | settings, request.progress)


def check_model_sensors(model: Model, wiring: Wiring) -> None:
    """Raise a `KoopmanError` if `model` reads a channel that is not a sensor."""
    required_names = model.state_names + model.disturbance_names
    missing_names = [name for name in required_names if name not in wiring.sensor_names]
    if missing_names:
        raise KoopmanError(
            f"the model reads {format_names(missing_names)}; add them to 'sensors', or omit --model"
        )


def drop_unmeasured_channels(data: Dataset, sensor_names: list[str]) -> Dataset:
    """Return `data` without the states and disturbances that are not in `sensor_names`."""
    unmeasured = {*data.state_names, *data.disturbance_names} - set(sensor_names)
    if not unmeasured:
        return data
    state_mask = [name not in unmeasured for name in data.state_names]
    input_mask = [name not in unmeasured for name in data.input_names]
    schema = replace(
        data.schema,
        state_names=[name for name in data.state_names if name not in unmeasured],
        input_names=[name for name in data.input_names if name not in unmeasured],
        disturbance_names=[name for name in data.disturbance_names if name not in unmeasured],
        angle_names=[name for name in data.angle_names if name not in unmeasured],
        quaternion_names=[group for group in data.quaternion_names if unmeasured.isdisjoint(group)],
    )
    episodes = [
        replace(episode, states=episode.states[:, state_mask], inputs=episode.inputs[:, input_mask])
        for episode in data.episodes
    ]
    return replace(data, schema=schema, episodes=episodes)


def _fit_disturbance_autoregression(data: Dataset, input_mean: np.ndarray, lag_count: int) -> np.ndarray:
    """Return the coefficients (disturbances, lag_count) by the Yule-Walker method, which is always stable."""
    coefficients = np.zeros((len(data.disturbance_names), lag_count))
    for row, name in enumerate(data.disturbance_names):
        column = data.input_names.index(name)
        autocovariance = np.zeros(lag_count + 1)
        for episode in data.episodes:
            padded = np.pad(episode.inputs[:, column] - input_mean[column], (0, lag_count))
            autocovariance += np.correlate(padded, padded[:-lag_count])
        autocovariance[0] = (1 + AUTOREGRESSION_NOISE_FRACTION) * autocovariance[0] + 1e-30
        coefficients[row] = solve_toeplitz(autocovariance[:-1], autocovariance[1:])
    return coefficients
