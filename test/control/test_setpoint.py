"""A setpoint has the logged length, and every field has a specified value."""

import numpy as np
import pytest
from command_logs import (
    FLOAT_ARRAY,
    JOINT_STATE,
    TWIST,
    create_runner,
    design_servo_controller,
    send_sample,
    write_servo_bag,
)
from geometry_msgs.msg import Twist
from rclpy.serialization import deserialize_message
from rosbags.typesys import Stores, get_types_from_msg, get_typestore
from std_msgs.msg import Float64MultiArray

import koopman_ros as kr

ARRAY_FIELDS = [f"data[{index}]" for index in range(4)]
POSITION_FIELDS = ["motor_cmd[0].q", "motor_cmd[1].q"]
LOW_CMD_TYPE = "unitree_go/msg/LowCmd"
LOW_CMD = f"""uint8[2] head
unitree_go/MotorCmd[2] motor_cmd
uint32 crc
{"=" * 80}
MSG: unitree_go/MotorCmd
uint8 mode
float32 q
float32 dq
float32 tau
float32 kp
float32 kd
"""


@pytest.mark.parametrize(("selection", "omitted"), [("1:3", 0), ("0:3", 3)])
def test_partial_array_is_rejected_at_design_time(tmp_path, selection, omitted):
    bag = write_servo_bag(tmp_path / "bag", "/commands", FLOAT_ARRAY, ARRAY_FIELDS)
    with pytest.raises(kr.KoopmanError, match=rf"omit commands\.data\[{omitted}\]"):
        design_servo_controller(bag, [f"commands.data[{selection}]"], safe_command="hold")


def test_constant_fields_complete_an_array(tmp_path):
    bag = write_servo_bag(tmp_path / "bag", "/commands", FLOAT_ARRAY, ARRAY_FIELDS)
    constants = {"/commands.data[0]": 0.7, "commands.data[3]": -0.7}
    controller = design_servo_controller(
        bag, ["commands.data[1:3]"], safe_command="hold", constant_fields=constants
    )
    payload = create_runner(controller).setpoint_encoder.encode(0, np.array([0.2, 0.3]))
    assert list(deserialize_message(payload, Float64MultiArray).data) == [0.7, 0.2, 0.3, -0.7]


def write_low_cmd_bag(path, varying_fields):
    motors = [{"mode": 1, "kp": 60.0, "kd": 5.0}, {"mode": 1, "kp": 40.0, "kd": 4.0}]
    content = {"head": [254, 239], "motor_cmd": motors}
    return write_servo_bag(path, "/lowcmd", LOW_CMD_TYPE, varying_fields, 0, 9, LOW_CMD, content)


def test_other_fields_of_a_custom_type_come_from_the_config_or_the_logged_constants(tmp_path):
    bag = write_low_cmd_bag(tmp_path / "bag", POSITION_FIELDS)
    constants = {"lowcmd.motor_cmd[1].kp": 20.0}
    controller = design_servo_controller(bag, ["lowcmd.motor_cmd[*].q"], constant_fields=constants)
    payload = create_runner(controller).setpoint_encoder.encode(0, np.array([0.5, 0.25]))
    typestore = get_typestore(Stores.EMPTY)
    typestore.register(get_types_from_msg(LOW_CMD, LOW_CMD_TYPE))
    message = typestore.deserialize_cdr(payload, LOW_CMD_TYPE)
    assert list(message.head) == [254, 239]
    motors = [(motor.mode, motor.q, motor.dq, motor.kp, motor.kd) for motor in message.motor_cmd]
    assert motors == [(1, 0.5, 0, 60, 5), (1, 0.25, 0, 20, 4)]
    assert any("motor_cmd[0].kp=60" in note for note in controller.info["notes"])


def test_message_with_a_checksum_is_refused_at_design_time(tmp_path):
    bag = write_low_cmd_bag(tmp_path / "bag", [*POSITION_FIELDS, "crc"])
    with pytest.raises(kr.KoopmanError, match="needs the checksum crc"):
        design_servo_controller(bag, ["lowcmd.motor_cmd[*].q"])
    controller = design_servo_controller(bag, ["lowcmd.motor_cmd[*].q"], publish=False)
    with pytest.raises(kr.KoopmanError, match="needs the checksum crc"):
        create_runner(controller)
    assert any("will refuse" in note for note in controller.info["notes"])

    mapping = {f"/lowcmd.motor_cmd[{index}].q": f"command.position.j{index}" for index in range(2)}
    assert list(send_sample(create_runner(controller, mapping=mapping), 0, [1, 2, 3]).position) == [1, 2]


@pytest.mark.parametrize(
    ("message_type", "fields", "omitted"),
    [
        (JOINT_STATE, ["position.j0", "effort.j1"], "position.j1"),
        ("geometry_msgs/msg/Pose", ["position.x"], "position.y"),
    ],
)
def test_uncommanded_position_is_not_published_as_zero(tmp_path, message_type, fields, omitted):
    bag = write_servo_bag(tmp_path / "bag", "/command", message_type, fields)
    with pytest.raises(kr.KoopmanError, match=f"not inputs: {omitted}"):
        design_servo_controller(bag, [f"command.{field}" for field in fields])


def test_uncommanded_twist_velocities_are_zero(tmp_path):
    bag = write_servo_bag(tmp_path / "bag", "/cmd_vel", TWIST, ["angular.z"])
    twist = send_sample(create_runner(design_servo_controller(bag, ["cmd_vel.angular.z"])), 0, [0.0], Twist)
    assert twist.angular.z > 0.4
    twist.angular.z = 0.0
    assert twist == Twist()
