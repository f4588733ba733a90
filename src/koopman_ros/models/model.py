"""The public interface of a trained model."""

import math
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import ArrayLike

from koopman_ros.data.dataset import Dataset, check_dataset
from koopman_ros.errors import KoopmanError, require_module
from koopman_ros.io.container import Arrays, StoredObject
from koopman_ros.io.files import PathLike
from koopman_ros.models.arguments import (
    check_finite,
    check_positive_integer,
    pad_windows,
    validate_arguments,
    validate_forecast,
)
from koopman_ros.models.backtest import compute_backtest_factors
from koopman_ros.models.export.formats import create_casadi_function, export_model
from koopman_ros.models.export.matrices import create_state_space
from koopman_ros.models.linearisation import Linearisation, linearise_model
from koopman_ros.models.model_file import deserialize_model, read_model, serialize_model, write_model
from koopman_ros.models.parts import ModelParts
from koopman_ros.models.prediction_intervals import DEFAULT_COVERAGE_LEVEL
from koopman_ros.models.residual_mlp import ResidualMlp
from koopman_ros.models.rollout import forecast_states, forecast_with_relifting
from koopman_ros.models.spectrum import Spectrum
from koopman_ros.models.transformed_dynamics import TransformedDynamics, get_inner_dynamics
from koopman_ros.type_aliases import JsonObject

if TYPE_CHECKING:
    import casadi
    import control
    from matplotlib.figure import Figure

    from koopman_ros.models.export.torch_module import ForecastModule
    from koopman_ros.models.kernels.coordinates import BatchForecast
    from koopman_ros.models.kernels.forecast import ForecastKernel

# The kernel computes one forecast at a time, so it is memory-bound where A is large. From these sizes on, a
# batch of a linear model is faster in NumPy.
MIN_NUMPY_ORDER = 128
MIN_NUMPY_BATCH_SIZE = 16
NUMPY_CHUNK_VALUES = 4_000_000  # latent values that NumPy holds at once


@dataclass(frozen=True, eq=False, repr=False)
class Model(ModelParts):
    """Forecasts states from their recent history and the future inputs. `train` and `load` return one.

    `ModelParts` documents the fields. `dt` and the channel names are properties that read `schema`.
    """

    def __repr__(self) -> str:
        return (
            f"Model({self.kind}, order {self.order}, history {self.history}, {len(self.state_names)} states, "
            f"{len(self.input_names)} inputs, dt={self.dt:g} s)"
        )

    def forecast(
        self, states: ArrayLike, inputs: ArrayLike | None = None, steps: int = 50, is_compiled: bool = True
    ) -> np.ndarray:
        """Forecast the next `steps` samples. The first call compiles the kernel, or loads it from the cache.

        Args:
            states: The history up to now, shape (n, channels) with n >= 1. A history that is shorter than
                `self.history` is padded with its first sample.
            inputs: Shape (n - 1 + steps, inputs), where `inputs[k]` acts between `states[k]` and
                `states[k + 1]`; None for a model without inputs.
            steps: The forecast horizon.
            is_compiled: If False, the forecast runs in NumPy, which is slower but needs no compilation.

        Returns:
            The states in the data's units, shape (steps, channels). If `states` and `inputs` have a leading
            batch dimension, so has the result. A single history is broadcast over a batch of inputs.

        Raises:
            KoopmanError: If an argument has the wrong shape or is not finite, or the forecast diverges.
        """
        check_positive_integer("steps", steps)
        states, inputs, is_batched = validate_arguments(self, states, inputs, steps)
        relift_steps = self.relift_steps
        future = self._forecast_batch(states, inputs, steps) if is_compiled and not relift_steps else None
        if future is None:  # also if a value was not finite, since the error must name the cause
            windows = pad_windows(self, states, inputs)
            check_finite(self, windows)
            forecast_segment = partial(self._forecast_segment, is_compiled)
            future = forecast_with_relifting(forecast_segment, *windows, relift_steps or steps)
        return future if is_batched else future[0]

    def band(
        self,
        states: ArrayLike,
        inputs: ArrayLike | None = None,
        steps: int = 50,
        level: float = DEFAULT_COVERAGE_LEVEL,
        future: ArrayLike | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the prediction interval around `forecast`.

        Args:
            states: As for `forecast`. Up to 40 rows more than `self.history` scale the interval, by how well
                the model forecasts them.
            inputs: As for `forecast`.
            steps: As for `forecast`.
            level: The fraction of held-out values that the interval contained, up to 0.999.
            future: The result of `forecast` for these arguments, so that it is not computed again.

        Returns:
            The lower and the upper bound, each shaped like the forecast.

        Raises:
            KoopmanError: If `level` is out of range, `future` has the wrong shape, the model is not
                calibrated, or `forecast` raises.
        """
        if self.prediction_intervals is None:
            raise KoopmanError("this model has no prediction intervals; use one that `train` returned")
        check_positive_integer("steps", steps)
        states, inputs, is_batched = validate_arguments(self, states, inputs, steps)
        if future is None:
            future = self.forecast(states, inputs, steps)
        else:
            future = validate_forecast(future, (len(states), steps, states.shape[2]), is_batched)
        windows = pad_windows(self, states, inputs)
        half_widths = self.prediction_intervals.compute_half_widths(self.normalizer, *windows, future, level)
        half_widths *= compute_backtest_factors(self, self._forecast_batch, states, inputs)
        low = future - half_widths
        high = np.add(future, half_widths, out=half_widths)
        return (low, high) if is_batched else (low[0], high[0])

    def spectrum(self) -> Spectrum:
        """Return the eigenvalues and their modes, in order of decreasing contribution."""
        if self.stored_spectrum is None:
            raise KoopmanError("this model has no spectrum; use one that `train` returned")
        return self.stored_spectrum

    def lift(self, states: ArrayLike, inputs: ArrayLike | None = None) -> np.ndarray:
        """Return the lifted state z at the last row of `states`.

        Args:
            states: Shape (n, channels), with an optional batch dimension.
            inputs: At least the n - 1 rows between them. Further rows are ignored.

        Returns:
            The latent state, followed by the newest values of any drifting, angle and quaternion channels,
            which stay constant along a forecast.
        """
        states, inputs, is_batched = validate_arguments(self, states, inputs, 0, allow_extra_inputs=True)
        states, inputs = pad_windows(self, states, inputs)
        latent = self.dynamics.encode(
            self.normalizer.normalize_history(states, inputs[:, : self.history - 1])
        )
        z = np.concatenate([latent, states[:, -1, self.normalizer.anchored_indices]], axis=-1)
        return z if is_batched else z[0]

    def lift_inputs(self, inputs: ArrayLike | None, steps: int) -> np.ndarray:
        """Return the lifted inputs v, for which z' = (A + Σ v_i N_i) z + B v. N is zero unless bilinear.

        Args:
            inputs: As for `forecast`.
            steps: The number of final rows of `inputs` to lift.

        Returns:
            Shape (steps, B.shape[1]): the normalized recent inputs, their learned features, the gates of a
            bilinear model, and a constant 1.

        Raises:
            KoopmanError: If the model has no constant A and B.
        """
        input_map = self._get_input_map()
        inputs = np.empty((steps, 0)) if inputs is None else np.asarray(inputs, float)
        row_count = inputs.shape[-2]
        rows = np.arange(row_count - steps - self.history + 1, row_count).clip(0)
        windows = self.dynamics.stack_input_windows(self.normalizer.normalize_inputs(inputs[..., rows, :]))
        features = [input_map.compute_features(windows)] if input_map.hidden else []
        if term := self.dynamics.bilinear_term:
            features.append(term.gate(windows))
        return np.concatenate([windows, *features, np.ones((*windows.shape[:-1], 1))], axis=-1)

    def decode(self, z: ArrayLike) -> np.ndarray:
        """Return the states in the data's units, shape (..., channels), for lifted states z."""
        z = np.asarray(z, float)
        newest = np.zeros((*z.shape[:-1], len(self.state_names)))
        newest[..., self.normalizer.anchored_indices] = z[..., self.order :]
        normalized = self.dynamics.decode(z[..., None, : self.order])
        return self.normalizer.denormalize_states(normalized, newest)[..., 0, :]

    def linearise(self, states: ArrayLike, inputs: ArrayLike | None = None) -> Linearisation:
        """Return A, B and C around an operating point.

        Args:
            states: One state, shape (channels,), or a history that ends in it, shape (n, channels).
            inputs: One input, shape (inputs,), or a history that ends in it, shape (n, inputs).

        Raises:
            KoopmanError: If an argument has the wrong shape or is not finite.
        """
        return linearise_model(self, states, inputs)

    @property
    def A(self) -> np.ndarray:
        """The matrix A of z' = A z + B v, with z from `lift`."""
        transition_matrix = self.dynamics.transition_matrix
        if transition_matrix is None:
            raise self._create_nonlinearity_error()
        matrix = np.eye(self.order + len(self.normalizer.anchored_indices))
        matrix[: self.order, : self.order] = transition_matrix
        return matrix

    @property
    def B(self) -> np.ndarray:
        """The matrix B of z' = A z + B v, with v from `lift_inputs`."""
        input_map = self._get_input_map()
        readout = [] if input_map.readout is None else [input_map.readout]
        term = self.dynamics.bilinear_term
        gate_rows = np.zeros((len(term.injection) if term else 0, self.order))
        columns = np.vstack([input_map.weight, *readout, gate_rows, input_map.bias])
        return np.vstack([columns.T, np.zeros((len(self.normalizer.anchored_indices), len(columns)))])

    @property
    def N(self) -> np.ndarray:
        """The matrices of z' = (A + Σ v_i N_i) z + B v, shape (len(v), len(z), len(z))."""
        latent_size, lifted_input_size = self.B.shape
        matrices = np.zeros((lifted_input_size, latent_size, latent_size))
        if term := self.dynamics.bilinear_term:
            gate_rows = slice(-1 - len(term.injection), -1)
            outer_products = np.einsum("ri,jr->rij", term.injection, term.projection)
            matrices[gate_rows, : self.order, : self.order] = outer_products
        return matrices

    def plot(self, data: Dataset | None = None, steps: int = 50, episode: int = 0) -> "Figure":
        """Plot forecasts over `data` or, without it, the eigenvalues, and return the Matplotlib figure.

        Args:
            data: Logs with the model's channels.
            steps: The length of each forecast.
            episode: The index of the episode in `data`.
        """
        from koopman_ros.report.notebook import plot_model

        return plot_model(self, data, steps, episode)

    def _repr_html_(self) -> str:
        from koopman_ros.report.notebook import render_model

        return render_model(self)

    def check_data(self, data: Dataset) -> None:
        """Raise a `KoopmanError` unless `data` has this model's channels and sample period."""
        check_dataset(data)
        self.schema.check_compatible(data.schema)

    def save(self, path: PathLike, overwrite: bool = False) -> None:
        """Write the whole model atomically to one safetensors file.

        Raises:
            KoopmanError: If `path` cannot be written, or exists and `overwrite` is false.
        """
        write_model(self, path, overwrite)

    def export(self, path: PathLike, steps: int = 50, continuous: bool = False) -> list[str]:
        """Write the model for another tool.

        Args:
            path: A name that ends in `.onnx`, `.casadi` or `.c`, for the whole forecast, or in `.mat` or
                `.npz`, for A, B and C.
            steps: The horizon of an ONNX or CasADi forecast.
            continuous: Whether A and B are in continuous time.

        Returns:
            A sentence for each part of the model that the file omits.

        Raises:
            KoopmanError: If the format cannot represent the model, or `path` cannot be written.
        """
        return export_model(self, path, steps, continuous)

    def to_torch(self) -> "ForecastModule":
        """Return a differentiable torch module, for which `module(states, inputs, steps)` is `forecast`."""
        require_module("torch", "train")
        from koopman_ros.models.export.torch_module import ForecastModule

        return ForecastModule(self)

    def to_casadi(self, steps: int = 50) -> "casadi.Function":
        """Return `forecast` of `steps` samples from exactly `history` rows, as a CasADi function."""
        return create_casadi_function(self, steps)

    def state_space(
        self, states: ArrayLike | None = None, inputs: ArrayLike | None = None
    ) -> "control.StateSpace":
        """Return a discrete python-control system from deviations of the inputs to those of the states.

        Args:
            states: The operating point, as for `linearise`. Required if the model is nonlinear after its
                encoder.
            inputs: The inputs at the operating point.

        Raises:
            KoopmanError: If the model has no inputs, or an operating point is required and missing.
        """
        return create_state_space(self, states, inputs)

    def to_arrays(self) -> StoredObject:
        """Return the content of the model file, to embed it in another file or send it to another process."""
        return serialize_model(self)

    @classmethod
    def from_arrays(cls, description: JsonObject, arrays: Arrays) -> Self:
        """Create a model from the result of `to_arrays`."""
        return deserialize_model(cls, description, arrays)

    @cached_property
    def kernel(self) -> "ForecastKernel | None":
        """The forecast as one compiled call, or None if the dynamics have no `networks`."""
        if self.dynamics.networks is None:
            return None
        # Numba is slow to import, and training does not use it.
        from koopman_ros.models.kernels.forecast import ForecastKernel

        return ForecastKernel(self.dynamics, self.normalizer)

    @cached_property
    def _compiled_forecast(self) -> "BatchForecast | None":
        """`kernel`, or that of the features within their coordinate change. None if neither exists."""
        dynamics = self.dynamics
        if not isinstance(dynamics, TransformedDynamics) or dynamics.inner.networks is None:
            return self.kernel
        from koopman_ros.models.kernels.coordinates import TransformedKernel
        from koopman_ros.models.kernels.forecast import ForecastKernel

        inner_kernel = ForecastKernel(dynamics.inner, dynamics.feature_normalizer)
        return TransformedKernel(dynamics.coordinates, dynamics.inner.history, inner_kernel)

    def _forecast_batch(self, states: np.ndarray, inputs: np.ndarray, steps: int) -> np.ndarray | None:
        """Forecast with the faster implementation. Return None if a value is not finite."""
        prefers_numpy = (
            len(states) >= MIN_NUMPY_BATCH_SIZE
            and self.kind == "linear"
            and self.order >= MIN_NUMPY_ORDER
            and self._compute_chunk_size(steps) >= MIN_NUMPY_BATCH_SIZE
        )
        if prefers_numpy or self._compiled_forecast is None:
            return self._forecast_in_numpy(states, inputs)
        return self._compiled_forecast(states, inputs)

    def _forecast_segment(self, is_compiled: bool, states: np.ndarray, inputs: np.ndarray) -> np.ndarray:
        """Forecast from finite batches, and raise if the result diverges."""
        forecast_batch = (self._compiled_forecast if is_compiled else None) or self._forecast_in_numpy
        future = forecast_batch(states, inputs)
        if future is None:
            raise KoopmanError("the forecast diverges; check the units of the history and the inputs")
        return future

    def _forecast_in_numpy(self, states: np.ndarray, inputs: np.ndarray) -> np.ndarray | None:
        """Forecast in chunks of the batch, with the arguments and the result of `kernel`."""
        steps = inputs.shape[1] - states.shape[1] + 1
        states, inputs = pad_windows(self, states, inputs)
        if not (np.isfinite(states).all() and np.isfinite(inputs).all()):
            return None
        future = np.empty((len(states), steps, states.shape[2]))
        if len(states):
            chunk_count = math.ceil(len(states) / self._compute_chunk_size(steps))
            for chunk in np.array_split(np.arange(len(states)), chunk_count):
                future[chunk] = forecast_states(self.dynamics, self.normalizer, states[chunk], inputs[chunk])
        return future if np.isfinite(future).all() else None

    def _compute_chunk_size(self, steps: int) -> int:
        return max(1, NUMPY_CHUNK_VALUES // (int(steps) * self.order))

    def _get_input_map(self) -> ResidualMlp:
        input_map = self.dynamics.input_map
        if input_map is None:
            raise self._create_nonlinearity_error()
        return input_map

    def _create_nonlinearity_error(self) -> KoopmanError:
        if get_inner_dynamics(self.dynamics).transition_matrix is not None:
            return KoopmanError(
                "this model integrates a pose or a wrapped angle, so it has no constant A and B; use "
                "model.linearise, or train with pose=False and angles=[]"
            )
        return KoopmanError(
            f"this {self.kind} model has no constant A and B; use model.linearise, or kind='koopman'"
        )


def load(path: PathLike) -> Model:
    """Read a model that `Model.save` wrote.

    Raises:
        KoopmanError: If the file is missing, corrupt or of a newer format, or its dynamics type is not
            registered.
    """
    return read_model(Model, path)
