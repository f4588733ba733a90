"""Converts a Path or a goal pose to the reference of a mobile robot's pose."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from koopman_ros.data.pose_channels import PoseChannels
from koopman_ros.errors import KoopmanError
from koopman_ros.messages.deserialization import deserialize_payload, read_frame_id
from koopman_ros.serving.timed_reference import Preview, TimedReference

PATH_TYPE = "nav_msgs/msg/Path"
GOAL_TYPE = "geometry_msgs/msg/PoseStamped"
# These are times [s] at the path speed, so that they scale with the robot.
SEARCH_TIME = 1.0  # how far ahead the robot is sought, so that it skips no loop of the path
CHORD_TIME = 0.2  # half of the chord that gives the heading, which smooths a path on a grid

HEADING_TOLERANCE = 0.1  # [rad]
SETTLING_TIME = 1.0  # [s] within the tolerances; stopping then keeps sensor noise from moving the robot
_SEARCH_POINT_COUNT = 200


class PathReference(TimedReference):
    """Moves the reference along the path at a constant speed, from the point nearest to the robot.

    The reference never runs ahead of a robot that is held back. Its heading is that of the path, and the last
    pose's orientation on arrival. A goal is a straight path from the robot.

    Args:
        pose: The tracked channels.
        speed: The speed along the path [m/s].
        goal_tolerance: The distance [m] from the end within which the robot has arrived.
        dt: The control period [s].

    Attributes:
        pose_payload: The newest message of `pose.topic`, whose frame a path must have.
    """

    topic_types: ClassVar = {"reference/path": PATH_TYPE, "reference/goal_pose": GOAL_TYPE}

    def __init__(self, pose: PoseChannels, speed: float, goal_tolerance: float, dt: float) -> None:
        self.pose = pose
        self.pose_payload = b""
        self._speed = speed
        self._goal_tolerance = goal_tolerance
        self._dt = dt
        self.clear()

    def start(self, topic: str, payload: bytes, now_ns: int, measurement: Mapping[str, float]) -> None:
        """Replace the path. An empty path stops the robot where it is."""
        message: Any = deserialize_payload(payload, self.topic_types[topic])
        frame_id = read_frame_id(self.pose_payload)
        if frame_id and message.header.frame_id not in ("", frame_id):
            raise KoopmanError(
                f"its frame is '{message.header.frame_id}', but that of {self.pose.topic} is '{frame_id}'; "
                f"transform it to '{frame_id}'"
            )
        poses = [entry.pose for entry in getattr(message, "poses", [message])]
        position = self._get_position(measurement)
        points = [[getattr(pose.position, axis) for axis in self.pose.position_names] for pose in poses]
        vertices = np.array([position, *points] if len(points) < 2 else points)
        orientation = [getattr(poses[-1].orientation, axis) if poses else 0.0 for axis in "xyzw"]
        if not np.isfinite([*vertices.flat, *orientation]).all():
            raise KoopmanError("it contains NaN or infinity")
        if not any(orientation):
            orientation = self._get_orientation(measurement)

        lengths = np.linalg.norm(np.diff(vertices, axis=0), axis=1)
        self._vertices = vertices[np.append(True, lengths > 0)]
        self._distances = np.append(0.0, lengths[lengths > 0].cumsum())
        self._final_heading = _compute_heading(orientation)
        self._settled_count = 0
        # Where the path passes the robot several times, as a closed one does, the first passage is taken.
        candidates = np.linspace(0, self._distances[-1], _SEARCH_POINT_COUNT**2)
        offsets = np.linalg.norm(self._interpolate(candidates) - position, axis=1)
        self._progress = candidates[np.argmax(offsets <= offsets.min() + SEARCH_TIME * self._speed / 2)]
        self._advance_progress(position)

    def compute_preview(self, times_ns: np.ndarray, measurement: Mapping[str, float]) -> Preview:
        """Return the poses that follow the point of the path nearest to the robot."""
        self._advance_progress(self._get_position(measurement))
        length = self._distances[-1]
        distances = np.minimum(
            self._progress + self._speed * self._dt * np.arange(1, len(times_ns) + 1), length
        )
        preview = dict(zip(self.pose.position_names.values(), self._interpolate(distances).T, strict=True))

        has_arrived = length - self._progress <= self._goal_tolerance
        self._settled_count = self._settled_count + 1 if has_arrived and self._is_at_goal(measurement) else 0
        self.is_finished = self._settled_count * self._dt >= SETTLING_TIME
        if has_arrived:
            headings = np.full(len(distances), self._final_heading)
        else:
            half_chord = CHORD_TIME * self._speed
            chords = self._interpolate(distances + half_chord) - self._interpolate(distances - half_chord)
            components = dict(zip(self.pose.position_names, chords.T, strict=True))
            headings = np.arctan2(components["y"], components["x"])
        # Unwrapping from the measured half-angle gives the quaternion the sign of the measured one.
        _, _, z, w = self._get_orientation(measurement)
        half_angles = np.unwrap(np.append(2 * np.arctan2(z, w), headings))[1:] / 2
        quaternions = {
            "x": 0 * headings,
            "y": 0 * headings,
            "z": np.sin(half_angles),
            "w": np.cos(half_angles),
        }
        return preview | {name: quaternions[axis] for axis, name in self.pose.orientation_names.items()}

    def clear(self) -> None:
        """Discard the path."""
        self._vertices = np.zeros((1, len(self.pose.position_names)))
        self._distances = np.zeros(1)  # along the path [m]
        self._progress = 0.0  # the robot's distance along the path [m]; it never decreases
        self._final_heading = 0.0
        self._settled_count = 0  # of consecutive samples at the goal

    def _is_at_goal(self, measurement: Mapping[str, float]) -> bool:
        distance = np.linalg.norm(self._get_position(measurement) - self._vertices[-1])
        heading_error = _compute_heading(self._get_orientation(measurement)) - self._final_heading
        is_aligned = not self.pose.orientation_names or np.cos(heading_error) >= np.cos(HEADING_TOLERANCE)
        return bool(distance <= self._goal_tolerance and is_aligned)

    def _advance_progress(self, position: np.ndarray) -> None:
        candidates = self._progress + np.linspace(0, SEARCH_TIME * self._speed, _SEARCH_POINT_COUNT)
        offsets = np.linalg.norm(self._interpolate(candidates) - position, axis=1)
        self._progress = min(candidates[offsets.argmin()], self._distances[-1])

    def _interpolate(self, distances: np.ndarray) -> np.ndarray:
        """Return the points (distances, axes) of the path, clipped to its ends."""
        return np.column_stack([np.interp(distances, self._distances, values) for values in self._vertices.T])

    def _get_position(self, measurement: Mapping[str, float]) -> np.ndarray:
        return np.array([measurement[name] for name in self.pose.position_names.values()])

    def _get_orientation(self, measurement: Mapping[str, float]) -> list[float]:
        names = self.pose.orientation_names
        return [measurement[names[axis]] if axis in names else 0.0 for axis in "xyzw"]


def _compute_heading(quaternion: list[float]) -> float:
    """Return the yaw [rad] of (x, y, z, w), which need not have unit norm."""
    x, y, z, w = quaternion
    return float(np.arctan2(2 * (w * z + x * y), w * w + x * x - y * y - z * z))
