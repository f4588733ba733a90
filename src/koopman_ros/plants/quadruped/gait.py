"""The open-loop gait generator, which converts foot trajectories to joint setpoints."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from koopman_ros.plants.base import Driver
from koopman_ros.plants.quadruped.config import GaitCommand, GaitConfig, RobotConfig, Velocity, get_gait
from koopman_ros.plants.quadruped.legs import JOINT_COUNT, LegKinematics

BLOCK_SIZE = 128  # setpoints per batch; constant, so that the values do not depend on the planning horizon
BLEND_RATE = 4.0  # [1/s]: a change of gait or velocity is 90 % complete after one second
NOISE_CORRELATION_TIME = 0.03  # [s] of the setpoint noise

# Indices into the vector of gait parameters, which is blended as a whole.
FREQUENCY = 0
DUTY_FACTOR = 1
STEP_HEIGHT = 2
THRUST = 3
FORWARD_SHIFT = 4
OUTWARD_SHIFT = 5
FORWARD_VELOCITY = 6
LEFTWARD_VELOCITY = 7
YAW_RATE = 8
PHASE_OFFSETS = slice(9, 13)
_ZERO_WHEN_STANDING = slice(STEP_HEIGHT, PHASE_OFFSETS.start)


class _BlendedParameters(NamedTuple):
    values: np.ndarray  # (times, 13)
    rates: np.ndarray  # (times, 13), the time derivatives of the values
    phases: np.ndarray  # (times,) [strides], the integral of the frequency


class GaitDriver(Driver):
    """Generates the joint setpoints of a gait, starting from a standing pose.

    The error e of each gait parameter decays as a critically damped system with ω = `BLEND_RATE`,

        e(t) = (e(0) + (e'(0) + ω e(0)) t) exp(-ω t),

    so the setpoints stay smooth however often the command changes. The noise is sampled in advance and
    is independent of the command, so `plan` equals the subsequent setpoints unless `steer` is called.

    Args:
        robot: The robot's settings.
        gaits: The available gaits, by name.
        command: The initial gait and velocity.
    """

    def __init__(self, robot: RobotConfig, gaits: Mapping[str, GaitConfig], command: GaitCommand) -> None:
        self.legs = LegKinematics(robot)
        self.command = command
        self._gaits = gaits
        self._dt = robot.dt

        # The error, its rate and the phase refer to the last change of the target.
        self._target = self._compute_target_parameters(command)
        self._error = np.zeros_like(self._target)
        self._error[_ZERO_WHEN_STANDING] = -self._target[_ZERO_WHEN_STANDING]
        self._error_rate = np.zeros_like(self._target)
        self._phase = 0.0  # [strides]
        self._samples_since_change = 0

        # Row 0 of both buffers is the current sample.
        self._setpoint_buffer = np.empty((0, JOINT_COUNT))
        self._noise_buffer = np.empty((0, JOINT_COUNT))

        self._rng = np.random.default_rng(command.noise_seed)
        delays = np.arange(0, 5 * NOISE_CORRELATION_TIME, robot.dt)
        impulse_response = np.exp(-delays / NOISE_CORRELATION_TIME)
        self._filter_weights = command.noise * impulse_response[::-1] / np.linalg.norm(impulse_response)
        self._white_noise = self._rng.standard_normal((len(impulse_response), JOINT_COUNT))

    def steer(self, gait: str | None = None, velocity: Velocity | None = None) -> None:
        """Start a smooth transition to another gait or velocity.

        Args:
            gait: The new gait's name. None keeps the current gait.
            velocity: The new forward [m/s], leftward [m/s] and yaw [rad/s] velocity, which is clipped to
                the gait's `max_velocity`. None keeps the current velocity.

        Raises:
            KoopmanError: If `gait` is unknown or `velocity` is not finite. The driver is then unchanged.
        """
        arguments = {"gait": gait, "velocity": velocity}
        overrides = {key: value for key, value in arguments.items() if value is not None}
        command = GaitCommand.load(self.command, overrides)
        if command == self.command:
            return
        target = self._compute_target_parameters(command)
        current = self._blend_parameters(np.array([self._samples_since_change * self._dt]))
        self._error = current.values[0] - target
        self._error[PHASE_OFFSETS] = (self._error[PHASE_OFFSETS] + 0.5) % 1 - 0.5  # wrap to [-0.5, 0.5)
        self._error_rate = current.rates[0]
        self._phase = current.phases[0] % 1
        self.command = command
        self._target = target
        self._samples_since_change = 0
        self._setpoint_buffer = self._setpoint_buffer[:0]

    def plan(self, steps: int) -> np.ndarray:
        """Return the next joint setpoints [rad] without advancing, shape (steps, 12)."""
        while len(self._setpoint_buffer) < steps:
            first_sample = self._samples_since_change + len(self._setpoint_buffer)
            times = (first_sample + np.arange(BLOCK_SIZE)) * self._dt
            block = self.legs.compute_joint_angles(self._compute_foot_positions(times))
            self._setpoint_buffer = np.vstack([self._setpoint_buffer, block])
        while len(self._noise_buffer) < steps:
            self._noise_buffer = np.vstack([self._noise_buffer, self._sample_noise_block()])
        setpoints = self._setpoint_buffer[:steps] + self._noise_buffer[:steps]
        return np.minimum(np.maximum(setpoints, self.legs.lower_limits), self.legs.upper_limits)

    def advance(self) -> np.ndarray:
        """Return the current joint setpoint [rad], shape (12,), and advance by one sample."""
        setpoint = self.plan(1)[0]
        self._setpoint_buffer = self._setpoint_buffer[1:]
        self._noise_buffer = self._noise_buffer[1:]
        self._samples_since_change += 1
        return setpoint

    def _compute_target_parameters(self, command: GaitCommand) -> np.ndarray:
        gait = get_gait(self._gaits, command.gait)
        velocity = np.clip(command.velocity, np.negative(gait.max_velocity), gait.max_velocity)
        velocity += (gait.trim, 0.0, -gait.veer * velocity[1])
        frequency = gait.frequency * command.frequency
        step_height = gait.step_height * command.step_height
        return np.array(
            [frequency, gait.duty, step_height, gait.thrust, *gait.shift, *velocity, *gait.offsets]
        )

    def _blend_parameters(self, times: np.ndarray) -> _BlendedParameters:
        """Evaluate the gait parameters at `times` [s] after the last change of the target."""
        t = times[:, None]
        slope = self._error_rate + BLEND_RATE * self._error
        decay = np.exp(-BLEND_RATE * t)
        errors = (self._error + slope * t) * decay
        rates = slope * decay - BLEND_RATE * errors
        # The integral of e follows from e'' + 2 ω e' + ω² e = 0.
        error_integrals = (self._error_rate - rates + 2 * BLEND_RATE * (self._error - errors)) / BLEND_RATE**2
        phases = self._phase + self._target[FREQUENCY] * times + error_integrals[:, FREQUENCY]
        return _BlendedParameters(self._target + errors, rates, phases)

    def _compute_foot_positions(self, times: np.ndarray) -> np.ndarray:
        """Return the foot positions [m] in the body frame, shape (times, 4, 3).

        In stance a foot moves backward at the body's velocity. In swing it returns along a cubic that
        matches that velocity at both ends, with a sin² height profile.
        """
        blended = self._blend_parameters(times)
        parameters = blended.values.T[:, :, None]
        duty_factor = parameters[DUTY_FACTOR]
        leg_phase = (blended.phases[:, None] - blended.values[:, PHASE_OFFSETS]) % 1
        stance_phase = np.minimum(leg_phase / duty_factor, 1)
        swing_phase = np.maximum(leg_phase - duty_factor, 0) / (1 - duty_factor)
        # The foot's displacement from its neutral position, divided by the body's velocity [s].
        lead_time = (duty_factor / 2 - leg_phase + swing_phase**2 * (3 - 2 * swing_phase)) / parameters[
            FREQUENCY
        ]

        stance_x, stance_y, stance_z = self.legs.stance_positions.T
        neutral_x = stance_x + parameters[FORWARD_SHIFT]
        neutral_y = stance_y + np.sign(stance_y) * parameters[OUTWARD_SHIFT]
        swing_height = parameters[STEP_HEIGHT] * np.sin(np.pi * swing_phase) ** 2
        stance_extension = parameters[THRUST] * np.sin(np.pi * stance_phase) ** 2
        x = neutral_x + lead_time * (parameters[FORWARD_VELOCITY] - parameters[YAW_RATE] * neutral_y)
        y = neutral_y + lead_time * (parameters[LEFTWARD_VELOCITY] + parameters[YAW_RATE] * neutral_x)
        z = stance_z + (swing_height - stance_extension)
        return np.stack([x, y, z], axis=-1)

    def _sample_noise_block(self) -> np.ndarray:
        """Return the next block of low-pass filtered setpoint noise [rad], shape (BLOCK_SIZE, 12)."""
        white_noise = np.vstack([self._white_noise, self._rng.standard_normal((BLOCK_SIZE, JOINT_COUNT))])
        self._white_noise = white_noise[BLOCK_SIZE:]
        noise = np.zeros((BLOCK_SIZE, JOINT_COUNT))
        for k, weight in enumerate(self._filter_weights):
            noise += weight * white_noise[k : k + BLOCK_SIZE]
        return noise
