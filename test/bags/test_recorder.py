"""Splitting a message stream into one bag per episode."""

import json

import pytest
from mcap.reader import make_reader

from koopman_ros.bags.recorder import GRACE_NS, HOLD_NS, RecordedTopic, Recorder
from koopman_ros.errors import KoopmanError
from koopman_ros.messages.encoder import MessageTemplate

JOINTS = RecordedTopic("/joint_states", "sensor_msgs/msg/JointState")
GAIN = RecordedTopic("/gain", "std_msgs/msg/Float64")
EPISODE = RecordedTopic("/episode", "std_msgs/msg/String", latched=True)
DESCRIPTION = RecordedTopic("/robot_description", "std_msgs/msg/String", latched=True)
NOW_NS = 1_700_000_000 * 10**9


def pack_joint_state(stamp):
    return MessageTemplate(JOINTS.msgtype, ["position.knee"]).pack(stamp, [1.0])


def pack_json(value):
    return MessageTemplate("std_msgs/msg/String", content={"data": json.dumps(value)}).pack()


def read_payloads(bag, topic=JOINTS):
    with next(bag.glob("*.mcap")).open("rb") as stream:
        records = make_reader(stream).iter_messages([topic.name], log_time_order=False)
        return [message.data for _, _, message in records]


def test_messages_are_assigned_to_episodes_by_stamp_in_any_arrival_order(tmp_path):
    recorder = Recorder(tmp_path)
    recorder.start_episode(NOW_NS)
    gain = MessageTemplate(GAIN.msgtype, ["data"]).pack(0, [2.0])
    arrivals = [
        (DESCRIPTION, pack_json("robot")),
        (JOINTS, pack_joint_state(100)),
        (EPISODE, pack_json({"start_ns": 100})),
        (JOINTS, pack_joint_state(900)),
        (EPISODE, pack_json({"start_ns": 100, "end_ns": 110})),
        (EPISODE, pack_json({"start_ns": 900})),
        (JOINTS, pack_joint_state(110)),
        (GAIN, gain),
    ]
    for delay, (topic, payload) in enumerate(arrivals, start=1):
        add_message = recorder.add_announcement if topic == EPISODE else recorder.add_message
        add_message(topic, NOW_NS + delay, payload)
        assert recorder.flush(NOW_NS + delay) == []
    (first,) = recorder.flush(NOW_NS + 10 + GRACE_NS)
    (second,) = recorder.close(NOW_NS + 2 * GRACE_NS)

    assert sorted(tmp_path.iterdir()) == [first, second]
    assert (read_payloads(first), read_payloads(second)) == (
        [pack_joint_state(100), pack_joint_state(110)],
        [pack_joint_state(900)],
    )
    assert (read_payloads(first, GAIN), read_payloads(second, GAIN)) == ([], [gain])
    assert (len(read_payloads(first, EPISODE)), len(read_payloads(second, EPISODE))) == (2, 1)
    assert read_payloads(first, DESCRIPTION) == read_payloads(second, DESCRIPTION) == [pack_json("robot")]


def test_plant_restart_creates_a_new_bag(tmp_path):
    recorder = Recorder(tmp_path)
    for now, stamps in ((NOW_NS, [100, 110, 120]), (NOW_NS + 3 * GRACE_NS, [100, 110])):
        recorder.add_announcement(EPISODE, now, pack_json({"start_ns": 100}))
        for stamp in stamps:
            recorder.add_message(JOINTS, now + stamp, pack_joint_state(stamp))
    assert [len(read_payloads(bag)) for bag in recorder.close(NOW_NS + 4 * GRACE_NS)] == [3, 2]


def test_repeated_robot_description_is_written_once_per_bag(tmp_path):
    recorder = Recorder(tmp_path)
    for tick in range(20):
        recorder.add_message(DESCRIPTION, NOW_NS + tick, pack_json("robot"))
    recorder.start_episode(NOW_NS + 20)
    recorder.add_message(JOINTS, NOW_NS + 20, pack_joint_state(1))
    assert read_payloads(*recorder.close(NOW_NS + 21), DESCRIPTION) == [pack_json("robot")]


def test_recovered_bags_count_towards_the_limit(tmp_path):
    for bag_index in range(3):
        (tmp_path / f"episode_{bag_index:05d}").mkdir()
    recorder = Recorder(tmp_path, max_bag_count=3)
    assert [bag.name for bag in recorder.recover_bags(1)] == ["episode_00001", "episode_00002"]
    for tick in range(2):
        recorder.start_episode(NOW_NS + tick)
        recorder.add_message(JOINTS, NOW_NS + tick, pack_joint_state(tick))
    assert recorder.close(NOW_NS + 2) == [tmp_path / "episode_00003"]


def test_start_and_stop_split_by_receive_time(tmp_path):
    recorder = Recorder(tmp_path)
    for tick, action in enumerate(["add", "start", "add", "add", "stop", "add", "announce", "start", "add"]):
        if action == "add":
            recorder.add_message(JOINTS, NOW_NS + tick, pack_joint_state(tick))
        elif action == "announce":
            recorder.add_announcement(EPISODE, NOW_NS + tick, pack_json({"start_ns": 1}))
        else:
            getattr(recorder, f"{action}_episode")(NOW_NS + tick)
    assert [read_payloads(bag) for bag in recorder.close(NOW_NS + 9)] == [
        [pack_joint_state(2), pack_joint_state(3)],
        [pack_joint_state(8)],
    ]
    assert recorder.outside_episode_count == 2


def test_latched_stream_is_recorded_completely_without_duplicates(tmp_path):
    recorder = Recorder(tmp_path)
    latched_topic = JOINTS._replace(latched=True)
    for first in (0, 100):
        recorder.start_episode(NOW_NS + first)
        for tick in range(first, first + 30):
            recorder.add_message(latched_topic, NOW_NS + tick, pack_joint_state(tick))
    assert [read_payloads(bag) for bag in recorder.close(NOW_NS + 200)] == [
        [pack_joint_state(tick) for tick in range(first, first + 30)] for first in (0, 100)
    ]


def test_stale_announcements_create_no_bags_and_the_limit_is_enforced(tmp_path):
    recorder = Recorder(tmp_path, max_bag_count=1)
    for tick, start in enumerate([100, 200, 300]):
        recorder.add_announcement(EPISODE, NOW_NS + tick, pack_json({"start_ns": start}))
        recorder.add_announcement(
            EPISODE, NOW_NS + tick, pack_json({"start_ns": start, "end_ns": start + 10})
        )
    for stamp in (200, 300):
        recorder.add_message(JOINTS, NOW_NS + 5, pack_joint_state(stamp))
    assert [read_payloads(bag) for bag in recorder.close(NOW_NS + 6)] == [[pack_joint_state(200)]]
    assert len(list(tmp_path.iterdir())) == 1


def test_flush_buffers_only_messages_newer_than_the_hold_time(tmp_path):
    recorder = Recorder(tmp_path)
    recorder.start_episode(NOW_NS)
    for delay in (0, 1, 2):
        recorder.add_message(JOINTS, NOW_NS + delay, pack_joint_state(delay))
    recorder.flush(NOW_NS + 1 + HOLD_NS)
    assert recorder.written_count == 2
    assert HOLD_NS < 500_000_000
    recorder.close(NOW_NS + GRACE_NS)


def test_existing_bags_are_preserved(tmp_path):
    (tmp_path / "episode_00007").mkdir()
    (tmp_path / "episode_00007" / "metadata.yaml").write_text("existing")
    recorder = Recorder(tmp_path)
    recorder.start_episode(NOW_NS)
    recorder.add_announcement(EPISODE, NOW_NS, pack_json("not a description"))
    recorder.add_message(JOINTS, NOW_NS, pack_joint_state(1))
    assert recorder.close(NOW_NS + 1) == [tmp_path / "episode_00008"]
    assert read_payloads(tmp_path / "episode_00008", EPISODE) == [pack_json("not a description")]
    with pytest.raises(KoopmanError, match="is a bag already"):
        Recorder(tmp_path / "episode_00007")
    with pytest.raises(KoopmanError, match="not a writable directory"):
        Recorder(tmp_path / "episode_00007" / "metadata.yaml")
    assert (tmp_path / "episode_00007" / "metadata.yaml").read_text() == "existing"


def test_backward_clock_step_neither_drops_nor_delays_messages(tmp_path):
    recorder = Recorder(tmp_path)
    step = HOLD_NS // 3
    recorder.start_episode(NOW_NS)
    times = [NOW_NS + tick * step - 3600 * 10**9 * (tick >= 10) for tick in range(20)]
    for tick, now in enumerate(times):
        recorder.add_message(JOINTS, now, pack_joint_state(tick))
        recorder.flush(now + 1)
        assert recorder.written_count > tick - 4
    assert [read_payloads(bag) for bag in recorder.close(times[-1] + 2)] == [
        [pack_joint_state(tick) for tick in range(20)]
    ]
