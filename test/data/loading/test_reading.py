"""Selecting channels and times, directories, tables, limits and `read_like`."""

import json

import numpy as np
import pytest
from made_logs import (
    EPOCH,
    IMU,
    JOINTS,
    MS,
    has_note,
    make_joint_message,
    make_message,
    make_ramp_messages,
    make_stamps,
    merge_by_receive_time,
    write_bag,
)

import koopman_ros as kr
from koopman_ros.bags.writer import BagWriter
from koopman_ros.data import memory_mapping
from koopman_ros.data.loading.reading import read_like
from koopman_ros.data.patterns import compress_to_patterns, match_channels
from koopman_ros.messages.encoder import MessageTemplate


def make_string_message(topic, data):
    return (
        topic,
        "std_msgs/msg/String",
        EPOCH,
        MessageTemplate("std_msgs/msg/String", content={"data": data}).pack(),
    )


def write_table(path, header, *columns, fmt="%.9f"):
    np.savetxt(path, np.column_stack(columns), fmt, ",", header=header, comments="")
    return path


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("/r/joint_states.position.*", [0, 1]),
        ("joint_states.position", [0, 1]),
        ("/joint_states.*.hip", [0]),
        ("*.m[1].q", [3]),
        ("/low.m[*].q", [2, 3, 5]),
        ("/low.m[1:3].q", [3, 5]),
        ("/r/joint_states.position.hip2,/low.m[0].q", [1, 2]),
        ("states.position.*", []),
    ],
)
def test_pattern_selects_expected_channels(pattern, expected):
    names = ["/r/joint_states.position.hip", "/r/joint_states.position.hip2"]
    names += ["/low.m[0].q", "/low.m[1].q", "/low.m[1].q_raw", "/low.m[2].q"]
    assert match_channels(pattern, names) == [names[index] for index in expected]


def test_compressed_patterns_select_the_original_channels():
    rng = np.random.default_rng(0)
    names = [f"/a.{field}.{joint}" for field in "pv" for joint in ("l_1", "l_2", "l_12", "r")] + [
        f"/b.d[{i}]" for i in range(12)
    ]
    for _ in range(100):
        selected = [name for name in names if rng.random() < 0.8]
        patterns = compress_to_patterns(selected, names, allow_exclusions=True)
        matches = [
            name for pattern in patterns if pattern[0] != "!" for name in match_channels(pattern, names)
        ]
        assert [name for name in matches if f"!{name}" not in patterns] == selected
    assert compress_to_patterns(names, names[:]) == ["*"]


def test_default_selects_moving_joints_and_selected_constants_are_kept(tmp_path):
    messages = [
        make_joint_message(stamp, {"a": k, "still": 1e-11 * (k % 2)}, [k, 0], [k, k])
        for k, stamp in enumerate(make_stamps(50))
    ]
    bag = write_bag(
        tmp_path / "bag",
        merge_by_receive_time(messages, make_ramp_messages(make_stamps(50), topic="/joint_commands")),
    )
    data = kr.read(bag)
    assert (data.state_names, data.input_names) == (
        ["/joint_states.position.a", "/joint_states.velocity.a"],
        [],
    )
    assert has_note(data, "Selected 2 states") and has_note(data, "stationary joints: still")
    data = kr.read(bag, ["/joint_states.*", "!*.position.*"], "/joint_states.effort.*")
    assert data.state_names == ["/joint_states.velocity.a", "/joint_states.velocity.still"]
    assert has_note(data, "constant: /joint_states.velocity.still")


def test_default_selects_velocities_or_body_motion_without_positions(tmp_path):
    wheels = [make_joint_message(stamp, ["left"], [k]) for k, stamp in enumerate(make_stamps(20))]
    assert kr.read(write_bag(tmp_path / "a", wheels)).state_names == ["/joint_states.velocity.left"]
    body = [
        make_message("/imu", IMU, stamp, {"angular_velocity.z": k, "orientation.w": k})
        for k, stamp in enumerate(make_stamps(20))
    ]
    assert kr.read(write_bag(tmp_path / "b", body)).state_names == ["/imu.angular_velocity.z"]


def test_episode_description_provides_default_channels_and_info(tmp_path):
    start = {"format": 1, "start_ns": EPOCH, "states": ["joint_states.position.*"], "inputs": ["command.*"]}
    streams = [
        make_ramp_messages(make_stamps(30), topic=f"/p/{topic}")
        for topic in ("joint_states", "command", "ground")
    ]
    descriptions = [
        make_string_message("/p/episode", json.dumps(start | {"disturbances": ["ground.*"]} | end))
        for end in ({}, {"fault": "fell"})
    ]
    bag = write_bag(tmp_path / "bag", [descriptions[0], *merge_by_receive_time(*streams), descriptions[1]])
    data = kr.read(bag)
    assert data.input_names == ["/p/command.position.a", "/p/ground.position.a"]
    assert (data.disturbance_names, data.row_count, data.episodes[0].info["fault"]) == (
        data.input_names[1:],
        30,
        "fell",
    )
    assert kr.read(bag, inputs=[]).input_names == data.disturbance_names
    assert kr.read(bag, "joint_states.*").input_names == []


def test_time_range_is_relative_to_the_first_sample(tmp_path):
    bag = write_bag(tmp_path / "bag", make_ramp_messages(make_stamps(10_000)))
    (episode,) = kr.read(bag, start=30, end=90.5).episodes
    np.testing.assert_array_equal(episode.states[:, 0], np.arange(3000, 9051) / 100)
    with pytest.raises(kr.KoopmanError, match=r"lasts 99\.99 s"):
        kr.read(bag, start=200)


def test_directory_search_skips_temporary_files_and_rejects_other_robots(tmp_path):
    for name, count in (("run_10", 30), ("run_2", 20), (".hidden", 40), ("run_3.partial", 40), ("run_4", 0)):
        write_bag(tmp_path / name, make_ramp_messages(make_stamps(count)))
    write_table(tmp_path / "scores.csv", "a", [1, 2, 3])
    data = kr.read([tmp_path, tmp_path / "run_2"])
    assert [len(episode) for episode in data.episodes] == [20, 30] and has_note(data, "run_4")
    write_bag(
        tmp_path / "run_5",
        [make_joint_message(stamp, {"a": k, "b": k}) for k, stamp in enumerate(make_stamps(30))],
    )
    with pytest.raises(kr.KoopmanError, match=r"run_2 has no /joint_states\.position\.b.*different robots"):
        kr.read(tmp_path)
    assert kr.read(tmp_path, "/joint_states.position.a").row_count == 80


def test_read_like_resolves_another_namespace(tmp_path):
    def write_namespaced_bag(namespace, order, step):
        topic = f"{namespace}/joint_states"
        messages = [
            make_joint_message(stamp, {name: ord(name) + k for name in order}, topic=topic)
            for k, stamp in enumerate(make_stamps(41, step))
        ]
        return write_bag(tmp_path / order, messages)

    data = kr.read(write_namespaced_bag("/one", "ab", 10 * MS))
    json.dumps(data.sampling, allow_nan=False)
    relocated_data = read_like(write_namespaced_bag("/fleet/two", "cba", 5 * MS), data)
    assert (relocated_data.state_names, relocated_data.dt) == (data.state_names, 0.01)
    np.testing.assert_array_equal(relocated_data.episodes[0].states, 2 * np.arange(21)[:, None] + [97, 98])
    with pytest.raises(kr.KoopmanError, match=r"has no /joint_states\.position\.b"):
        read_like(write_namespaced_bag("", "a", 10 * MS), data)


def test_headerless_table_with_jittered_epoch_times_is_interpolated(tmp_path):
    times = np.cumsum(np.random.default_rng(0).integers(2, 17, 500)) / 1000
    data = kr.read(
        write_table(tmp_path / "arm.csv", "", 1.7e9 + times, np.sin(times), times, fmt="%.6f"), "1:3"
    )
    (episode,) = data.episodes
    assert data.state_names == ["1", "2"] and 0.0089 < data.dt < 0.0101
    np.testing.assert_allclose(
        episode.states[:, 0], np.interp(episode.time - 1.7e9, times, np.sin(times)), atol=3e-6
    )


def test_equally_spaced_table_keeps_its_rows_despite_rounded_times(tmp_path):
    values = np.arange(301.0)
    data = kr.read(write_table(tmp_path / "a.csv", "time,y,u", values / 30, values, -values, fmt="%.3f"))
    assert data.dt == pytest.approx(1 / 30)
    np.testing.assert_array_equal(data.episodes[0].states[:, 0], values)
    np.testing.assert_array_equal(data.episodes[0].inputs[:, 0], -values)


def test_table_without_time_uses_dt_and_substitute_columns(tmp_path):
    values = np.random.default_rng(0).normal(size=(4, 50))
    np.savez(tmp_path / "tanks.npz", **dict(zip(["uEst", "yEst", "uVal", "yVal"], values, strict=True)))
    assert has_note(kr.read(tmp_path / "tanks.npz"), "--dt")
    data = kr.read(tmp_path / "tanks.npz", dt=1 / 610.35)
    (test,) = read_like(tmp_path / "tanks.npz", data, states="yVal", inputs="uVal").episodes
    np.testing.assert_array_equal(
        np.hstack([data.episodes[0].inputs, data.episodes[0].states, test.inputs, test.states]), values.T
    )


def test_long_logs_are_memory_mapped_unchanged(tmp_path, monkeypatch):
    monkeypatch.setattr(memory_mapping, "MAX_IN_MEMORY_BYTES", 40_000)
    monkeypatch.setattr(memory_mapping, "MAX_CACHED_BYTES", 8192)
    (episode,) = kr.read(write_table(tmp_path / "a.csv", "y", np.arange(20_000)), dt=0.5).episodes
    assert len(memory_mapping._memory_maps) == 2
    memory_mapping.release_pages()
    np.testing.assert_array_equal(episode.states[:, 0], 2 * episode.time)


@pytest.fixture(scope="module")
def mixed_bag(tmp_path_factory):
    image = MessageTemplate("sensor_msgs/msg/Image", content={"data": 5000})
    wide = {f"position.j{index}": index for index in range(2001)}
    messages = [make_string_message("/log", "hi"), ("/camera", image.msgtype, EPOCH, image.pack(EPOCH))]
    messages += make_ramp_messages(make_stamps(30)) + make_ramp_messages(
        make_stamps(30, start=EPOCH + 900 * MS), topic="/later"
    )
    messages += [
        make_message("/wide", JOINTS, EPOCH, wide),
        make_joint_message(EPOCH, {"a": np.nan}, topic="/nan"),
    ]
    messages += make_ramp_messages(make_stamps(3), topic="/left/arm") + make_ramp_messages(
        make_stamps(3), topic="/right/arm"
    )
    return write_bag(tmp_path_factory.mktemp("mixed") / "bag", merge_by_receive_time(messages))


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"states": "/joint_state.position.a"}, "did you mean '/joint_states'"),
        ({"states": "/joint_states.positon.a"}, "did you mean '/joint_states.position.a'"),
        ({"states": "/camera"}, "like an image"),
        ({"states": "/camera.data[*]"}, "like an image"),
        ({"states": "/wide"}, "at most 2000"),
        ({"states": "/log"}, "has no numeric fields"),
        ({"states": "/nan"}, "is NaN"),
        ({"states": "arm.position.a"}, "matches /left/arm, /right/arm"),
        ({"states": "/wide.position.j1"}, "only one sample"),
        ({"states": ["/joint_states", "/later"]}, "recorded together"),
        ({"states": "/later.position.a", "inputs": "/later.position.a"}, "both a state and an input"),
        ({"dt": 2e-6}, "increase dt"),
        ({"dt": 0}, "above zero"),
        ({"dt": 100}, "smaller dt"),
        ({"start": 2, "end": 1}, "not after the start"),
        ({"msg_paths": "missing.msg"}, "cannot read"),
    ],
)
def test_invalid_selection_raises_a_one_line_error(mixed_bag, options, expected_message):
    with pytest.raises(kr.KoopmanError, match=expected_message) as error:
        kr.read(mixed_bag, **options)
    assert "\n" not in str(error.value)


def test_non_numeric_bag_and_missing_path_are_rejected(tmp_path):
    with pytest.raises(kr.KoopmanError, match="no numeric topic to model, only std_msgs/msg/String"):
        kr.read(write_bag(tmp_path / "bag", [make_string_message("/chatter", "hi")]))
    with pytest.raises(kr.KoopmanError, match="No such file"):
        kr.read(tmp_path / "missing")


def test_wildcard_substitutes_are_matched_by_joint_name(tmp_path):
    def write_pose_bag(name, **position):
        messages = [
            make_joint_message(stamp, position, topic=f"/{name}/joint_states") for stamp in make_stamps(20)
        ]
        return write_bag(tmp_path / name, messages)

    trained = kr.read(write_pose_bag("one", hip=1, knee=2), "*")
    other = write_pose_bag("two", knee=4, hip=3)
    data = read_like(other, trained, states="/two/joint_states.position.*")
    assert data.episodes[0].states[0].tolist() == [3, 4] and has_note(data, "position.hip as /one/")
    assert read_like(other, trained, states=["*.knee", "*.hip"]).episodes[0].states[0].tolist() == [4, 3]


def test_upsampling_to_the_model_dt_is_reported(tmp_path):
    fast, slow = (
        write_bag(tmp_path / str(step), make_ramp_messages(make_stamps(30, step * MS))) for step in (10, 30)
    )
    assert has_note(read_like(slow, kr.read(fast)), "optimistic")
    assert not has_note(read_like(fast, kr.read(fast)), "optimistic")


def test_state_that_limits_the_default_dt_is_reported(tmp_path):
    gripper = [
        make_joint_message(stamp, {"grip": k})
        for k, stamp in enumerate(make_stamps(12, 500 * MS, EPOCH + MS))
    ]
    data = kr.read(
        write_bag(tmp_path / "bag", merge_by_receive_time(make_ramp_messages(make_stamps(600)), gripper))
    )
    assert data.dt == 0.5 and has_note(data, "exclude /joint_states.position.grip")


def test_an_episode_with_an_empty_column_is_reported(tmp_path):
    rows = np.arange(30)
    sensor = np.where(rows // 10 == 1, np.nan, np.sin(rows))
    data = kr.read(write_table(tmp_path / "a.csv", "episode,a,b", rows // 10, np.cos(rows), sensor))
    assert len(data.episodes) == 2 and has_note(data, "a.csv[1], where every value of b is missing")


def test_default_excludes_timestamps_and_checksums(tmp_path):
    msgtype = "drone_msgs/msg/State"
    definition = "uint64 timestamp\nfloat32 roll\nuint32 tick\nuint32 crc"
    template = MessageTemplate(msgtype, ["timestamp", "roll", "tick", "crc"], definition=definition)
    with BagWriter(tmp_path / "bag") as writer:
        writer.add_topic("/state", msgtype, definition)
        for k, stamp in enumerate(make_stamps(30).tolist()):
            writer.write("/state", stamp, template.pack(0, [k] * 4))
    assert kr.read(tmp_path / "bag").state_names == ["/state.roll"]


def test_default_excludes_states_that_are_constant_in_the_time_range(tmp_path):
    noise = 1e-11 * np.random.default_rng(0).normal(size=100)
    messages = [
        make_joint_message(stamp, {"a": k, "b": noise[k] + max(k - 60, 0) / 40})
        for k, stamp in enumerate(make_stamps(100))
    ]
    bag = write_bag(tmp_path / "bag", messages)
    data = kr.read(bag, end=0.5)
    assert data.state_names == ["/joint_states.position.a"] and has_note(data, "Selected 1 states")
    assert has_note(data, "position.b, which are constant") and len(kr.read(bag, end=0.9).state_names) == 2
    assert has_note(kr.read(bag, "/joint_states", end=0.5), "constant: /joint_states.position.b")


def test_bag_recorded_before_the_robot_started_is_skipped(tmp_path):
    def make_twist_messages(topic):
        return [
            make_message(topic, "geometry_msgs/msg/Twist", stamp, {"linear.x": 0.3})
            for stamp in make_stamps(300)
        ]

    write_bag(tmp_path / "bags/episode_0", make_twist_messages("/cmd_vel"))
    complete_bag = write_bag(
        tmp_path / "bags/episode_1",
        merge_by_receive_time(make_ramp_messages(make_stamps(300)), make_twist_messages("/cmd_vel")),
    )
    for data in (kr.read(tmp_path / "bags"), read_like(tmp_path / "bags", kr.read(complete_bag))):
        assert len(data.episodes) == 1 and has_note(data, "episode_0, which was recorded while")

    write_bag(tmp_path / "bags/episode_2", make_twist_messages("/boat/cmd_vel"))
    with pytest.raises(kr.KoopmanError, match=r"episode_2 has no .*different robots"):
        read_like(tmp_path / "bags", kr.read(complete_bag))
