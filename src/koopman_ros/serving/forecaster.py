"""The predictor without ROS: serialized sensor messages and plans in, serialized forecasts out.

`Forecaster.serve` calls `Model.forecast` on the sampler's window and the planned inputs. In the common case
`Forecaster.add_message` computes the same values in one compiled call, with the terms that depend only on
the plan taken from a cache.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from koopman_ros.data.plans import PlanBuffer
from koopman_ros.data.resampling.live_sampler import DEFAULT_CAPACITY, LAYOUT_MISMATCH, LiveSampler
from koopman_ros.data.resampling.sampler_kernel import UNSET
from koopman_ros.errors import KoopmanError, format_names
from koopman_ros.messages.decoder import NO_LAYOUT, PackedLayout
from koopman_ros.models.model import Model
from koopman_ros.models.prediction_intervals import DEFAULT_COVERAGE_LEVEL
from koopman_ros.serving.forecast_messages import ForecastMessages, SerializedForecast
from koopman_ros.serving.forecaster_kernel import (
    FORECAST_WRITTEN,
    KernelArguments,
    PlannedInputCache,
    compile_process_payload,
    create_argument_handle,
)

PREFETCH_ROW_COUNT = 30  # later samples that one read of the plan also serves


class Forecast(NamedTuple):
    """A forecast and its arguments, in data units."""

    stamp_ns: int  # of the newest row of the history
    history: np.ndarray  # (n, states)
    inputs: np.ndarray  # (n - 1 + steps, inputs): those applied, then those planned
    states: np.ndarray  # (steps, states)

    @property
    def planned_inputs(self) -> np.ndarray:
        """The future inputs, (steps, inputs)."""
        return self.inputs[len(self.history) - 1 :]


class SerializedInterval(NamedTuple):
    """The bounds of a prediction interval, each in the format of `SerializedForecast.channels`."""

    low: bytes
    high: bytes


class Forecaster:
    """Serves one model on live messages.

    The future of a disturbance is unknown, so its mean in the training data is used.

    Args:
        model: The model to serve.
        steps: The forecast length. A shorter plan shortens the forecast.
        hold_input: Whether to hold the last input if there is no plan. Otherwise there is then no forecast.
        mapping: {channel: "TOPIC.FIELD"}, for channels that use another field than in the training data.
        is_compiled: If False, it runs as plain Python and NumPy until `load_kernels` is called.

    Attributes:
        is_compiled: Whether the kernels are in use.
        row_index: The stamp of the last sample, divided by dt.
        failure_reason: Why the last sample has no forecast, or "".
        is_plan_missing: Whether no plan covered the last sample.
        interval_scales: The factor on each state's prediction interval, which `IntervalTracker` sets.
        channels_buffer: After `add_message` returns FORECAST_WRITTEN, `SerializedForecast.channels`.
        joints_buffer: Likewise, `SerializedForecast.joints`.
    """

    def __init__(
        self,
        model: Model,
        steps: int = 50,
        hold_input: bool = False,
        mapping: Mapping[str, str] | None = None,
        is_compiled: bool = True,
    ) -> None:
        self.steps = steps
        self.sampler = LiveSampler(model, mapping, max(DEFAULT_CAPACITY, model.history), is_compiled=False)
        self.messages = ForecastMessages(model, self.sampler, steps)
        self.row_index = UNSET
        self.failure_reason = ""
        self.is_plan_missing = False
        self.interval_scales = np.ones(len(model.state_names))
        self.channels_buffer, self.joints_buffer, self._payload_views = self.messages.get_buffers(steps)
        self._hold_input = hold_input
        self._history = model.history
        self._layouts: dict[str, PackedLayout] = {}

        config = self.sampler.config
        self._dt_ns = config.dt_ns
        needs_relifting = (model.relift_steps or steps) < steps
        self._needs_numpy = bool(needs_relifting or config.wrap_lower_bounds or config.flipped_quaternions)
        command_names = [name for name in model.input_names if name not in model.disturbance_names]
        self._command_indices = [model.input_names.index(name) for name in command_names]
        self.plans = PlanBuffer({name: self.sampler.channel_paths[name] for name in command_names}, model.dt)
        self.model = model
        self._set_compiled(False)
        if is_compiled:
            self.load_kernels()
        else:
            self._warm_up_kernels()

    @property
    def needs_plan(self) -> bool:
        """Whether the model has inputs other than disturbances."""
        return bool(self._command_indices)

    def load_kernels(self) -> None:
        """Compile all kernels, or load them from the cache. If that raises, serving continues without."""
        self.sampler.load_kernels()
        try:
            self._set_compiled(True)
            self._warm_up_kernels()
        except BaseException:
            self._set_compiled(False)
            raise

    def set_model(self, model: Model) -> None:
        """Serve `model`, which may differ from the previous one only in its dynamics."""
        self.model = model
        # None disables the fast path.
        self._kernel = model.kernel if self.is_compiled and not self._needs_numpy else None
        input_terms = np.empty((0, 0)) if self._kernel is None else self._kernel.empty_input_terms
        self._empty_cache = PlannedInputCache(0, 0, np.empty((0, len(model.input_names))), input_terms)
        self._cache = self._empty_cache
        if self._kernel is not None:
            arguments = KernelArguments(
                self.sampler.kernel_state,
                self._history,
                self._dt_ns,
                self._kernel.packed,
                self._payload_views,
            )
            self._argument_handle = create_argument_handle(arguments)
            self._process_payload = compile_process_payload(self._cache, self._argument_handle)

    def add_plan(self, payload: bytes) -> None:
        """Add a serialized JointTrajectory of future inputs."""
        self.plans.add_plan(payload, self.sampler.get_newest_stamp())
        self._cache = self._empty_cache

    def prefetch_planned_inputs(self) -> None:
        """Fill the cache for the next sample. Call this when idle, to keep `add_message` on the fast path."""
        next_row = self.row_index + 1
        if self.row_index != UNSET and not self._is_cached(next_row):
            self._cache = self._read_active_plan(next_row) or self._empty_cache

    def add_message(self, topic: str, payload: bytes, received_ns: int) -> int:
        """Add a sensor or command message to the sampler, and forecast by the fast path if possible.

        Returns:
            FORECAST_WRITTEN if the forecast is in `channels_buffer` and `joints_buffer`. Otherwise, the
            number of completed rows, for which the caller must call `serve`.
        """
        if self._kernel is None:
            return self.sampler.add_message(topic, payload, received_ns)
        next_row = self.row_index + 1
        layout = self._layouts.get(topic, NO_LAYOUT)
        result = self._process_payload(
            payload, received_ns, layout, next_row, self._cache, self._argument_handle
        )
        if result == FORECAST_WRITTEN:
            self.row_index = next_row
            self.failure_reason = ""
            self.is_plan_missing = False
        elif result == LAYOUT_MISMATCH:
            result = self.sampler.add_message(topic, payload, received_ns)
            self._layouts[topic] = self.sampler.get_layout(topic)
        return result

    def serve(self, lag: int = 0) -> SerializedForecast | None:
        """Forecast from the row that is `lag` rows before the newest.

        Returns:
            The serialized forecast, or None with the cause in `failure_reason`.
        """
        window = self.sampler.get_window(self._history, lag)
        if window is None:
            missing_names = self.sampler.find_lagging_channels() or self.model.input_names
            self.failure_reason = f"waiting for {format_names(missing_names)}"
            return None
        row_index = window.stamp_ns // self._dt_ns
        if row_index < self.row_index:
            self.plans.handle_clock_reset(window.stamp_ns)
            self._cache = self._empty_cache
        self.row_index = row_index
        self.failure_reason = ""
        self.is_plan_missing = False
        if len(window.states) < self._history:
            # Padding would make the forecast depend on when the predictor was started.
            self.failure_reason = f"gathering the {self._history} samples of history that the model reads"
            return None
        try:
            if not self._is_cached(row_index):
                self._cache = self._read_active_plan(row_index) or self._read_fallback_inputs(row_index)
            planned_inputs = self._get_planned_inputs()
            inputs = np.concatenate([window.inputs, planned_inputs])
            states = self.model.forecast(window.states, inputs, len(planned_inputs), self.is_compiled)
        except KoopmanError as error:
            self.failure_reason = str(error)
            return None
        return self.messages.serialize_forecast(window.stamp_ns, states)

    def get_last_forecast(self, lag: int = 0) -> Forecast:
        """Return the forecast that `add_message` or `serve(lag)` has just made, as arrays."""
        window = self.sampler.get_window(self._history, lag)
        assert window is not None
        planned_inputs = self._get_planned_inputs()
        states = self.messages.get_buffers(len(planned_inputs)).views.channel_rows[:, 1:].copy()
        return Forecast(
            window.stamp_ns, window.states, np.concatenate([window.inputs, planned_inputs]), states
        )

    def compute_half_widths(self, forecast: Forecast, level: float) -> np.ndarray:
        """Return the half-widths, (steps, states), of the interval with coverage `level`, such as 0.9.

        They are the model's, which must have prediction intervals, times `interval_scales`.
        """
        intervals = self.model.prediction_intervals
        assert intervals is not None
        half_widths = intervals.compute_half_widths(
            self.model.normalizer,
            forecast.history[None],
            forecast.inputs[None],
            forecast.states[None],
            level,
            self.is_compiled,
        )
        return half_widths[0] * self.interval_scales

    def serialize_interval(self, forecast: Forecast, level: float) -> SerializedInterval:
        """Serialize the interval of `compute_half_widths`."""
        half_widths = self.compute_half_widths(forecast, level)
        low = self.messages.serialize_forecast(forecast.stamp_ns, forecast.states - half_widths)
        high = self.messages.serialize_forecast(forecast.stamp_ns, forecast.states + half_widths)
        self.messages.serialize_forecast(forecast.stamp_ns, forecast.states)  # for `get_last_forecast`
        return SerializedInterval(low.channels, high.channels)

    def _set_compiled(self, is_compiled: bool) -> None:
        self.is_compiled = is_compiled
        self.messages.is_compiled = is_compiled
        self.set_model(self.model)

    def _is_cached(self, row_index: int) -> bool:
        return self._cache.first_row <= row_index < self._cache.stop_row

    def _get_planned_inputs(self) -> np.ndarray:
        """Return the cached future inputs of the last sample, (at most `steps`, inputs)."""
        return self._cache.inputs[self.row_index - self._cache.first_row :][: self.steps]

    def _read_active_plan(self, row_index: int) -> PlannedInputCache | None:
        """Read the inputs from `row_index` on from the newest plan. Return None if it is not active."""
        row_count = self.steps + PREFETCH_ROW_COUNT
        commands: np.ndarray | None = np.empty((row_count, 0))
        if self._command_indices:
            commands = self.plans.sample_active_plan(row_index * self._dt_ns, row_count)
        if commands is None:
            return None
        inputs = self._add_disturbances(commands)
        valid_row_count = PREFETCH_ROW_COUNT + 1 if len(commands) == row_count else len(commands)
        input_terms = self._empty_cache.input_terms
        if self._kernel is not None:
            input_terms = self._kernel.precompute_input_terms(inputs)
        return PlannedInputCache(row_index, row_index + valid_row_count, inputs, input_terms)

    def _read_fallback_inputs(self, row_index: int) -> PlannedInputCache:
        """Combine earlier plans and the held inputs, for this row only: any sample may change the result.

        Raises:
            KoopmanError: If no plan covers `row_index` and `hold_input` is False.
        """
        latest_inputs = self.sampler.get_latest_inputs()
        if latest_inputs is None:
            held_commands = np.full(len(self._command_indices), np.nan)
        else:
            held_commands = latest_inputs[self._command_indices]
        try:
            commands = self.plans.sample_inputs(row_index * self._dt_ns, self.steps, held_commands)
        except KoopmanError:
            self.is_plan_missing = True
            if not self._hold_input:
                raise
            commands = np.tile(held_commands, (self.steps, 1))
        inputs = self._add_disturbances(commands)
        return PlannedInputCache(row_index, row_index, inputs, self._empty_cache.input_terms)

    def _add_disturbances(self, commands: np.ndarray) -> np.ndarray:
        """Return `commands` and the mean disturbances as a contiguous float64 array, for the kernels."""
        inputs = np.empty((len(commands), len(self.model.input_names)))
        inputs[:] = self.model.normalizer.input_mean
        inputs[:, self._command_indices] = commands
        return inputs

    def _warm_up_kernels(self) -> None:
        """Call every kernel once, so that none is compiled or loaded while messages arrive."""
        model = self.model
        history = np.tile(model.normalizer.mean, (self._history, 1))  # an observable may be undefined at 0
        inputs = np.zeros((self._history - 1 + self.steps, len(model.input_names)))
        if self._kernel is not None:
            self._kernel.precompute_input_terms(inputs)
        states = model.forecast(history, inputs, self.steps, self.is_compiled)
        self.messages.serialize_forecast(0, states)
        if model.prediction_intervals:
            self.serialize_interval(Forecast(0, history, inputs, states), DEFAULT_COVERAGE_LEVEL)
