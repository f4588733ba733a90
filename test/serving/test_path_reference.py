"""A Path or a goal becomes the reference of a tracked pose."""

import numpy as np
import pytest
from geometry_msgs.msg import PoseStamped
from mobile_robot import DifferentialDrive, compute_path_points, create_pose
from nav_msgs.msg import Path
from rclpy.serialization import serialize_message
from std_msgs.msg import Header

import koopman_ros as kr
from koopman_ros.data.pose_channels import PoseChannels
from koopman_ros.serving.path_reference import PathReference

TIMES_NS = np.arange(5)


def create_measurement(x, y, heading):
    return {"x": x, "y": y, "qz": np.sin(heading / 2), "qw": np.cos(heading / 2)}


def start_path(points, measurement, frame_id="odom"):
    """Return a reference that advances by 0.1 m a step. The last pose has a heading of 1 rad."""
    reference = PathReference(
        PoseChannels("odom", {"x": "x", "y": "y"}, {"z": "qz", "w": "qw"}), 1.0, 0.05, 0.1
    )
    reference.pose_payload = serialize_message(DifferentialDrive().get_state())
    poses = [PoseStamped(pose=create_pose(x, y, 1.0)) for x, y in points]
    payload = serialize_message(Path(header=Header(frame_id=frame_id), poses=poses))
    reference.start("reference/path", payload, 0, measurement)
    return reference


@pytest.mark.parametrize("heading", [1.5, 1.5 + 2 * np.pi])
def test_preview_continues_from_the_nearest_point_with_the_measured_quaternion_sign(heading):
    measurement = create_measurement(0.2, 3.0, heading)
    reference = start_path([(0, 0), (0, 0), (0, 10)], measurement)
    for _ in range(3):  # the reference waits for a robot that does not move
        preview = reference.compute_preview(TIMES_NS, measurement)
        np.testing.assert_allclose(preview["y"], [3.1, 3.2, 3.3, 3.4, 3.5], atol=0.03)
    assert not preview["x"].any()
    assert not reference.is_finished
    np.testing.assert_allclose([preview["qz"], preview["qw"]], np.sign(measurement["qw"]) * 0.5**0.5)


def test_path_that_crosses_itself_is_followed_in_order_and_ends_in_the_last_orientation():
    points = compute_path_points(300)
    measurement = create_measurement(0, 0, 0)
    reference = start_path(points, measurement)
    visited = []
    for _ in range(150):
        measurement = {
            name: values[0] for name, values in reference.compute_preview(TIMES_NS, measurement).items()
        }
        visited.append([measurement["x"], measurement["y"]])
    assert np.linalg.norm(points[:, None] - visited, axis=2).min(axis=1).max() < 0.11
    assert reference.is_finished
    assert visited[-1] == pytest.approx(points[-1])
    assert measurement["qz"] / measurement["qw"] == pytest.approx(np.tan(0.5))


def test_goal_is_a_straight_path_and_an_empty_path_is_a_stop():
    measurement = create_measurement(1.0, 1.0, 0.3)
    reference = start_path([], measurement)
    preview = reference.compute_preview(TIMES_NS, measurement)
    assert {name: values[-1] for name, values in preview.items()} == pytest.approx(measurement)
    reference.start(
        "reference/goal_pose", serialize_message(PoseStamped(pose=create_pose(4, 5, 0))), 0, measurement
    )
    preview = reference.compute_preview(TIMES_NS, measurement)
    assert (preview["x"][-1], preview["y"][-1]) == pytest.approx((1.3, 1.4))


@pytest.mark.parametrize(
    ("point", "frame_id", "reason"), [((1, 1), "map", "its frame is 'map'"), ((np.nan, 1), "", "NaN")]
)
def test_invalid_path_is_rejected(point, frame_id, reason):
    with pytest.raises(kr.KoopmanError, match=reason):
        start_path([(0, 0), point], create_measurement(0, 0, 0), frame_id)
