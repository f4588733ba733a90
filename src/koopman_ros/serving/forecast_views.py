"""A forecast as messages that plotting tools overlay on the measurements: a Path and a JointState."""

from functools import lru_cache

import numpy as np

from koopman_ros.data.plans import POINT_ARRAYS
from koopman_ros.data.pose_channels import find_pose_channels
from koopman_ros.data.resampling.live_sampler import LiveSampler
from koopman_ros.data.schema import HasSchema
from koopman_ros.messages.deserialization import read_frame_id
from koopman_ros.messages.encoder import MessageTemplate
from koopman_ros.serving.forecast_messages import find_joint_channels

_POSE_FIELDS = [f"position.{axis}" for axis in "xyz"] + [f"orientation.{axis}" for axis in "xyzw"]


class ForecastViews:
    """Serializes the forecasts of one model.

    Args:
        model: Supplies the channel names and dt.
        sampler: Supplies the topic and field of each channel.

    Attributes:
        pose: The states that form a pose, or None.
    """

    def __init__(self, model: HasSchema, sampler: LiveSampler) -> None:
        names = model.state_names
        self._dt_ns = sampler.config.dt_ns
        self.pose = find_pose_channels({name: sampler.channel_paths[name] for name in names})
        pose_names = {}
        if self.pose:
            pose_names = {f"position.{axis}": name for axis, name in self.pose.position_names.items()}
            pose_names |= {f"orientation.{axis}": name for axis, name in self.pose.orientation_names.items()}
        self._pose_columns = {
            _POSE_FIELDS.index(field): names.index(name) for field, name in pose_names.items()
        }
        joint_columns = find_joint_channels(names, sampler)
        if not any(joint_columns.values()):
            joint_columns = {"position": {name: index for index, name in enumerate(names)}}
        joint_names = list(next(filter(None, joint_columns.values())))
        # An array of a JointState has every joint or none.
        arrays = [array for array in POINT_ARRAYS if joint_columns.get(array, {}).keys() >= set(joint_names)]
        self._joint_columns = [joint_columns[array][name] for array in arrays for name in joint_names]
        fields = [f"{array}[{index}]" for array in arrays for index in range(len(joint_names))]
        self._joint_template = MessageTemplate("sensor_msgs/msg/JointState", fields, {"name": joint_names})

    def serialize_joint_state(self, stamp_ns: int, states: np.ndarray, step: int) -> bytes:
        """Serialize the forecast `step` steps ahead, stamped with the time that it is for.

        Args:
            stamp_ns: The stamp of the sample from which the forecast starts.
            states: The forecast, (steps, states).
            step: From 1 to steps.
        """
        return self._joint_template.pack(stamp_ns + step * self._dt_ns, states[step - 1, self._joint_columns])

    def serialize_path(self, stamp_ns: int, states: np.ndarray, pose_payload: bytes) -> bytes:
        """Serialize `pose` in `states` (steps, states) as a Path, in the frame of the message `pose_payload`.

        A component that is not a state is zero.
        """
        frame_id = read_frame_id(pose_payload)
        poses = np.zeros((len(states), len(_POSE_FIELDS)))
        poses[:, list(self._pose_columns)] = states[:, list(self._pose_columns.values())]
        quaternions = poses[:, 3:]
        quaternions[~quaternions.any(axis=1), 3] = 1
        quaternions /= np.linalg.norm(quaternions, axis=1, keepdims=True)
        times = np.divmod(stamp_ns + self._dt_ns * np.arange(1, len(states) + 1), 10**9)
        return _create_path_template(len(states), frame_id).pack(
            stamp_ns, np.column_stack([*times, poses]).ravel()
        )


@lru_cache(maxsize=16)
def _create_path_template(pose_count: int, frame_id: str) -> MessageTemplate:
    pose_fields = ["header.stamp.sec", "header.stamp.nanosec", *(f"pose.{field}" for field in _POSE_FIELDS)]
    fields = [f"poses[{index}].{field}" for index in range(pose_count) for field in pose_fields]
    header = {"header": {"frame_id": frame_id}}
    return MessageTemplate("nav_msgs/msg/Path", fields, {**header, "poses": [header] * pose_count})
