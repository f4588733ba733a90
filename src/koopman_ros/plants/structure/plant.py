"""The building as a `Plant`, and the names and the noise of its channels."""

import numpy as np

from koopman_ros.plants.base import Plant
from koopman_ros.plants.structure.config import StructureConfig
from koopman_ros.plants.structure.kernel import step_simulator
from koopman_ros.plants.structure.model import check_state_is_finite, create_simulator
from koopman_ros.plants.structure.motions import GroundMotion

VALVE_CHANNEL = "command.effort.valve"


def get_channel_names(storey_count: int) -> list[str]:
    """Return the channel name of each element of a measurement."""
    joint_names = [f"floor_{index + 1}" for index in range(storey_count)] + ["stroke"]
    return [
        *(f"joint_states.position.{name}" for name in joint_names),
        *(f"joint_states.velocity.{name}" for name in joint_names),
        "joint_states.effort.stroke",
        "imu.linear_acceleration.x",
    ]


def get_noise_std(config: StructureConfig) -> np.ndarray:
    """Return the standard deviation of the noise on each element of a measurement."""
    noise = config.noise
    joint_count = config.storeys + 1
    return np.repeat(
        [noise.position, noise.velocity, noise.force, noise.acceleration], [joint_count, joint_count, 1, 1]
    )


class Building(Plant):
    """The building under a ground motion, initially at rest.

    Args:
        config: The building's settings.
        motion: The ground acceleration.
        rng: The generator of the measurement noise. By default it has the seed 0.
        period: The number of samples after which `motion` repeats. None disables the repetition.
    """

    actuators = ("valve",)
    command_field = "effort"
    state_patterns = ("joint_states.position.*", "joint_states.velocity.*", "joint_states.effort.stroke")
    disturbance_patterns = ("imu.linear_acceleration.x",)

    def __init__(
        self,
        config: StructureConfig,
        motion: GroundMotion,
        rng: np.random.Generator | None = None,
        period: int | None = None,
    ) -> None:
        self.dt = config.dt
        self.channels = get_channel_names(config.storeys)
        self.topics = {"joint_states": "sensor_msgs/msg/JointState", "imu": "sensor_msgs/msg/Imu"}
        # In an Imu message, a covariance of -1 marks a quantity that is not measured.
        unmeasured_fields = {"orientation_covariance": [-1.0], "angular_velocity_covariance": [-1.0]}
        self.fixed_content = {"imu": {"header": {"frame_id": "ground"}, **unmeasured_fields}}
        self.simulator = create_simulator(config, motion)
        noise_std = get_noise_std(config)
        self._noise_std = noise_std if noise_std.any() else None
        self._rng = rng or np.random.default_rng(0)
        self._period = period

    def measure(self) -> np.ndarray:
        """Return the values of `get_channel_names` in SI units, with measurement noise."""
        if self._noise_std is None:
            return self.simulator.measurement.copy()
        return self.simulator.measurement + self._noise_std * self._rng.standard_normal(len(self._noise_std))

    def step(self, setpoint: np.ndarray) -> np.ndarray:
        """Apply the valve voltage `setpoint` [V] for one sample, and return it after saturation."""
        statistics = self.simulator.statistics
        if self._period and statistics["sample_count"][0] == self._period:
            statistics.fill(0)  # the sample count is also the time base of the ground motion
        voltage = step_simulator(self.simulator, float(setpoint[0]))
        check_state_is_finite(self.simulator)
        return np.array([voltage])
