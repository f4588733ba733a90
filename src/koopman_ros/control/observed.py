"""Output feedback for LQR and MPC: an observer supplies the tracked channels that are not sensors."""

from dataclasses import asdict, replace
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from koopman_ros.control.base import ControllerParameters
from koopman_ros.control.kinds import get_stored_class
from koopman_ros.control.observer import Observer, ObserverModel
from koopman_ros.control.tracking import TrackingController
from koopman_ros.control.wiring import Wiring
from koopman_ros.io.container import add_key_prefix, select_key_prefix
from koopman_ros.type_aliases import JsonObject

INNER_KEY = "observed_controller"  # in the metadata of a file with an observer


class ObservedController(TrackingController):
    """Runs a controller on the sensors and on estimates of its other channels (certainty equivalence).

    Its `kind`, reference and plan are those of `inner`.

    Args:
        wiring: The channels that are measured.
        inner: A controller with the same inputs, whose sensors include those of `wiring`.
        observer_model: Estimates the other sensors of `inner`, in their order there.
        info: The settings, scores and notes of the design.
    """

    def __init__(
        self,
        wiring: Wiring,
        inner: TrackingController,
        observer_model: ObserverModel,
        info: JsonObject | None = None,
    ) -> None:
        estimated_names = [name for name in inner.sensor_names if name not in wiring.sensor_names]
        channel_names = wiring.sensor_names + estimated_names
        self.inner = inner
        self._inner_order = np.array([channel_names.index(name) for name in inner.sensor_names])
        inverse_order = np.argsort(self._inner_order)
        task = replace(
            inner.task,
            output_matrix=inner.task.output_matrix[:, inverse_order],
            sensor_bounds=inner.task.sensor_bounds[:, inverse_order],
            tracked_indices=self._inner_order[inner.task.tracked_indices],
        )
        super().__init__(wiring, task, inner.reference_range, info, estimated_names)
        self.kind = inner.kind  # type: ignore[misc]
        self.horizon = inner.horizon
        self.observer: Observer = Observer(observer_model)
        self.last_command = inner.last_command  # shared, since both update it in place
        self._output_limits = inner._output_limits

    @property
    def reference(self) -> np.ndarray:
        """The reference from the next sample on, (steps, tracked)."""
        return self.inner.reference

    @reference.setter
    def reference(self, rows: np.ndarray) -> None:
        self.inner.reference = rows

    @property
    def plan(self) -> np.ndarray | None:
        """The predicted commands (steps, inputs), starting with `last_command`."""
        return self.inner.plan

    @plan.setter
    def plan(self, commands: np.ndarray | None) -> None:
        self.inner.plan = commands

    def reset(self) -> None:
        """Restore the initial state of the observer and of `inner`."""
        self.inner.reset()
        super().reset()

    def reset_state(self) -> None:
        """Discard the estimates, and the state of `inner`."""
        self.observer.reset()
        self.inner.reset_state()

    def skip_sample(self, measurement: ArrayLike) -> None:
        """Update the observer and `inner` with a stale `measurement` (sensors,), and keep `last_command`."""
        self.inner.skip_sample(self._update_observer(self._validate_measurement(measurement)))

    def compute_command(self, measurement: np.ndarray) -> np.ndarray | None:
        """Update the observer, and evaluate the law of `inner`."""
        return self.inner.compute_command(self._update_observer(measurement))

    def get_parameters(self) -> ControllerParameters:
        """Return the parameters and the wiring of `inner`, and the observer."""
        metadata, arrays = self.inner.get_parameters()
        return ControllerParameters(
            metadata | {INNER_KEY: {"kind": self.kind, "wiring": self.inner.wiring.to_json()}},
            arrays | add_key_prefix("observer", asdict(self.observer.model)),
        )

    @classmethod
    def from_parameters(cls, wiring: Wiring, info: JsonObject, parameters: ControllerParameters) -> Self:
        """Invert `get_parameters`."""
        metadata, arrays = parameters
        inner_wiring = Wiring.from_json(metadata[INNER_KEY]["wiring"])
        inner_class = get_stored_class(metadata[INNER_KEY]["kind"], metadata)
        inner = inner_class.from_parameters(inner_wiring, info, parameters)
        assert isinstance(inner, TrackingController)
        return cls(wiring, inner, ObserverModel(**select_key_prefix("observer", arrays)), info)

    def _update_observer(self, measurement: np.ndarray) -> np.ndarray:
        """Process one sample, and return the measurement of `inner`."""
        with np.errstate(invalid="ignore", over="ignore"):  # `command` checks for non-finite values
            self.observer.update(measurement, self.last_command)
        return self.append_estimates(measurement)[self._inner_order]
