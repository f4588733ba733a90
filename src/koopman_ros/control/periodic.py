"""The controller of a plant that moves in cycles, such as a gait, and that rests at a zero reference."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Self

import numpy as np

from koopman_ros.control.base import ControllerParameters
from koopman_ros.control.observer import Observer, ObserverModel
from koopman_ros.control.periodic_law import PeriodicLaw, compute_fourier_basis
from koopman_ros.control.reference_governor import GovernorLimits, ReferenceGovernor
from koopman_ros.control.task import TrackingTask
from koopman_ros.control.tracking import TrackingController
from koopman_ros.control.wiring import Wiring
from koopman_ros.io.container import add_key_prefix, select_key_prefix
from koopman_ros.type_aliases import JsonObject

OBSERVER_HARMONIC_COUNT = 2
REST_TIME_CONSTANT = 0.5  # [s] of the transition from the initial command to the idle command
PLAN_STEPS = 100


class PeriodicController(TrackingController):
    """The law u = rest + amplitude (K(phase) z - rest), where z lifts the sensors and the estimates.

    The frequency at which the phase advances is one more row of K, so it responds to disturbances. The
    `ReferenceGovernor` sets the amplitude. The rest command tends to the idle command of `wiring`.

    Args:
        wiring: The channels and limits.
        estimated_names: The channels that `observer_model` estimates.
        observer_model: Its basis is that of `compute_observer_basis`.
        law: The lift and the gains.
        limits: The limits of the tracked channels.
        initial_reference: The reference until `track` is called, (tracked,).
        info: The settings, scores and notes of the design.

    Attributes:
        phase: The phase of the next sample [cycles].
        shaped_reference: The reference that the law received at the last sample, (tracked,).
    """

    kind = "periodic"

    def __init__(
        self,
        wiring: Wiring,
        estimated_names: Sequence[str],
        observer_model: ObserverModel,
        law: PeriodicLaw,
        limits: GovernorLimits,
        initial_reference: np.ndarray,
        info: JsonObject | None = None,
    ) -> None:
        task = _create_task_without_cost(wiring, law.tracked_indices, initial_reference)
        super().__init__(wiring, task, np.array([limits.low, limits.high]), info, estimated_names)
        self.observer: Observer = Observer(observer_model)
        self.law = law
        self.governor = ReferenceGovernor(limits, wiring.dt)
        self._output_limits = self.limits
        self._idle_command = np.array(wiring.idle_command)
        self.reset_state()

    @property
    def plan(self) -> np.ndarray | None:
        """The commands (steps, inputs) from `last_command` on, if the lift stays as it is."""
        if self._coefficients is None:
            return None
        phases = self.phase + self._phase_increment * np.arange(PLAN_STEPS - 1)
        outputs = compute_fourier_basis(phases, self.law.harmonic_count) @ self._coefficients
        return np.vstack([self.last_command, self._blend_with_rest(outputs[:, :-1]).clip(*self.limits)])

    @plan.setter
    def plan(self, _: np.ndarray | None) -> None:
        # The base class only ever assigns None, to invalidate the plan.
        self._coefficients: np.ndarray | None = None

    def reset_state(self) -> None:
        """Return to rest, and discard the estimates."""
        self.observer.reset()
        self.governor.reset()
        self.phase = 0.0
        self.shaped_reference = np.zeros(len(self.tracked_names))

    def compute_command(self, measurement: np.ndarray) -> np.ndarray:
        """Update the observer and the governor, evaluate the law, and advance the phase."""
        if not np.isfinite(measurement).all():
            return np.full(len(self.last_command), np.nan)
        law = self.law
        is_first_sample = self.observer.estimate is None
        observer_basis = compute_observer_basis(self.phase, self.governor.amplitude)
        estimate = self.observer.update(measurement, self.last_command, observer_basis)
        channels = np.concatenate([measurement, estimate])
        if is_first_sample:
            self._filtered = channels[law.filtered_indices]
            self._rest_command = self.last_command.copy()
        self._filtered += law.filter_gain * (channels[law.filtered_indices] - self._filtered)
        self._rest_command += min(1.0, self.dt / REST_TIME_CONSTANT) * (
            self._idle_command - self._rest_command
        )
        reference = self._advance_reference()[0]
        self.shaped_reference = self.governor.update(reference, channels[law.tracked_indices])

        lift = law.compute_lift(law.compute_signals(channels, self._filtered, self.shaped_reference))
        self._coefficients = law.gain @ lift
        outputs = compute_fourier_basis(self.phase, law.harmonic_count) @ self._coefficients
        self._phase_increment = self.dt * max(0.0, float(outputs[-1]))
        self.phase = (self.phase + self._phase_increment) % 1 if self.governor.amplitude else 0.0
        return self._blend_with_rest(outputs[:-1])

    def get_parameters(self) -> ControllerParameters:
        """Return the observer, the law and the limits."""
        arrays = (
            add_key_prefix("observer", asdict(self.observer.model))
            | add_key_prefix("law", asdict(self.law))
            | add_key_prefix("governor", self.governor.limits._asdict())
            | {"reference": self.task.initial_reference}
        )
        return ControllerParameters({"estimated_names": self.estimated_names}, arrays)

    @classmethod
    def from_parameters(cls, wiring: Wiring, info: JsonObject, parameters: ControllerParameters) -> Self:
        """Invert `get_parameters`."""
        arrays = parameters.arrays
        return cls(
            wiring,
            parameters.metadata["estimated_names"],
            ObserverModel(**select_key_prefix("observer", arrays)),
            PeriodicLaw(**select_key_prefix("law", arrays)),
            GovernorLimits(**select_key_prefix("governor", arrays)),
            arrays["reference"],
            info,
        )

    def _blend_with_rest(self, commands: np.ndarray) -> np.ndarray:
        return self._rest_command + self.governor.amplitude * (commands - self._rest_command)


def compute_observer_basis(phase: np.ndarray | float, amplitude: np.ndarray | float) -> np.ndarray:
    """Return [1, amplitude × Fourier basis], (..., basis), so that the observer at rest is time-invariant."""
    periodic_terms = np.asarray(amplitude)[..., None] * compute_fourier_basis(phase, OBSERVER_HARMONIC_COUNT)
    return np.concatenate([np.ones((*periodic_terms.shape[:-1], 1)), periodic_terms], axis=-1)


def _create_task_without_cost(
    wiring: Wiring, tracked_indices: np.ndarray, initial_reference: np.ndarray
) -> TrackingTask:
    sensor_count = len(wiring.sensor_names)
    input_count = len(wiring.input_names)
    return TrackingTask(
        output_matrix=np.empty((0, sensor_count)),
        input_weights=np.zeros(input_count),
        rate_weights=np.zeros(input_count),
        max_input_change=np.full(input_count, np.inf),
        sensor_bounds=np.outer([-np.inf, np.inf], np.ones(sensor_count)),
        tracked_indices=tracked_indices,
        initial_reference=initial_reference,
    )
