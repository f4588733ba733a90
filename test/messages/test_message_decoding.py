"""Field values for the less common parts of the wire formats and of message definitions."""

import struct
import sys

import pytest
from bag_files import remove_definitions
from made_logs import make_ramp_messages, make_stamps, write_rosbags_bag
from mcap.writer import Writer as McapWriter
from rosbags import rosbag1
from rosbags.typesys import Stores, get_types_from_msg, get_typestore

import koopman_ros as kr
from koopman_ros.bags.reader import BagReader
from koopman_ros.messages.definitions import find_installed_definition
from koopman_ros.messages.layout import MessageLayout

CDR_HEADER = b"\0\1\0\0"
DIVIDER = "=" * 80 + "\n"
STATE = "own/msg/State"
MESSAGE_COUNT = 20


def write_mcap(directory, msgtype, definition, payload, encoding="ros2msg"):
    """Write a bag in which /state repeats `payload`."""
    writer = McapWriter(str(directory / "state.mcap"))
    writer.start("ros2")
    source = definition if isinstance(definition, bytes) else definition.encode()
    channel_id = writer.register_channel("/state", "cdr", writer.register_schema(msgtype, encoding, source))
    for time_ns in make_stamps(MESSAGE_COUNT).tolist():
        writer.add_message(channel_id, time_ns, payload, time_ns)
    writer.finish()
    return directory / "state.mcap"


def write_ros1(directory, msgtype, definition, payloads):
    with rosbag1.Writer(directory / "state.bag") as writer:
        connection = writer.add_connection("/state", msgtype, msgdef=definition, md5sum="0" * 32)
        for time_ns, payload in zip(make_stamps(len(payloads)).tolist(), payloads, strict=True):
            writer.write(connection, time_ns, payload)
    return directory / "state.bag"


def read_first_row(path, *fields, **options):
    data = kr.read(path, [f"/state.{field}" for field in fields], **options)
    return data.episodes[0].states[0].tolist()


@pytest.mark.parametrize("nested_source", ["", "uint8 IDLE=0\nuint8 WALK=1\n"])
@pytest.mark.parametrize(("field", "size"), [("Mode mode", 1), ("Mode[3] modes", 3)])
def test_nested_empty_message_takes_one_byte(tmp_path, nested_source, field, size):
    definition = f"{field}\nuint8 x\nuint8 y\n{DIVIDER}MSG: own/Mode\n{nested_source}"
    path = write_mcap(tmp_path, STATE, definition, CDR_HEADER + bytes(size) + bytes([1, 100]))
    assert read_first_row(path, "x", "y") == [1, 100]


def test_nested_empty_message_takes_no_byte_in_ros1(tmp_path):
    definition = "std_msgs/Empty trigger\nuint8 x\nuint8 y\n"
    path = write_ros1(tmp_path, STATE, definition, [bytes([1, 100])] * MESSAGE_COUNT)
    assert read_first_row(path, "x", "y") == [1, 100]


def test_ros1_integer_types_keep_their_sign(tmp_path):
    definition = "byte a\nbyte[2] b\nchar c\nduration d\ntime t\n"
    payload = struct.pack("<b2bBiiII", -1, -128, 127, 200, 0, -5, 3_000_000_000, 0)
    path = write_ros1(tmp_path, STATE, definition, [payload] * MESSAGE_COUNT)
    expected = {"a": -1, "b[0]": -128, "b[1]": 127, "c": 200, "d.nanosec": -5, "t.sec": 3_000_000_000}
    assert read_first_row(path, *expected) == list(expected.values())


def test_ros2_byte_is_unsigned(tmp_path):
    assert read_first_row(write_mcap(tmp_path, STATE, "byte a\n", CDR_HEADER + b"\xff"), "a") == [255]


def test_ros1_header_keeps_its_sequence_number_without_an_embedded_definition(tmp_path):
    payload = struct.pack("<IIII3d", 7, 0, 0, 0, 1.0, 2.0, 3.0)
    path = write_ros1(tmp_path, "geometry_msgs/msg/PointStamped", "?", [payload] * MESSAGE_COUNT)
    assert read_first_row(path, "point.x", "point.z") == [1, 3]


@pytest.mark.parametrize("encapsulation", [0x02, 0x03, 0x06, 0x07, 0x08, 0x09, 0x0A, 0x0B])
def test_xcdr2_and_parameter_lists_are_rejected(tmp_path, encapsulation):
    # XCDR2 aligns a float64 to 4 bytes, where plain CDR aligns it to 8.
    payload = bytes([0, encapsulation, 0, 0]) + struct.pack("<id", 1, 2.5) + bytes(4)
    path = write_mcap(tmp_path, STATE, "int32 a\nfloat64 b\n", payload)
    with pytest.raises(kr.KoopmanError, match=f"encapsulation 0x00{encapsulation:02x}.*XCDR1$"):
        read_first_row(path, "b")


def test_user_definition_accepts_the_trailing_bytes_of_serialize_message(tmp_path):
    serialization = pytest.importorskip("rclpy.serialization")
    from trajectory_msgs.msg import JointTrajectory, JointTrajectoryPoint

    payload = serialization.serialize_message(
        JointTrajectory(points=[JointTrajectoryPoint(positions=[2.5])] * 3)
    )
    source = "std_msgs/Header header\nstring[] joint_names\ntrajectory_msgs/JointTrajectoryPoint[] points\n"
    assert len(payload) > MessageLayout(STATE, payload, source).size + 3
    store = get_typestore(Stores.ROS2_HUMBLE)
    store.register(get_types_from_msg(source, STATE))
    messages = [("/state", STATE, time_ns, payload) for time_ns in make_stamps(MESSAGE_COUNT).tolist()]
    bag = remove_definitions(write_rosbags_bag(tmp_path / "bag", messages, "SQLITE3", store=store))
    msg_file = tmp_path / "own/msg/State.msg"
    msg_file.parent.mkdir(parents=True)
    msg_file.write_text(source)
    assert read_first_row(bag, "points[2].positions[0]", msg_paths=msg_file) == [2.5]


def pack_wide_string(text):
    return struct.pack(f"<{len(text) + 1}I", len(text), *map(ord, text))


@pytest.mark.parametrize(
    ("source", "serialized"),
    [
        ("wstring label", pack_wide_string("膝関節")),
        ('wstring UNIT="m"\nwstring<=8 label "a"', pack_wide_string("")),
        ("wstring[] names", struct.pack("<I", 2) + pack_wide_string("a") + pack_wide_string("bc")),
        ("wstring<=8[2] labels", pack_wide_string("a") + pack_wide_string("bc")),
    ],
    ids=["scalar", "bounded", "sequence", "array"],
)
def test_fields_after_a_wstring_are_read(tmp_path, source, serialized):
    payload = CDR_HEADER + serialized + struct.pack("<f", 2.5)
    assert read_first_row(write_mcap(tmp_path, STATE, f"{source}\nfloat32 x\n", payload), "x") == [2.5]


def test_wstring_in_idl(tmp_path):
    idl = (
        f"{DIVIDER}IDL: {STATE}\nmodule own {{ module msg {{ struct State {{ wstring a; float x; }}; }}; }};"
    )
    payload = CDR_HEADER + pack_wide_string("ab") + struct.pack("<f", 2.5)
    assert read_first_row(write_mcap(tmp_path, STATE, idl, payload, "ros2idl"), "x") == [2.5]


def test_wstring_with_two_bytes_per_character_is_rejected(tmp_path):
    payload = CDR_HEADER + struct.pack("<I", 4) + "ab".encode("utf-16-le") + struct.pack("<9f", *range(9))
    with pytest.raises(kr.KoopmanError, match="4 bytes per UTF-16 code unit"):
        read_first_row(write_mcap(tmp_path, STATE, "wstring a\nfloat32 x\n", payload), "x")


FEEDBACK = "own/action/Move_FeedbackMessage"
ACTION_SOURCE = "float32 goal\n---\nbool reached\n---\nProgress progress\n"
PROGRESS_SECTION = f"{DIVIDER}MSG: own/Progress\nfloat32 distance\n"
FEEDBACK_PAYLOAD = CDR_HEADER + bytes(range(16)) + struct.pack("<f", 2.5)


@pytest.mark.parametrize(
    "definition",
    [
        ACTION_SOURCE + PROGRESS_SECTION,
        f"{DIVIDER}ACTION: own/action/Move\n{ACTION_SOURCE}{PROGRESS_SECTION}",
        "unique_identifier_msgs/UUID goal_id\nown/Move_Feedback feedback\n"
        f"{DIVIDER}MSG: own/Move_Feedback\nProgress progress\n{PROGRESS_SECTION}",
        f"{DIVIDER}IDL: own/action/Move\n"
        "module own { module msg { struct Progress { float distance; }; };"
        "module action { struct Move_Goal { float goal; }; struct Move_Result { boolean reached; };"
        "struct Move_Feedback { own::msg::Progress progress; }; }; };",
    ],
    ids=["action source", "action source with a heading", "message source", "idl"],
)
def test_action_feedback_is_read(tmp_path, definition):
    path = write_mcap(tmp_path, FEEDBACK, definition, FEEDBACK_PAYLOAD)
    assert BagReader(path).topics["/state"].msgtype == FEEDBACK
    assert read_first_row(path, "feedback.progress.distance") == [2.5]


def test_action_feedback_is_read_with_the_users_action_file(tmp_path):
    for name, source in {"action/Move.action": ACTION_SOURCE, "msg/Progress.msg": "float32 distance"}.items():
        (tmp_path / "own" / name).parent.mkdir(parents=True)
        (tmp_path / "own" / name).write_text(source)
    path = write_mcap(tmp_path, FEEDBACK, "", FEEDBACK_PAYLOAD)
    assert read_first_row(path, "feedback.progress.distance", msg_paths=tmp_path / "own") == [2.5]


@pytest.mark.parametrize("definition", ["", "bool data\n---\nbool success\nstring message\n"])
def test_service_event_is_read(tmp_path, definition):
    serialization = pytest.importorskip("rclpy.serialization")
    from std_srvs.srv import SetBool

    event = SetBool.Event(request=[SetBool.Request(data=True)])
    event.info.sequence_number = 7
    path = write_mcap(
        tmp_path, "std_srvs/srv/SetBool_Event", definition, serialization.serialize_message(event)
    )
    assert read_first_row(path, "info.sequence_number", "request[0].data") == [7, 1]


def test_type_name_does_not_import_a_package_without_messages(tmp_path, monkeypatch):
    (tmp_path / "unrelated_package").mkdir()
    (tmp_path / "unrelated_package/__init__.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    assert find_installed_definition("unrelated_package/msg/State") is None
    assert "unrelated_package" not in sys.modules


def test_joint_name_that_is_not_utf8_counts_as_a_damaged_message(tmp_path):
    messages = make_ramp_messages(make_stamps(MESSAGE_COUNT))
    messages[5] = messages[5]._replace(payload=messages[5].payload.replace(b"\2\0\0\0a\0", b"\2\0\0\0\xff\0"))
    data = kr.read(write_rosbags_bag(tmp_path / "bag", messages))
    assert data.state_names == ["/joint_states.position.a"]
    assert any("Dropped 1 messages" in note and "not UTF-8" in note for note in data.notes)


def test_latin1_is_accepted_only_in_comments(tmp_path):
    payload = CDR_HEADER + struct.pack("<f", 2.5)
    assert read_first_row(write_mcap(tmp_path, STATE, b"float32 x # \xb0C\n", payload), "x") == [2.5]
    (tmp_path / "State.msg").write_bytes(b"float32 \xb0x\n")
    with pytest.raises(kr.KoopmanError, match=r"State\.msg is not UTF-8"):
        read_first_row(tmp_path / "state.mcap", "x", msg_paths=tmp_path / "State.msg")


@pytest.mark.parametrize(
    ("definition", "error"),
    [
        ("State inner\n", "nests messages"),
        ("float64[-1] x\n", "array size -1"),
        (f"Row[99] rows\n{DIVIDER}MSG: own/Row\nstd_msgs/Empty[99999999] cells\n", "nests messages"),
        ("int8 x " + "9" * 5000, "cannot be parsed"),
    ],
    ids=["recursive", "negative size", "empty elements", "long integer"],
)
def test_invalid_definition_is_rejected(definition, error):
    with pytest.raises(kr.KoopmanError, match=error):
        MessageLayout(STATE, bytes(200), definition, is_ros1=True)


def wrap_idl(declarations):
    return f"{DIVIDER}IDL: {STATE}\nmodule own {{ module msg {{ {declarations} }}; }};"


def test_idl_annotations_and_computed_constants_are_not_evaluated():
    idl = wrap_idl(
        r"""
        module State_Constants {
          const long NESTED = ((((((((1))))))));  // the parser's time is exponential in this depth
          const long HUGE = 1 << 99999999999;
          const string URL = "http://host/a;b";
          const char QUOTE = '"';
        };
        const long SIZE = 2;
        @verbatim (language="comment", text="it's \"quoted\" (twice)" "\n" "// @")
        struct State { @default (value="(1, 2)") float x[SIZE]; /* ( */ @key float y; };
        """
    )
    assert MessageLayout(STATE, CDR_HEADER + bytes(12), idl).field_names == ["x[0]", "x[1]", "y"]


@pytest.mark.parametrize(
    "declarations",
    [
        "struct State { float x[((((((((1))))))))]; };",
        "struct State { float x[1 << 99999999999]; };",
        "const long SIZE = (2); struct State { float x[SIZE]; };",
        "struct State { " + "sequence<" * 40 + "long" + "> " * 40 + "x; };",
        "module a {" * 40,
    ],
    ids=["parentheses", "shift", "computed size", "nested sequences", "nested modules"],
)
def test_idl_that_would_stall_the_parser_is_rejected(declarations):
    with pytest.raises(kr.KoopmanError, match="cannot be parsed"):
        MessageLayout(STATE, CDR_HEADER + bytes(12), wrap_idl(declarations))


def test_redefined_standard_types_are_plain_messages():
    definition = (
        f"builtin_interfaces/Time stamp\nTransformStamped[1] links\n{DIVIDER}MSG: builtin_interfaces/Time\n"
        f"uint8 ticks\n{DIVIDER}MSG: own/TransformStamped\nuint8 x\n"
    )
    layout = MessageLayout(STATE, CDR_HEADER + bytes(2), definition)
    assert layout.stamp_offset is None
    assert layout.field_names == ["stamp.ticks", "links[0].x"]


def test_invalid_ros1_message_is_skipped_in_the_conversion(tmp_path):
    bag = BagReader(write_ros1(tmp_path, STATE, "int32 x\n", [bytes(4), bytes(3), bytes(4)]))
    assert [payload for _, _, payload in bag.iterate_messages()] == [CDR_HEADER + bytes(4)] * 2
    assert "not a valid own/msg/State" in bag.notes[0]


def test_incomplete_ros1_definition_is_rejected_for_conversion(tmp_path):
    bag = BagReader(write_ros1(tmp_path, STATE, "Missing x\n", [bytes(4)]))
    with pytest.raises(kr.KoopmanError, match="incomplete or invalid"):
        list(bag.iterate_messages())
