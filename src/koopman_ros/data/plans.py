"""Conversion between JointTrajectory messages (plans) and the future inputs of a model."""

from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from koopman_ros.data.channel_names import ChannelPath
from koopman_ros.errors import KoopmanError
from koopman_ros.messages.encoder import MessageTemplate
from koopman_ros.messages.layout import MessageLayout

JOINT_TRAJECTORY_TYPE = "trajectory_msgs/msg/JointTrajectory"
# Maps each array of JointState to the corresponding array of JointTrajectoryPoint.
POINT_ARRAYS = {"position": "positions", "velocity": "velocities", "effort": "effort"}
MAX_POINT_COUNT = 100_000

_MAX_PLAN_COUNT = 64
_MAX_CACHED_LAYOUT_COUNT = 128
_CDR_HEADER_SIZE = 4  # [bytes]


@lru_cache(maxsize=128)
def create_trajectory_template(
    joints: tuple[str, ...], arrays: tuple[str, ...], steps: int, dt: float, first_step: int = 0
) -> MessageTemplate:
    """Return a template for a JointTrajectory with equally spaced points.

    Args:
        joints: The joint names.
        arrays: The arrays of each point to fill, such as "positions".
        steps: The number of points.
        dt: The interval between points [s].
        first_step: Point k has a `time_from_start` of (first_step + k) dt.

    Returns:
        A template that packs a flattened array of shape (steps, arrays, joints).
    """
    points = []
    fields = []
    for step in range(steps):
        seconds, nanoseconds = divmod((first_step + step) * round(dt * 1e9), 10**9)
        points.append({"time_from_start": {"sec": seconds, "nanosec": nanoseconds}})
        fields += [f"points[{step}].{array}[{index}]" for array in arrays for index in range(len(joints))]
    return MessageTemplate(JOINT_TRAJECTORY_TYPE, fields, {"joint_names": list(joints), "points": points})


def pack_plan(names: Sequence[str], dt: float, stamp_ns: int, inputs: np.ndarray) -> bytes:
    """Serialize `inputs` (steps, channels) as a plan whose joint names are the channel `names`.

    This form is valid for any input channel. `dt` is the interval between points [s].
    """
    template = create_trajectory_template(tuple(names), ("positions",), len(inputs), dt)
    return template.pack(stamp_ns, inputs.ravel())


class _PlanLayout(NamedTuple):
    """The locations of a plan's fields, relative to the end of the CDR header."""

    message_layout: MessageLayout
    time_indices: np.ndarray  # (points, 2) of the seconds and nanoseconds, in 4-byte words
    value_indices: np.ndarray  # (points, inputs), in 8-byte words


class _PlanPoints(NamedTuple):
    times_ns: np.ndarray  # (points,) on the stamp clock
    values: np.ndarray  # (points, inputs)


@dataclass
class _Plan:
    payload: bytes
    received_ns: int | None  # on the stamp clock; None if the plan arrived before the first sample
    points: _PlanPoints | None = None  # decoded on first use
    error: str = ""  # cached, so that a malformed plan is not decoded again for every sample


class PlanBuffer:
    """Stores the most recent plans, and resamples them with a zero-order hold.

    A point applies until the next point, and the last point applies for one step. The input
    "command.effort.knee" is read from the effort of the joint "knee". Any input can also be given as the
    position of a joint that has the channel's name, such as "cmd_vel.linear.x".

    Args:
        channel_paths: The topic and field of each input, by its name in the model.
        dt: The model's time step [s].
    """

    def __init__(self, channel_paths: Mapping[str, ChannelPath], dt: float) -> None:
        # For each input, the fields of a point that may contain it, in order of precedence.
        self._point_fields: dict[str, list[str]] = {}
        for name, (topic, field) in channel_paths.items():
            self._point_fields[name] = [f"positions.{name}", f"positions.{topic}.{field}"]
            array, _, joint = field.partition(".")
            if array in POINT_ARRAYS:
                self._point_fields[name].append(f"{POINT_ARRAYS[array]}.{joint}")
        self._dt_ns = round(dt * 1e9)
        self._tolerance_ns = self._dt_ns // 1000  # for stamps that were computed in floating-point seconds
        self._plans: deque[_Plan] = deque(maxlen=_MAX_PLAN_COUNT)
        self._layouts_by_size: dict[int, _PlanLayout] = {}

    def add_plan(self, payload: bytes, now_ns: int | None) -> None:
        """Store a serialized plan, which is decoded on first use.

        A zero stamp in the plan means `now_ns`, or the time of the next sample if `now_ns` is None.
        """
        self._plans.append(_Plan(payload, now_ns))

    def handle_clock_reset(self, now_ns: int) -> None:
        """Discard the plans from before the clock jumped back to `now_ns`."""
        if not self._plans:
            return
        newest_plan = self._plans[-1]
        self._plans.clear()
        # Topics are not ordered, so the first plan after the reset may arrive before the first sample.
        with suppress(KoopmanError):
            stamp_ns = self._get_layout(newest_plan.payload).message_layout.read_stamp(newest_plan.payload)
            if abs(stamp_ns - now_ns) <= self._dt_ns:
                self._plans.append(newest_plan)

    def sample_inputs(self, now_ns: int, steps: int, held_inputs: np.ndarray) -> np.ndarray:
        """Return the planned inputs from `now_ns` on.

        Args:
            now_ns: The time of the first step, on the stamp clock.
            steps: The maximum number of steps. There are fewer if the newest plan ends earlier.
            held_inputs: The inputs for the steps before the first point of any plan, (inputs,). Earlier
                plans apply until the first point of the newest plan.

        Returns:
            The inputs, (at most `steps`, inputs).

        Raises:
            KoopmanError: If there is no plan, or the newest is malformed or covers none of the steps.
        """
        if not self._plans:
            raise KoopmanError("no plan has been received; publish one on `plan`, or set hold_input to true")
        step_times = now_ns + self._tolerance_ns + self._dt_ns * np.arange(steps)
        point_times = self._get_points(self._plans[-1], now_ns).times_ns
        step_count = 0
        if len(point_times):
            step_count = int(step_times.searchsorted(point_times[-1] + 2 * self._tolerance_ns, "right"))
        if not step_count or step_times[step_count - 1] < point_times[0]:
            raise KoopmanError(
                "the newest plan does not cover the forecast horizon; check its stamp and its length"
            )

        inputs = np.tile(held_inputs, (step_count, 1))
        stop = step_count  # newer plans have filled the steps from this index on
        for plan in reversed(self._plans):
            try:
                point_times, values = self._get_points(plan, now_ns)
            except KoopmanError:  # an earlier, malformed plan never took effect
                continue
            if not len(point_times):
                break
            start = int(step_times[:stop].searchsorted(point_times[0]))
            inputs[start:stop] = values[point_times.searchsorted(step_times[start:stop], "right") - 1]
            stop = start
            if not stop:
                break
        return inputs

    def sample_active_plan(self, now_ns: int, steps: int) -> np.ndarray | None:
        """Return the result of `sample_inputs` if only the newest plan determines it, and otherwise None.

        The rows then remain valid for later samples until another plan arrives, so they can be cached.
        """
        if not self._plans:
            return None
        plan = self._plans[-1]
        if plan.points is None and plan.received_ns is None:
            return None  # a zero stamp would refer to the next sample, whose time is unknown
        with suppress(KoopmanError):
            point_times, values = self._get_points(plan, now_ns)
            if len(point_times) and point_times[0] <= now_ns + self._tolerance_ns:
                return self.sample_inputs(now_ns, steps, values[0])
        return None

    def _get_points(self, plan: _Plan, now_ns: int) -> _PlanPoints:
        if plan.points is None and not plan.error:
            received_ns = now_ns if plan.received_ns is None else plan.received_ns
            try:
                plan.points = self._decode_points(plan.payload, received_ns)
            except KoopmanError as error:
                plan.error = str(error)
        if plan.points is None:
            raise KoopmanError(plan.error)
        return plan.points

    def _decode_points(self, payload: bytes, received_ns: int) -> _PlanPoints:
        layout = self._get_layout(payload)
        body = memoryview(payload)[_CDR_HEADER_SIZE:]
        byte_order = layout.message_layout.byte_order
        seconds, nanoseconds = np.frombuffer(body, f"{byte_order}i4", len(body) // 4)[layout.time_indices].T
        start_ns = layout.message_layout.read_stamp(payload) or received_ns
        times_ns = start_ns + seconds.astype(np.int64) * 10**9 + nanoseconds
        if (times_ns[1:] <= times_ns[:-1]).any():
            raise KoopmanError("the plan's points are out of order; time_from_start must strictly increase")
        values = np.frombuffer(body, f"{byte_order}f8", len(body) // 8)[layout.value_indices].astype(float)
        if not np.isfinite(values).all():
            raise KoopmanError(
                "the plan contains NaN or infinity; give each input a finite value at each point"
            )
        return _PlanPoints(times_ns, values)

    def _get_layout(self, payload: bytes) -> _PlanLayout:
        layout = self._layouts_by_size.get(len(payload))
        if layout is None or not layout.message_layout.matches_payload(payload):
            layout = self._parse_layout(payload)
            if len(self._layouts_by_size) >= _MAX_CACHED_LAYOUT_COUNT:
                self._layouts_by_size.clear()
            self._layouts_by_size[len(payload)] = layout
        return layout

    def _parse_layout(self, payload: bytes) -> _PlanLayout:
        layout = MessageLayout(JOINT_TRAJECTORY_TYPE, payload, max_array_length=MAX_POINT_COUNT)
        if layout.long_array_lengths:
            raise KoopmanError(f"the plan has over {MAX_POINT_COUNT} points; publish it in parts")
        locations = layout.field_locations
        time_offsets: list[list[int]] = []
        value_offsets = []
        while f"points[{len(time_offsets)}].time_from_start.sec" in locations:
            prefix = f"points[{len(time_offsets)}]."
            seconds = locations[f"{prefix}time_from_start.sec"]
            nanoseconds = locations[f"{prefix}time_from_start.nanosec"]
            time_offsets.append([seconds.offset, nanoseconds.offset])
            for name, fields in self._point_fields.items():
                field = next((field for field in fields if prefix + field in locations), None)
                if field is None:
                    array, _, joint = fields[-1].partition(".")
                    raise KoopmanError(f"the plan lacks '{name}'; give `{array}` for the joint '{joint}'")
                value_offsets.append(locations[prefix + field].offset)
        # These are no longer needed, and take most of the memory of a cached layout.
        layout.field_locations = {}
        layout.field_names = []
        return _PlanLayout(
            layout,
            (np.array(time_offsets, np.int64).reshape(-1, 2) - _CDR_HEADER_SIZE) // 4,
            (np.array(value_offsets, np.int64).reshape(-1, len(self._point_fields)) - _CDR_HEADER_SIZE) // 8,
        )
