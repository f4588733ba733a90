"""References that are functions of time, which the controller runner evaluates at every sample."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import ClassVar

import numpy as np

from koopman_ros.control.quantities import get_joint_name
from koopman_ros.control.wiring import MessageField
from koopman_ros.data.joint_trajectory import JointTrajectory, TrajectoryInterpolator, decode_trajectory
from koopman_ros.data.plans import JOINT_TRAJECTORY_TYPE
from koopman_ros.errors import KoopmanError, format_names

type Preview = dict[str, np.ndarray]  # by tracked channel, (steps,)


class TimedReference(ABC):
    """Converts a planner's messages to the reference of each tracked channel.

    Attributes:
        topic_types: The message type of each topic that it reads.
        is_finished: Whether the last preview found the goal reached, so that the robot is to be stopped.
    """

    topic_types: ClassVar[dict[str, str]]
    is_finished = False

    @abstractmethod
    def start(self, topic: str, payload: bytes, now_ns: int, measurement: Mapping[str, float]) -> None:
        """Follow a message that was received at `now_ns`, given the newest value of each sensor.

        Raises:
            KoopmanError: If the message is invalid. The earlier reference then continues.
        """

    @abstractmethod
    def compute_preview(self, times_ns: np.ndarray, measurement: Mapping[str, float]) -> Preview:
        """Return the reference at `times_ns` (steps,), which are the times of the next samples."""

    @abstractmethod
    def clear(self) -> None:
        """Discard all messages."""


class JointTrajectoryReference(TimedReference):
    """Follows a JointTrajectory, interpolated as `joint_trajectory_controller` does.

    Args:
        tracked_fields: The message field of each tracked channel.

    Attributes:
        position_names: The tracked position of each joint.
    """

    topic_types: ClassVar = {"reference/joint_trajectory": JOINT_TRAJECTORY_TYPE}

    def __init__(self, tracked_fields: Mapping[str, MessageField]) -> None:
        self.position_names = _find_joint_channels(tracked_fields, "position")
        self._velocity_names = _find_joint_channels(tracked_fields, "velocity")
        self._first_received_ns = 0
        self._interpolator = TrajectoryInterpolator()

    def start(self, topic: str, payload: bytes, now_ns: int, measurement: Mapping[str, float]) -> None:
        """Replace the reference of the message's joints. The other joints keep theirs."""
        trajectory = decode_trajectory(payload)
        self._check_joint_names(trajectory)
        current_states = {
            joint_name: np.array([measurement[name], 0.0, 0.0])
            for joint_name, name in self.position_names.items()
        }
        self._interpolator.add_trajectory(trajectory, now_ns, current_states)
        self._first_received_ns = self._first_received_ns or now_ns

    def compute_preview(self, times_ns: np.ndarray, measurement: Mapping[str, float]) -> Preview:
        """Return the positions and the tracked velocities of the joints that have a trajectory."""
        joint_names = list(self.position_names)
        # If the measurements are late, the preview begins before the first trajectory was received.
        samples = self._interpolator.sample(np.maximum(times_ns, self._first_received_ns), joint_names)
        preview = {}
        for column, joint_name in enumerate(joint_names):
            positions, velocities, _ = samples[:, :, column].T
            if np.isnan(positions[0]):
                continue
            preview[self.position_names[joint_name]] = positions
            if joint_name in self._velocity_names:
                preview[self._velocity_names[joint_name]] = velocities
        return preview

    def clear(self) -> None:
        """Discard all trajectories."""
        self._interpolator = TrajectoryInterpolator()
        self._first_received_ns = 0

    def _check_joint_names(self, trajectory: JointTrajectory) -> None:
        untracked_names = [name for name in trajectory.joint_names if name not in self.position_names]
        if untracked_names:
            raise KoopmanError(
                f"the trajectory has the untracked joints {format_names(untracked_names)}; "
                f"this controller tracks {format_names(self.position_names)}"
            )


def _find_joint_channels(fields: Mapping[str, MessageField], array: str) -> dict[str, str]:
    """Return the channel that is the "position" or the "velocity" `array` of each joint, by joint name."""
    return {
        joint_name: name for name, field in fields.items() if (joint_name := get_joint_name(field, array))
    }
