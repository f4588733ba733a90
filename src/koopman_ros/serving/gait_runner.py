"""The quadruped's gait generator, clocked by the stamps of live joint states."""

import json
from typing import NamedTuple

from koopman_ros.plants import load_config
from koopman_ros.plants.messages import create_command_template, create_plan_template
from koopman_ros.plants.quadruped.config import GaitCommand, QuadrupedConfig, Velocity
from koopman_ros.plants.quadruped.gait import GaitDriver

MAX_STAMP_STEP_NS = 10**9  # a larger or negative step between stamps is a clock jump, not elapsed time


class GaitMessages(NamedTuple):
    """The serialized response to one sample."""

    plan: bytes  # trajectory_msgs/JointTrajectory
    setpoint: bytes  # sensor_msgs/JointState


class _TemplateKey(NamedTuple):
    joint_names: list[str]
    dt: float


class GaitRunner:
    """Generates a plan and a setpoint for each sample, with the gait of the announced episode.

    Args:
        config: The robot and the gaits to use until an episode is announced.
        gait_override: A gait that replaces the announced one, or "".
        plan_steps: The number of points in each plan.
        wait_for_episode: Whether to generate nothing until an episode is announced.

    Attributes:
        driver: The gait generator of the current episode.
        episode_error: Why the latest announcement was rejected, or "".
    """

    def __init__(
        self, config: QuadrupedConfig, gait_override: str, plan_steps: int, wait_for_episode: bool
    ) -> None:
        self.episode_error = ""
        self._config = config
        self._gait_override = gait_override
        self._velocity_override: Velocity | None = None
        self._plan_steps = plan_steps
        self._template_key: _TemplateKey | None = None
        self._sample_stamp_ns: int | None = None  # of the newest sample
        self._next_setpoint_ns: int | None = None  # the stamp of the driver's next setpoint
        self._is_sample_pending = False
        self._reset_driver(GaitCommand(gait="stand"), start_ns=0)
        self._is_synchronized = not wait_for_episode

    @property
    def has_received_sample(self) -> bool:
        """Whether `add_sample` has been called."""
        return self._sample_stamp_ns is not None

    @property
    def is_waiting_for_episode(self) -> bool:
        """Whether a sample is pending until an episode is announced."""
        return self._is_sample_pending and not self._is_synchronized

    def set_gait(self, gait: str) -> None:
        """Override the announced gait, or restore it if `gait` is "". Raises KoopmanError if unknown."""
        self.driver.steer(gait=gait or self._announced_gait)
        self._gait_override = gait

    def set_velocity(self, velocity: Velocity) -> None:
        """Override the announced velocity.

        Args:
            velocity: Forward [m/s], leftward [m/s] and yaw rate [rad/s].

        Raises:
            KoopmanError: If `velocity` is not finite.
        """
        self.driver.steer(velocity=velocity)
        self._velocity_override = velocity

    def add_sample(self, stamp_ns: int) -> None:
        """Record the stamp of a joint state, to which `compute_messages` then responds."""
        previous_ns = self._sample_stamp_ns
        self._sample_stamp_ns = stamp_ns
        self._is_sample_pending = True
        if self._next_setpoint_ns is None or previous_ns is None:
            return
        self._is_synchronized = 0 <= stamp_ns - previous_ns <= MAX_STAMP_STEP_NS
        if not self._is_synchronized:
            # A jump usually precedes the announcement of a new episode. Otherwise the next sample resumes.
            self._next_setpoint_ns = stamp_ns

    def add_announcement(self, text: str) -> None:
        """Start or end an episode, given its JSON description. An invalid one sets `episode_error`."""
        try:
            description = json.loads(text)
            if "end_ns" in description:  # a sample of the next episode may arrive before its announcement
                self._suspend_output()
                return
            settings = description["settings"]
            self._config = load_config("quadruped", {key: settings[key] for key in ("robot", "gaits")})
            self._reset_driver(GaitCommand.load(settings["motion"]), int(description["start_ns"]))
            self.episode_error = ""
        except (ValueError, KeyError, TypeError) as error:
            self._suspend_output()
            self.episode_error = f"cannot follow the episode, which must be a quadruped's: {error}"

    def compute_messages(self) -> GaitMessages | None:
        """Advance the gait to the newest sample, and return the response, or None if none is due."""
        stamp_ns = self._sample_stamp_ns
        if stamp_ns is None or not (self._is_synchronized and self._is_sample_pending):
            return None
        self._is_sample_pending = False
        if stamp_ns < self._start_ns:
            return None
        if self._next_setpoint_ns is None:
            self._next_setpoint_ns = stamp_ns
        skipped_count = round((stamp_ns - self._next_setpoint_ns) / self._dt_ns)
        if skipped_count < 0:
            return None  # the sample rate exceeds the setpoint rate
        for _ in range(skipped_count):
            self.driver.advance()
        self._next_setpoint_ns += (skipped_count + 1) * self._dt_ns
        plan = self._plan_template.pack(stamp_ns, self.driver.plan(self._plan_steps).ravel())
        setpoint = self._setpoint_template.pack(stamp_ns, self.driver.advance())
        return GaitMessages(plan, setpoint)

    def _reset_driver(self, command: GaitCommand, start_ns: int) -> None:
        """Restart the gait from the standing pose, with the overrides applied to `command`."""
        robot = self._config.robot
        self._announced_gait = command.gait
        overrides = {
            "gait": self._gait_override or command.gait,
            "velocity": self._velocity_override or command.velocity,
        }
        self.driver = GaitDriver(robot, self._config.gaits, command.model_copy(update=overrides))
        self._start_ns = start_ns
        self._dt_ns = round(robot.dt * 1e9)
        self._next_setpoint_ns = None
        self._is_synchronized = True
        key = _TemplateKey(self.driver.legs.joint_names, robot.dt)
        if key != self._template_key:
            self._template_key = key
            self._plan_template = create_plan_template(key.joint_names, "position", self._plan_steps, key.dt)
            self._setpoint_template = create_command_template(key.joint_names, "position")

    def _suspend_output(self) -> None:
        self._is_synchronized = False
        self._next_setpoint_ns = None
