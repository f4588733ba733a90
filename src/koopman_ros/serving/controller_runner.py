"""The controller node without ROS: serialized measurements in, serialized setpoints and plans out."""

import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveFloat

from koopman_ros.control.base import Controller
from koopman_ros.control.initial_pose import InitialPose
from koopman_ros.control.measurement_monitor import MAX_OUTLIER_ROWS, MeasurementMonitor
from koopman_ros.control.safety import resolve_safe_command
from koopman_ros.control.setpoint import SetpointEncoder
from koopman_ros.control.wiring import (
    JOINT_STATE,
    ROS2_CONTROL_TYPES,
    SafeCommandSetting,
)
from koopman_ros.data.plans import POINT_ARRAYS, create_trajectory_template, pack_plan
from koopman_ros.data.resampling.config import ResamplingConfig
from koopman_ros.data.resampling.live_sampler import LiveSampler
from koopman_ros.errors import KoopmanError
from koopman_ros.io.settings import ORDERED_RANGE, Settings
from koopman_ros.serving.node_parameters import DEFAULT_GOAL_TOLERANCE
from koopman_ros.serving.reference_scheduler import ReferenceScheduler, is_tracking_controller

MAX_BACKLOG_ROW_COUNT = 1024  # a controller with more unprocessed rows is reset
MAX_SAME_CLOCK_OFFSET = 3600.0  # [s]; stamps that are further from the current time are on another clock


class SafetySettings(Settings):
    """Properties of the robot that a controller file does not contain. Dictionary keys are channel patterns.

    Attributes:
        safe_command: What to command on a fault.
        initial_command: For each position input, its initial value or the sensor that measures it.
        constant_fields: The values of the setpoint fields that are not inputs.
        array_lengths: The length of each variable-length array of the setpoint, by field path.
        sensor_ranges: The lowest and the highest valid value of each sensor.
        max_age: The longest time [s] from a sample's stamp to its setpoint.
        frozen_after: The longest time [s] for which the states may stay constant after the command changes.
        dry_run: Whether the commands do not reach the robot, so that the states need not respond to them.
        path_speed: The speed along a path [m/s].
        goal_tolerance: The distance [m] from the end of a path within which the robot has arrived.
    """

    safe_command: SafeCommandSetting = "auto"
    initial_command: dict[str, float | str] = Field(default={})
    constant_fields: dict[str, float] = Field(default={})
    array_lengths: dict[str, NonNegativeInt] = Field(default={})
    sensor_ranges: dict[str, Annotated[tuple[float, float], ORDERED_RANGE]] = Field(default={})
    max_age: PositiveFloat | None = None
    frozen_after: PositiveFloat | None = None
    dry_run: bool = False
    path_speed: PositiveFloat | None = None
    goal_tolerance: PositiveFloat = DEFAULT_GOAL_TOLERANCE


def get_default_timeout(dt: float) -> float:
    """Return the time [s] after which a sample counts as missing or late, for a period of `dt` [s]."""
    return max(0.1, 5 * dt)


class ControllerRunner:
    """Resamples a controller's sensors like its training data, checks them, and serializes its commands.

    A setpoint has the message type of the topic from which the inputs were logged, or JointState if they
    came from a table. The constructor compiles all kernels.

    Args:
        controller: The controller to run.
        deadline: The longest time [s] for one step. A slower step gives the safe command.
        mapping: {channel: "TOPIC.FIELD"}, for channels that use another field than in the training data.
        settings: The properties of the robot.

    Attributes:
        output_topic: The topic on which the robot takes the setpoints.
        scheduler: Takes trajectories, paths and goals. None if the controller tracks no channel.
        is_enabled: Whether samples get setpoints; see `set_enabled`.
        stamp_ns: The stamp of the last processed sample.
        processed_count: The number of times that `compute_setpoint` has found a new sample.
        skipped_count: The number of samples that got no setpoint, because a newer one had already arrived.

    Raises:
        KoopmanError: If the safe command, a field of the setpoint or the initial pose is undefined.
    """

    def __init__(
        self,
        controller: Controller,
        deadline: float,
        mapping: Mapping[str, str] | None = None,
        settings: SafetySettings | None = None,
    ) -> None:
        wiring = controller.wiring
        mapping = mapping or {}
        settings = settings or SafetySettings()
        self.controller = controller
        self._deadline = deadline
        self._max_age = settings.max_age or get_default_timeout(wiring.dt)
        self._initialize_sampler(mapping)
        self.setpoint_encoder = SetpointEncoder(
            wiring, mapping, settings.constant_fields, settings.array_lengths
        )
        safe_command = resolve_safe_command(wiring, mapping, settings.safe_command)
        if safe_command.undefined_names:
            raise KoopmanError(safe_command.describe_undefined())
        controller.safe_command = safe_command
        self._is_position_controlled = bool(safe_command.is_position.any())
        self._initial_pose = InitialPose(wiring, safe_command.is_position, mapping, settings.initial_command)
        self.monitor = MeasurementMonitor(
            wiring, controller.get_log_statistics(), mapping, settings.sensor_ranges, settings.frozen_after
        )
        self.output_topic = wiring.get_output_topic(mapping)
        self.scheduler: ReferenceScheduler | None = None
        if is_tracking_controller(controller):
            self.scheduler = ReferenceScheduler(
                controller, mapping, self._max_age, settings.path_speed, settings.goal_tolerance
            )
        self._waits_for_reference = (
            self._is_position_controlled
            or wiring.waits_for_reference
            or bool(self.scheduler and self.scheduler.path_reference)
        )
        self._is_dry_run = settings.dry_run

        self.is_enabled = True
        self.stamp_ns: int | None = None
        self.processed_count = 0
        self.skipped_count = 0
        self._pending_row_count = 0
        self._episode_count = 0
        self._received_ns = 0
        self._is_same_clock = False
        self._has_started = False  # whether the position inputs have been set from a valid measurement
        self._needs_restart = True
        self._consecutive_fault_count = 0  # rows

        controller.command(np.zeros(len(wiring.sensor_names)))  # compiles its kernels
        self.serialize_plan()
        controller.reset()
        controller.last_command[:] = safe_command.apply(controller.last_command)

    @property
    def is_holding_pose(self) -> bool:
        """Whether the robot stays at its initial pose, because no reference has been given."""
        return self._waits_for_reference and self.controller.is_awaiting_reference

    @property
    def is_idle(self) -> bool:
        """Whether no setpoint is given, so that the robot keeps its last command or takes another node's."""
        is_held_by_robot = self.setpoint_encoder.message_type in ROS2_CONTROL_TYPES
        return not self.is_enabled or (self.is_holding_pose and is_held_by_robot)

    def find_saturated_positions(self) -> list[str]:
        """Return the position inputs whose command is at a limit, so that the reference may be missed."""
        controller = self.controller
        is_saturated = (controller.last_command == controller.limits).any(axis=0)
        indices = np.flatnonzero(is_saturated & controller.safe_command.is_position)
        return [controller.input_names[index] for index in indices]

    def set_enabled(self, is_enabled: bool) -> bytes | None:
        """Start or stop giving setpoints. A start is like the first one, and a stop discards a trajectory.

        Returns:
            On a stop, the safe setpoint with which to leave the robot, as `compute_safe_setpoint` gives it.
        """
        if is_enabled == self.is_enabled:
            return None
        final_setpoint = None if self.stamp_ns is None else self.compute_safe_setpoint("")
        self.is_enabled = is_enabled
        self._has_started = False
        self._needs_restart = True
        if self.scheduler and is_tracking_controller(self.controller):
            self.scheduler.is_enabled = is_enabled
            self.scheduler.cancel()
            if self._waits_for_reference and not is_enabled:
                self.controller.clear_reference()
        return final_setpoint

    def add_message(self, topic: str, payload: bytes, received_ns: int) -> None:
        """Add a serialized sensor message to the sampler."""
        self._pending_row_count += self.sampler.add_message(topic, payload, received_ns)
        self._received_ns = received_ns
        path_reference = self.scheduler and self.scheduler.path_reference
        if path_reference and topic == path_reference.pose.topic:
            path_reference.pose_payload = payload

    def compute_setpoint(self, now_ns: int | None = None) -> bytes | None:
        """Process the pending samples. A gap or a jump in their stamps resets the controller.

        Args:
            now_ns: The current time on the clock of the stamps. By default, the last message's receive time.

        Returns:
            The serialized setpoint for the newest sample. None if there is no new sample, if `is_idle`, or if
            there is a fault before the pose to hold is known.
        """
        if not self._pending_row_count:
            return None
        window = self.sampler.get_window(min(self._pending_row_count, MAX_BACKLOG_ROW_COUNT), wrap=False)
        if window is None:
            return None
        stamp_ns, rows, past_held_values = window
        if self._sensor_order:
            latest_held_values = self.sampler.get_latest_inputs()
            if latest_held_values is None:
                return None
            rows = np.hstack([rows, np.vstack([past_held_values, latest_held_values])])[:, self._sensor_order]
        if (
            self.sampler.episode_count != self._episode_count
            or self._pending_row_count > MAX_BACKLOG_ROW_COUNT
        ):
            self.monitor.reset()
            self._needs_restart = True
        self.stamp_ns = stamp_ns
        self.processed_count += 1
        self.skipped_count += self._pending_row_count - 1
        self._pending_row_count = 0
        self._episode_count = self.sampler.episode_count
        return self._process_rows(rows, stamp_ns, self._received_ns if now_ns is None else now_ns)

    def compute_safe_setpoint(self, reason: str) -> bytes | None:
        """Apply the safe command because of `reason`, and serialize it with the last sample's stamp.

        Returns:
            The setpoint. None if `is_idle`, or if there are position inputs and no valid pose is known.
        """
        command = self.controller.apply_safe_command(reason)
        if self.is_idle or (self._is_position_controlled and not self._has_started):
            return None
        return self.setpoint_encoder.encode(self.stamp_ns or 0, command)

    def serialize_plan(self) -> bytes | None:
        """Serialize the controller's plan as a JointTrajectory, or return None if it has no finite plan."""
        plan = self.controller.plan
        if plan is None or not np.isfinite(plan).all():
            return None
        dt = self.controller.dt
        stamp_ns = self.stamp_ns or 0
        encoder = self.setpoint_encoder
        fields, _, joint_names = zip(*(path.partition(".") for path in encoder.input_paths), strict=True)
        if encoder.message_type != JOINT_STATE or len(set(fields)) > 1 or not all(joint_names):
            return pack_plan(self.controller.input_names, dt, stamp_ns, plan)
        template = create_trajectory_template(joint_names, (POINT_ARRAYS[fields[0]],), len(plan), dt)
        return template.pack(stamp_ns, plan.ravel())

    def _initialize_sampler(self, mapping: Mapping[str, str]) -> None:
        """Create the sampler, and the column order that restores `sensor_names` if it differs.

        A row waits for every sensor that is published at the control rate. A slower disturbance is given to
        the sampler as an input, so that it gets a zero-order hold, as in training.
        """
        wiring = self.controller.wiring
        sensor_names = wiring.sensor_names
        full_config = ResamplingConfig.from_schema(
            replace(wiring.schema, state_names=sensor_names, input_names=wiring.input_names)
        )
        full_config.resolve_fields(mapping)  # also validates the mapping of the inputs
        held_names = []
        for name in wiring.schema.disturbance_names:
            rule = full_config.rules[name]
            is_slow = rule.max_gap is None or rule.period > 1.05 * wiring.dt
            if is_slow and name != sensor_names[0]:  # at least one sensor must complete the rows
                held_names.append(name)
        awaited_names = [name for name in sensor_names if name not in held_names]
        sampled_names = awaited_names + held_names
        self._sensor_order = [sampled_names.index(name) for name in sensor_names] if held_names else []
        # `full_config` has the namespace that the sensors share with the inputs.
        schema = replace(
            wiring.schema, state_names=awaited_names, input_names=held_names, sampling=full_config.to_json()
        )
        sensor_mapping = {name: channel for name, channel in mapping.items() if name in sensor_names}
        self.sampler = LiveSampler(schema, sensor_mapping, MAX_BACKLOG_ROW_COUNT)

    def _process_rows(self, rows: np.ndarray, stamp_ns: int, now_ns: int) -> bytes | None:
        """Check the measurements `rows`, and return the setpoint for the last, stamped `stamp_ns`."""
        controller = self.controller
        # A constant stands for commands that do not act, to which the states need not respond.
        is_acting = not (self._is_dry_run or self.is_idle)
        acting_command = controller.last_command if is_acting else controller.limits.mean(axis=0)
        checked_rows = [self.monitor.check(row, acting_command) for row in rows]
        fault = checked_rows[-1].fault or self._check_age(stamp_ns, now_ns)
        for checked in checked_rows:
            self._consecutive_fault_count = self._consecutive_fault_count + 1 if checked.fault or fault else 0
            is_incomplete = bool(np.isnan(checked.values).any())  # a sensor has had no valid value yet
            self._needs_restart |= is_incomplete or self._consecutive_fault_count > MAX_OUTLIER_ROWS
        if fault:
            if not self._needs_restart:  # a brief fault must not shift the phase of a periodic reference
                for checked in checked_rows:
                    controller.skip_sample(checked.values)
            return self.compute_safe_setpoint(fault)
        measurements = [checked.values for checked in checked_rows if not np.isnan(checked.values).any()]
        if self.is_idle:
            self._has_started = False  # another node may be moving the robot
        if self._needs_restart or self.is_holding_pose:
            self._restart_controller(measurements[-1])
        if self.is_enabled:
            for measurement in measurements[:-1]:
                controller.skip_sample(measurement)
            if self.scheduler:
                self.scheduler.update_reference(stamp_ns, measurements[-1])
                if self.scheduler.is_finished:
                    final_setpoint = self.compute_safe_setpoint("")
                    self.scheduler.finish(measurements[-1])
                    self._needs_restart = True
                    return final_setpoint
        if self.is_idle or self.is_holding_pose:
            self._needs_restart = True
            self._has_started = not self.is_idle
            return None if self.is_idle else self.setpoint_encoder.encode(stamp_ns, controller.last_command)
        command = self._compute_command(measurements[-1])
        plan = controller.plan if self.setpoint_encoder.is_trajectory else None
        has_next_command = plan is not None and len(plan) > 1 and np.isfinite(plan[1]).all()
        next_command = plan[1] if plan is not None and has_next_command else None
        return self.setpoint_encoder.encode(stamp_ns, command, next_command)

    def _check_age(self, stamp_ns: int, now_ns: int) -> str:
        """Return a fault if the sample is older than `max_age`, or "". Stamps on another clock pass."""
        age = (now_ns - stamp_ns) / 1e9
        self._is_same_clock |= abs(age) < MAX_SAME_CLOCK_OFFSET
        if self._is_same_clock and age > self._max_age:
            return (
                f"the measurements are late by over {self._max_age:g} s (`max_age`), "
                "or the clocks are not synchronised"
            )
        return ""

    def _compute_command(self, measurement: np.ndarray) -> np.ndarray:
        """Return the command for `measurement`, or the safe command after a missed deadline."""
        controller = self.controller
        last_command = controller.last_command.copy()
        start_time = time.monotonic()
        command = controller.command(measurement)
        if time.monotonic() - start_time > self._deadline:
            controller.last_command[:] = last_command
            return controller.apply_safe_command(f"a step missed its deadline of {self._deadline:g} s")
        return command

    def _restart_controller(self, measurement: np.ndarray) -> None:
        """Reset the controller. Position inputs continue from the last command, or from the initial pose.

        A gap in the stamps does not move the robot, so the position command must stay continuous.
        """
        controller = self.controller
        safe_command = controller.safe_command
        last_command = controller.last_command
        command = np.where(safe_command.is_position, last_command, safe_command.apply(last_command))
        if not self._has_started:
            self._initial_pose.apply(command, measurement)
            if self._waits_for_reference:
                controller.set_default_reference(measurement)
        if self.scheduler:
            self.scheduler.abort(measurement)
        controller.reset()
        controller.last_command[:] = command
        self._has_started = True
        self._needs_restart = False
