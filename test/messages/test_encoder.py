"""`MessageTemplate` and `MessageLayout`, compared with rclpy's serialisation."""

import numpy as np
import pytest
from nav_msgs.msg import Odometry
from rclpy.serialization import deserialize_message, serialize_message
from rosgraph_msgs.msg import Clock
from sensor_msgs.msg import Image, JointState, Joy
from std_msgs.msg import Float64MultiArray
from trajectory_msgs.msg import JointTrajectory, JointTrajectoryPoint

from koopman_ros.errors import KoopmanError
from koopman_ros.messages.definitions import find_installed_definition
from koopman_ros.messages.encoder import MessageTemplate
from koopman_ros.messages.layout import MessageLayout

JOINTS = "sensor_msgs/msg/JointState"


def test_rclpy_reads_a_packed_joint_state():
    fields = ["position.hip", "position.knee", "effort.knee", "effort.hip"]
    template = MessageTemplate(JOINTS, fields, {"header": {"frame_id": "base"}})
    message = deserialize_message(template.pack(3_000_000_007, [1, 2, 3, 4]), JointState)
    assert (message.header.stamp.sec, message.header.stamp.nanosec, message.header.frame_id) == (3, 7, "base")
    assert message.name == ["hip", "knee"]
    assert [list(message.position), list(message.velocity), list(message.effort)] == [[1, 2], [], [4, 3]]


def test_rclpy_reads_nested_arrays_and_mixed_number_types():
    fields = [f"points[{step}].positions[{joint}]" for step in range(2) for joint in range(2)]
    content = {"joint_names": ["a", "b"], "points": [{"time_from_start": {"nanosec": 5}}]}
    template = MessageTemplate("trajectory_msgs/msg/JointTrajectory", fields, content)
    plan = deserialize_message(template.pack(1, np.arange(4.0)), JointTrajectory)
    assert [list(point.positions) for point in plan.points] == [[0, 1], [2, 3]]
    assert [point.time_from_start.nanosec for point in plan.points] == [5, 0]

    template = MessageTemplate("sensor_msgs/msg/Joy", ["buttons[1]", "axes[0]"], {"axes": 3})
    joy = deserialize_message(template.pack(1, [7, 0.5]), Joy)
    assert (list(joy.axes), list(joy.buttons)) == ([0.5, 0, 0], [0, 7])

    assert (
        deserialize_message(MessageTemplate("rosgraph_msgs/msg/Clock").pack(2_000_000_001), Clock).clock.sec
        == 2
    )

    content = {"layout": {"dim": [{"label": "time", "size": 2}]}}
    template = MessageTemplate("std_msgs/msg/Float64MultiArray", ["data[0]", "data[1]"], content)
    array = deserialize_message(template.pack(0, [8, 9]), Float64MultiArray)
    assert (array.layout.dim[0].label, list(array.data)) == ("time", [8, 9])


def test_pack_many_equals_pack():
    template = MessageTemplate("sensor_msgs/msg/Joy", ["buttons[1]", "axes[0]", "axes[1]"])
    stamps = 1_700_000_000_999_999_999 + np.arange(5)
    rows = np.arange(15.0).reshape(5, 3)
    assert template.pack_many(stamps, rows) == list(map(template.pack, stamps, rows))


def test_unknown_field_error_suggests_the_closest_name():
    with pytest.raises(KoopmanError, match=r"did you mean 'angular_velocity\.x'"):
        MessageTemplate("sensor_msgs/msg/Imu", ["angular_velocty.x"])


@pytest.mark.parametrize("installed", [False, True])
def test_layout_locates_the_fields_that_rclpy_serialized(installed):
    message = Odometry(child_frame_id="odd")
    message.header.stamp.sec = 4
    message.twist.twist.angular.z = 0.25
    message.pose.covariance[35] = 9.0
    payload = serialize_message(message)
    msgtype = "nav_msgs/msg/Odometry"
    layout = MessageLayout(msgtype, payload, find_installed_definition(msgtype) if installed else None)
    assert layout.read_stamp(payload) == 4_000_000_000
    locations = (layout.field_locations[field] for field in ("twist.twist.angular.z", "pose.covariance[35]"))
    assert [np.frombuffer(payload, code, 1, offset)[0] for offset, code in locations] == [0.25, 9]
    assert layout.quaternions == [[f"pose.pose.orientation.{axis}" for axis in "xyzw"]]


def test_layout_depends_on_joint_names_and_their_order():
    def pack_joint_state(names, position):
        return serialize_message(JointState(name=names, position=position))

    layout = MessageLayout(JOINTS, pack_joint_state(["a", "b"], [1.0, 2.0]))
    assert layout.field_names == ["position.a", "position.b"]
    assert layout.matches_payload(pack_joint_state(["a", "b"], [3.0, 4.0]))
    assert not layout.matches_payload(pack_joint_state(["b", "a"], [1.0, 2.0]))
    assert not layout.matches_payload(pack_joint_state(["a", "b"], []))

    plan = JointTrajectory(joint_names=["a"], points=[JointTrajectoryPoint(positions=[1.0])])
    layout = MessageLayout("trajectory_msgs/msg/JointTrajectory", serialize_message(plan))
    assert layout.field_names[0] == "points[0].positions.a"


def test_image_data_is_a_long_array_and_a_short_payload_is_rejected():
    payload = serialize_message(Image(data=bytes(10_000)))
    assert MessageLayout("sensor_msgs/msg/Image", payload).long_array_lengths == {"data": 10_000}
    with pytest.raises(KoopmanError, match="too short"):
        MessageLayout("sensor_msgs/msg/Image", payload[:500])
