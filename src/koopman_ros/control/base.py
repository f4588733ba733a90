"""The interface of every controller, with the input limits and the fallback that all kinds share."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import ClassVar, NamedTuple, Self

import numpy as np
from numba import njit
from numpy.typing import ArrayLike

from koopman_ros.control.log_statistics import LogStatistics, SensorMoments
from koopman_ros.control.safety import SafeCommand, resolve_safe_command
from koopman_ros.control.wiring import Wiring
from koopman_ros.errors import KoopmanError
from koopman_ros.io.container import Arrays, write_container
from koopman_ros.io.files import PathLike
from koopman_ros.type_aliases import JsonObject

FORMAT_VERSION = 2


class ControllerParameters(NamedTuple):
    """The part of a controller file that is specific to its kind."""

    metadata: JsonObject
    arrays: Arrays


class Controller(ABC):
    """A discrete-time feedback controller. Call `reset` before a run, and `command` once every `dt`.

    A subclass sets `kind` and implements `compute_command`, `reset_state`, `get_parameters` and
    `from_parameters`. This class validates measurements, enforces the limits, and falls back to the safe
    command.

    Attributes:
        kind: The name of the class in `CONTROLLER_DESIGNERS`.
        wiring: The channels and limits.
        info: The settings, scores and notes of the design, as JSON values.
        dt: The control period [s].
        sensor_names: The entries of a measurement.
        input_names: The entries of a command.
        limits: The lower and upper limits of the command, (2, inputs).
        last_command: The command that acts until the next sample, (inputs,). It is updated in place.
        failure: Why the last command was the safe command, or "" if it was not.
        plan: The predicted commands, (steps, inputs), starting with `last_command`; None without a
            prediction.
    """

    kind: ClassVar[str]

    def __init__(self, wiring: Wiring, info: JsonObject | None = None) -> None:
        self.wiring = wiring
        self.info = info or {}
        self.dt = wiring.dt
        self.sensor_names = wiring.sensor_names
        self.input_names = wiring.input_names
        self.limits = np.array([wiring.low, wiring.high], float)
        self.last_command = np.array(wiring.idle_command, float)
        self.failure = ""
        self.plan: np.ndarray | None = None
        self._output_limits = self.limits  # `command` clips the result of `compute_command` to these
        self._measurement_shape = (len(self.sensor_names),)

    def __repr__(self) -> str:
        sizes = f"{len(self.sensor_names)} sensors, {len(self.input_names)} inputs"
        return f"Controller({self.kind}, {sizes}, dt={self.dt:g} s)"

    @cached_property
    def safe_command(self) -> SafeCommand:
        """The command that replaces the control law after a failure."""
        return resolve_safe_command(self.wiring, defaults=self.wiring.offline_safe_command)

    @property
    def is_awaiting_reference(self) -> bool:
        """Whether the controller tracks channels and has received no reference since it was created."""
        return False

    def set_default_reference(self, measurement: np.ndarray) -> None:  # noqa: B027 - regulators have none
        """Use `measurement` (sensors,) as the reference of each tracked channel that has received none."""

    def get_log_statistics(self) -> LogStatistics:
        """Return the stored statistics of the training logs or, for a format 1 file, an estimate."""
        if self.wiring.log_statistics:
            return LogStatistics.from_json(self.wiring.log_statistics)
        return LogStatistics.from_moments(self._get_sensor_moments(), self.limits)

    def reset(self) -> None:
        """Restore the initial state, as before the first measurement."""
        self.last_command[:] = self.wiring.idle_command
        self.failure = ""
        self.plan = None
        self.reset_state()

    def command(self, measurement: ArrayLike) -> np.ndarray:
        """Process one sample and return the command to apply until the next.

        Args:
            measurement: (sensors,), in the order of `sensor_names`.

        Returns:
            The command, (inputs,). It is finite, and within `limits` or ramping towards them. If the control
            law fails, it is the safe command, and `failure` holds the reason.

        Raises:
            KoopmanError: If `measurement` has the wrong shape, or the control law fails and the safe command
                is undefined.
        """
        unclipped_command = self.compute_command(self._validate_measurement(measurement))
        if unclipped_command is None:
            return self.apply_safe_command("the solver failed")
        if not _clip_if_finite(unclipped_command, self._output_limits, self.last_command):
            self.reset_state()  # the internal state may be non-finite too
            return self.apply_safe_command("the measurement or the command is not finite")
        self.failure = ""
        return self.last_command.copy()

    def skip_sample(self, measurement: ArrayLike) -> None:
        """Update the internal state with a stale `measurement` (sensors,), and keep `last_command`."""
        self.compute_command(self._validate_measurement(measurement))

    def apply_safe_command(self, reason: str) -> np.ndarray:
        """Replace `last_command` with the safe command, which is not clipped to `limits`.

        Args:
            reason: The new value of `failure`.

        Returns:
            The safe command, (inputs,).

        Raises:
            KoopmanError: If an input has neither a safe command nor an `offline_safe_command`.
        """
        self.failure = reason
        self.plan = None
        if self.safe_command.undefined_names:
            raise KoopmanError(f"{reason}, and {self.safe_command.describe_undefined()}")
        self.last_command[:] = self.safe_command.apply(self.last_command)
        return self.last_command.copy()

    def describe_safe_command(self) -> str:
        """Return a description of the safe command, such as "hold for knee, and zero for wheel"."""
        return self.safe_command.describe()

    def save(self, path: PathLike, overwrite: bool = False) -> None:
        """Write a self-contained safetensors file that `load_controller` reads.

        Raises:
            KoopmanError: If `path` exists and `overwrite` is false.
        """
        parameters = self.get_parameters()
        description = {
            "kind": self.kind,
            "wiring": self.wiring.to_json(),
            "info": self.info,
            "parts": parameters.metadata,
        }
        write_container(path, "controller", FORMAT_VERSION, description, parameters.arrays, overwrite)

    @abstractmethod
    def compute_command(self, measurement: np.ndarray) -> np.ndarray | None:
        """Evaluate the control law and advance its internal state. Applications call `command` instead.

        Args:
            measurement: (sensors,), float64, possibly non-finite. `last_command` has acted since the previous
                sample.

        Returns:
            The command before clipping, (inputs,), or None if a solver failed.
        """

    @abstractmethod
    def reset_state(self) -> None:
        """Clear the internal state of `compute_command`. Applications call `reset` instead."""

    @abstractmethod
    def get_parameters(self) -> ControllerParameters:
        """Return everything besides `wiring` and `info` that `from_parameters` needs."""

    @classmethod
    @abstractmethod
    def from_parameters(cls, wiring: Wiring, info: JsonObject, parameters: ControllerParameters) -> Self:
        """Create a controller from the contents of its file."""

    def _get_sensor_moments(self) -> SensorMoments:
        """Return the moments of the logged sensors, as far as the parameters contain them."""
        sensor_count = len(self.sensor_names)
        return SensorMoments(np.zeros(sensor_count), np.zeros(sensor_count), np.zeros(sensor_count, bool))

    def _validate_measurement(self, measurement: ArrayLike) -> np.ndarray:
        values = np.ascontiguousarray(measurement, float)
        if values.shape != self._measurement_shape:
            raise KoopmanError(
                f"the measurement has shape {values.shape}; expected {self._measurement_shape}, "
                "as in `sensor_names`"
            )
        return values


@njit(cache=True)
def _clip_if_finite(command: np.ndarray, limits: np.ndarray, output: np.ndarray) -> bool:
    """Return whether `command` is finite and, if it is, write it to `output`, clipped to `limits`."""
    for value in command:
        if not np.isfinite(value):
            return False
    for i in range(len(output)):
        output[i] = min(max(command[i], limits[0, i]), limits[1, i])
    return True
