"""The resampling rules, on bags with the faults of real logs."""

import numpy as np
import pytest
from made_logs import (
    EPOCH,
    FLOAT,
    IMU,
    MS,
    SECOND,
    has_note,
    make_joint_message,
    make_message,
    make_ramp_messages,
    make_stamps,
    merge_by_receive_time,
    to_elapsed_seconds,
    write_bag,
)

import koopman_ros as kr
from koopman_ros.data.resampling.config import ResamplingConfig
from koopman_ros.messages.encoder import MessageTemplate


@pytest.fixture
def read_messages(tmp_path):
    def write_and_read(messages, *selection, **options):
        return kr.read(
            write_bag(tmp_path / str(len(list(tmp_path.iterdir()))), messages), *selection, **options
        )

    return write_and_read


def get_episode_lengths(data):
    return [len(episode) for episode in data.episodes]


def compute_row_times(episode, dt=10 * MS):
    return np.rint(episode.time * 1e9 / dt).astype(np.int64) * dt


def assert_ramps(data):
    for episode in data.episodes:
        expected = to_elapsed_seconds(compute_row_times(episode, round(data.dt * 1e9)))
        np.testing.assert_allclose(
            episode.states, np.tile(expected[:, None], len(data.state_names)), atol=1e-9
        )


def test_states_are_interpolated_and_inputs_held_on_multiples_of_dt(read_messages):
    rng = np.random.default_rng(0)
    times = [
        make_stamps(count, step) + rng.integers(0, step // 2, count)
        for count, step in ((300, 10 * MS), (750, 4 * MS), (90, 33 * MS))
    ]
    position, gyro, command = (rng.normal(size=len(stamps)) for stamps in times)
    data = read_messages(
        merge_by_receive_time(
            [
                make_joint_message(stamp, {"a": value}, received=stamp + 7 * MS)
                for stamp, value in zip(times[0], position, strict=True)
            ],
            [
                make_message("/imu", IMU, stamp, {"angular_velocity.x": value})
                for stamp, value in zip(times[1], gyro, strict=True)
            ],
            [
                make_joint_message(stamp, {"a": value}, topic="/command")
                for stamp, value in zip(times[2], command, strict=True)
            ],
        ),
        ["/joint_states.position.a", "/imu.angular_velocity.x"],
        ["/command.position.a"],
    )
    (episode,) = data.episodes
    rows = compute_row_times(episode) - EPOCH
    assert data.dt == 0.01 and len(rows) > 295 and rows[-1] + EPOCH <= times[0][-1]
    np.testing.assert_allclose(episode.states[:, 0], np.interp(rows, times[0] - EPOCH, position), atol=1e-12)
    np.testing.assert_allclose(episode.states[:, 1], np.interp(rows, times[1] - EPOCH, gyro), atol=1e-12)
    np.testing.assert_array_equal(
        episode.inputs[:, 0], command[np.searchsorted(times[2] - EPOCH, rows, "right") - 1]
    )


@pytest.mark.parametrize(("delay", "error"), [(MS, 0), (45 * MS, 0), (MS, 200)])
def test_delayed_or_rounded_command_stays_in_its_row(read_messages, delay, error):
    commands = [
        make_joint_message(stamp + error, {"a": k}, received=stamp + delay, topic="/command")
        for k, stamp in enumerate(make_stamps(100))
    ]
    data = read_messages(
        merge_by_receive_time(make_ramp_messages(make_stamps(100)), commands), "/joint_states", "/command"
    )
    assert data.episodes[0].inputs[:, 0].tolist() == list(range(100))


def test_a_flag_is_held(read_messages):
    flags = [
        make_message("/contact", "std_msgs/msg/Bool", stamp, {"data": k % 2})
        for k, stamp in enumerate(make_stamps(50, 20 * MS))
    ]
    assert read_messages(flags, "/contact", dt=0.01).episodes[0].states[:6, 0].tolist() == [0, 0, 1, 1, 0, 0]


def test_stamps_take_precedence_over_receive_time(read_messages):
    stamps = make_stamps(200, 34 * MS, 102 * SECOND)
    data = read_messages(
        [
            make_joint_message(stamp, {"a": to_elapsed_seconds(stamp)}, received=EPOCH + 4.4 * stamp)
            for stamp in stamps
        ]
    )
    assert (data.dt, get_episode_lengths(data)) == (0.034, [200])
    assert_ramps(data)


@pytest.mark.parametrize("header_stamp", [0, 5 * SECOND])
def test_zero_or_constant_stamps_fall_back_to_receive_time(read_messages, header_stamp):
    data = read_messages(
        [
            make_joint_message(header_stamp, {"a": to_elapsed_seconds(stamp)}, received=stamp)
            for stamp in make_stamps(100)
        ]
    )
    assert get_episode_lengths(data) == [100] and has_note(data, "Used receive times")
    assert_ramps(data)


def test_initial_zero_stamp_is_kept_and_a_later_one_is_dropped(read_messages):
    stamps = make_stamps(100, start=0)
    data = read_messages(
        [
            make_joint_message(stamp * (k != 50), {"a": to_elapsed_seconds(stamp)}, received=EPOCH + stamp)
            for k, stamp in enumerate(stamps)
        ]
    )
    assert get_episode_lengths(data) == [100] and has_note(data, "stamp is zero")
    assert_ramps(data)


@pytest.mark.parametrize("clock_rate", [1, 0.25, 5])
def test_headerless_and_wall_clock_topics_are_mapped_to_the_state_clock(read_messages, clock_rate):
    def to_receive_time(stamp):
        return EPOCH + round(stamp / clock_rate)

    start = 10 * SECOND
    states = [
        make_joint_message(stamp, {"a": to_elapsed_seconds(stamp)}, received=to_receive_time(stamp))
        for stamp in make_stamps(200, start=start)
    ]
    wall_clock_states = [
        make_joint_message(to_receive_time(stamp), {"a": to_elapsed_seconds(stamp)}, topic="/wall")
        for stamp in make_stamps(400, 5 * MS, start + 12 * MS)
    ]
    commands = [
        make_message("/cmd", FLOAT, to_receive_time(stamp), {"data": k})
        for k, stamp in enumerate(make_stamps(20, 100 * MS, start + 25 * MS))
    ]
    data = read_messages(
        merge_by_receive_time(states, wall_clock_states, commands), ["/joint_states", "/wall"], "/cmd"
    )
    assert (data.dt, get_episode_lengths(data)) == (0.01, [197])
    assert_ramps(data)
    np.testing.assert_array_equal(data.episodes[0].inputs[:, 0], np.arange(197) // 10)


def test_joints_are_matched_by_name_despite_order_and_missing_arrays(read_messages):
    rng = np.random.default_rng(1)
    messages = []
    for k, stamp in enumerate(make_stamps(101)):
        names = rng.permutation(list("abcd")).tolist()
        messages.append(
            make_joint_message(
                stamp, {name: to_elapsed_seconds(stamp) + ord(name) for name in names}, effort=[np.nan] * 4
            )
        )
        if k % 2 == 0:
            messages.append(
                make_joint_message(stamp, {"grip": np.nan if k == 50 else to_elapsed_seconds(stamp)})
            )
        if k % 7 == 0:
            messages.append(make_joint_message(stamp + 1, list("abcd")))
    data = read_messages(messages, "/joint_states.*")
    assert (data.dt, get_episode_lengths(data)) == (0.02, [51])
    for name, column in zip(data.state_names, data.episodes[0].states.T, strict=True):
        np.testing.assert_allclose(column, np.arange(51) / 50 + (0 if "grip" in name else ord(name[-1])))
    assert has_note(data, "every value is NaN") and has_note(data, "Filled 1")


def test_duplicate_and_out_of_order_samples_are_dropped(read_messages):
    messages = make_ramp_messages(make_stamps(100))
    messages[20:20] = [make_joint_message(EPOCH + 190 * MS, {"a": 99})]
    messages[50:50] = [make_joint_message(EPOCH + 455 * MS, {"a": 99})]
    data = read_messages(messages)
    assert (
        get_episode_lengths(data) == [100]
        and has_note(data, "1 samples of /joint_states that have duplicate")
        and has_note(data, "out of order")
    )
    assert_ramps(data)


def test_a_long_gap_ends_an_episode_and_a_lost_message_does_not(read_messages):
    data = read_messages(make_ramp_messages(np.delete(make_stamps(300), [20, *range(100, 130)])))
    assert get_episode_lengths(data) == [100, 170] and has_note(data, "1 gaps") and has_note(data, "Filled 1")
    assert_ramps(data)


def test_default_dt_is_the_interval_between_bursts(read_messages):
    stamps = (make_stamps(200, 20 * MS)[:, None] + np.arange(4) * 200_000).ravel()
    data = read_messages(make_ramp_messages(np.delete(stamps, range(400, 456))))
    assert (data.dt, len(data.episodes)) == (0.02, 2)


@pytest.mark.parametrize("lag", [0, 3])
def test_a_clock_reset_never_pairs_values_of_two_runs(read_messages, lag):
    stamps = np.tile(make_stamps(100, start=SECOND), 2)
    runs = np.repeat([1, 2], 100)
    messages = merge_by_receive_time(
        *(
            [
                make_joint_message(stamp, {"a": run}, received=EPOCH + (k + delay) * 10 * MS, topic=topic)
                for k, (stamp, run) in enumerate(zip(stamps, runs, strict=True))
            ]
            for topic, delay in (("/a", 0), ("/b", lag), ("/u", 0))
        )
    )
    data = read_messages(messages, ["/a", "/b"], "/u")
    assert get_episode_lengths(data) == [pytest.approx(100, abs=lag), 100] and has_note(
        data, "backward jumps"
    )
    for run, episode in enumerate(data.episodes, start=1):
        assert (episode.states == run).all() and (episode.inputs == run).all()


@pytest.mark.parametrize("outlier_stamp", [7, 2_100_000_000 * SECOND])
@pytest.mark.parametrize("index", [0, 50])
def test_outlier_stamp_drops_only_adjacent_rows(read_messages, outlier_stamp, index):
    messages = merge_by_receive_time(
        make_ramp_messages(make_stamps(100)), make_ramp_messages(make_stamps(100), topic="/other")
    )
    messages[2 * index] = make_joint_message(outlier_stamp, {"a": 99}, received=EPOCH + index * 10 * MS)
    data = read_messages(messages, ["/joint_states", "/other"], end=2.0)
    assert data.row_count == 99
    assert_ramps(data)


def test_rows_with_missing_inputs_are_dropped(read_messages):
    states = make_ramp_messages(make_stamps(500))
    command = make_ramp_messages(np.delete(make_stamps(500), [*range(50), *range(200, 300)]), topic="/u")
    data = read_messages(merge_by_receive_time(states, command), "/joint_states", "/u")
    assert get_episode_lengths(data) == [156, 200] and has_note(data, "had not started")

    on_change = [
        make_message("/u", FLOAT, EPOCH + stamp * MS, {"data": stamp}) for stamp in (-500, 1005, 1205, 4005)
    ]
    (episode,) = read_messages(merge_by_receive_time(states, on_change), "/joint_states", "/u").episodes
    np.testing.assert_array_equal(
        episode.inputs[:, 0], np.repeat([-500, 1005, 1205, 4005], [101, 20, 280, 99])
    )


def test_intermittent_command_is_held_between_bursts(read_messages):
    stamps = (make_stamps(5, SECOND)[:, None] + np.arange(10) * 10 * MS).ravel()
    commands = [make_message("/u", FLOAT, stamp, {"data": k // 10}) for k, stamp in enumerate(stamps)]
    data = read_messages(
        merge_by_receive_time(make_ramp_messages(make_stamps(500)), commands), "/joint_states", "/u"
    )
    assert data.episodes[0].inputs[:, 0].tolist() == np.repeat(range(5), 100).tolist() and has_note(
        data, "Held /u"
    )


@pytest.mark.parametrize("low", [-np.pi, 0])
def test_angles_are_unwrapped_before_interpolation_but_a_square_wave_is_not(read_messages, low):
    def make_wheel_message(stamp):
        angle = 20 * to_elapsed_seconds(stamp)
        return make_joint_message(
            stamp, {"wheel": (angle - low) % (2 * np.pi) + low, "square": 3 * np.sign(np.sin(angle + 1))}
        )

    data = read_messages(
        [make_wheel_message(stamp) for stamp in make_stamps(300, start=EPOCH + 3 * MS)], "/joint_states"
    )
    assert data.angle_names == ["/joint_states.position.wheel"]
    np.testing.assert_allclose(
        data.episodes[0].states[:, 0], 20 * to_elapsed_seconds(compute_row_times(data.episodes[0]))
    )
    assert abs(data.episodes[0].states[:, 1]).max() == 3


def test_degrees_are_unwrapped_but_a_discontinuous_current_is_not(read_messages):
    current = np.interp(np.arange(200), [0, 60, 61, 120, 121, 199], [0, 6.2, 2.1, -5.8, -1.2, 0])
    data = read_messages(
        [
            make_joint_message(stamp, {"heading": 7 * k % 360, "i": current[k]})
            for k, stamp in enumerate(make_stamps(200))
        ]
    )
    np.testing.assert_allclose(data.episodes[0].states.T, [7 * np.arange(200), current])
    assert ResamplingConfig.from_schema(data).wrap_states(data.episodes[0].states[50:53])[:, 0].tolist() == [
        -10,
        -3,
        4,
    ]


def test_quaternion_signs_are_made_continuous(read_messages):
    def make_imu_message(k, stamp):
        z, w = (-1) ** (k // 7) * np.array(
            [np.sin(to_elapsed_seconds(stamp)), np.cos(to_elapsed_seconds(stamp))]
        )
        return make_message("/imu", IMU, stamp, {"orientation.z": z, "orientation.w": w})

    data = read_messages(
        [make_imu_message(k, stamp) for k, stamp in enumerate(make_stamps(300, start=EPOCH + 5 * MS))],
        "/imu.orientation",
    )
    angle = to_elapsed_seconds(compute_row_times(data.episodes[0]))
    assert data.quaternion_names == [[f"/imu.orientation.{axis}" for axis in "xyzw"]] and has_note(
        data, "sign flips"
    )
    np.testing.assert_allclose(data.episodes[0].states[:, 2:].T, [np.sin(angle), np.cos(angle)], atol=2e-5)


def test_transforms_are_matched_by_frame(read_messages):
    messages = []
    msgtype = "tf2_msgs/msg/TFMessage"
    for frame, value in (("base", 1), ("hand", 2)):
        content = {"transforms": [{"child_frame_id": frame}]}
        template = MessageTemplate(msgtype, ["transforms[0].transform.translation.x"], content)
        messages += [
            ("/tf", msgtype, int(stamp), template.pack(int(stamp), [value])) for stamp in make_stamps(20)
        ]
    data = read_messages(merge_by_receive_time(messages), "/tf.transforms.*.transform.translation.x")
    assert "hand" in data.state_names[1] and data.episodes[0].states.tolist() == [[1, 2]] * 20
