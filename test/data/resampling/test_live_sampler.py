"""The live sampler produces the same rows as reading a bag."""

import subprocess
import sys

import numpy as np
import pytest
from made_logs import (
    EPOCH,
    FLOAT,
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
from koopman_ros.data.loading.reading import read_like
from koopman_ros.data.resampling.config import ResamplingConfig
from koopman_ros.data.resampling.live_sampler import LiveSampler


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    """Mixed rates, jitter, delays, a gap, a wrapping angle, a flipping quaternion and two kinds of input."""
    rng = np.random.default_rng(2)

    def make_stream(count, step, create_message):
        stamps = make_stamps(count, step, 50_000 * MS) + rng.integers(0, step // 3, count)
        receive_times = np.sort(EPOCH + stamps + rng.integers(0, 15 * MS, count))
        return [
            create_message(int(stamp), int(received))
            for stamp, received in zip(stamps, receive_times, strict=True)
        ]

    def make_wheel_message(stamp, received):
        angle = (stamp / 1e8 + np.pi) % (2 * np.pi) - np.pi
        return make_joint_message(
            stamp, {"wheel": angle, "a": rng.normal()}, received=received, topic="/r/joint_states"
        )

    def make_imu_message(stamp, received):
        z, w = np.sign(np.cos(stamp / 1e9)) * np.array([np.sin(stamp / 1e9), np.cos(stamp / 1e9)])
        return make_message("/r/imu", IMU, stamp, {"orientation.z": z, "orientation.w": w}, received)

    states = make_stream(3000, 10 * MS, make_wheel_message)
    messages = merge_by_receive_time(
        states[:2500] + states[2550:],
        make_stream(6000, 5 * MS, make_imu_message),
        make_stream(
            3000,
            10 * MS,
            lambda stamp, received: make_joint_message(
                stamp, {"a": rng.normal()}, received=received, topic="/r/command"
            ),
        ),
        make_stream(
            600,
            50 * MS,
            lambda stamp, received: make_message("/r/speed", FLOAT, received, {"data": rng.normal()}),
        ),
    )
    bag = write_bag(tmp_path_factory.mktemp("live") / "bag", messages)
    return messages, kr.read(bag, ["joint_states", "imu.orientation"], ["command", "speed"])


def iterate_windows(sampler, messages, row_count=8):
    for topic, _, received, payload in messages:
        for offset in reversed(range(sampler.add_message(topic.removeprefix("/r/"), payload, received))):
            if window := sampler.get_window(row_count, offset):
                yield window


@pytest.mark.parametrize("first_message", [0, 1234, 7001])
def test_live_rows_equal_offline_rows_for_any_start_time(recording, first_message):
    messages, data = recording
    assert len(data.episodes) == 2 and data.angle_names and data.sampling["flipping"]
    sampler = LiveSampler(data)
    assert list(sampler.topic_types) == ["joint_states", "imu", "command", "speed"]
    rows = {
        round(time * 100): (episode, k) for episode in data.episodes for k, time in enumerate(episode.time)
    }
    # The clock of a headerless topic is final after 32 reference stamps.
    windows = [
        window
        for window in list(iterate_windows(sampler, messages[first_message:]))[45 if first_message else 0 :]
        if len(window.states) > 1
    ]
    emitted_steps = [stamp // (10 * MS) for stamp, _, _ in windows]
    assert len(emitted_steps) > 1000 and emitted_steps == [
        row for row, (_, k) in rows.items() if k and row >= emitted_steps[0]
    ]
    for stamp, states, inputs in windows:
        episode, k = rows[stamp // (10 * MS)]
        first = max(k - 7, 0)
        np.testing.assert_allclose(
            states, ResamplingConfig.from_schema(data).wrap_states(episode.states[first : k + 1]), atol=1e-9
        )
        np.testing.assert_array_equal(inputs, episode.inputs[first:k])
        assert abs(states[-1, 0]) <= np.pi


def test_late_command_never_changes_an_emitted_row(tmp_path):
    streams = (
        make_ramp_messages(make_stamps(50)),
        make_ramp_messages(make_stamps(50), topic="/command"),
        make_ramp_messages(make_stamps(3, 200 * MS), topic="/mode"),
    )
    data = kr.read(
        write_bag(tmp_path / "bag", merge_by_receive_time(*streams)), "/joint_states", ["/command", "/mode"]
    )
    sampler = LiveSampler(data)

    def send_message(topic, row, value):
        return sampler.add_message(topic, make_joint_message(EPOCH + row * 10 * MS, {"a": value})[3], EPOCH)

    assert (
        sampler.get_window(5) is None
        and len(sampler.find_lagging_channels()) == 3
        and sampler.get_latest_inputs() is None
    )
    assert [
        send_message("mode", 0, 7),
        send_message("joint_states", 0, 0),
        send_message("joint_states", 1, 1),
    ] == [0, 1, 0]
    assert [
        send_message("command", 0, 10),
        send_message("command", 1, 11),
        send_message("joint_states", 2, 2),
    ] == [1, 0, 1]
    assert [
        send_message("mode", 1, 8),
        send_message("command", 1, 99),
        send_message("command", 2, 12),
        send_message("joint_states", 3, 3),
    ] == [0, 0, 0, 1]
    assert sampler.get_window(5).inputs.tolist() == [[10, 7], [11, 7], [12, 8]]
    assert sampler.get_latest_inputs().tolist() == [12, 8]
    assert (sampler.get_event_counts()["late"], sampler.get_event_counts()["duplicate"]) == (1, 1)


def test_a_model_from_arrays_is_mapped_onto_topics():
    data = kr.Dataset.from_arrays(np.zeros((5, 1)), np.zeros((5, 1)), state_names=["q"], input_names=["u"])
    with pytest.raises(kr.KoopmanError, match="map 'q' onto"):
        LiveSampler(data)
    sampler = LiveSampler(data, {"q": "joint_states.position.a", "u": "/force.data"})
    assert sampler.topic_types == {"joint_states": None, "/force": None}
    sampler.topic_types.update({"joint_states": JOINTS, "/force": FLOAT})
    states = [("joint_states", *message[1:]) for message in make_ramp_messages(make_stamps(20))]
    assert [len(window.states) for window in iterate_windows(sampler, states[:10])] == [
        1
    ]  # no input yet, so no history
    force = make_message("/force", FLOAT, EPOCH + 95 * MS, {"data": 4})
    *_, (stamp, history, inputs) = iterate_windows(
        sampler, [force, ("joint_states", JOINTS, 0, b"\0\1"), *states[10:]], 3
    )
    assert (stamp, history[:, 0].tolist(), inputs.tolist()) == (
        EPOCH + 190 * MS,
        [0.17, 0.18, 0.19],
        [[4], [4]],
    )
    assert sampler.get_event_counts()["damaged"] == 1


def test_zero_stamps_fall_back_to_receive_time(tmp_path):
    sampler = LiveSampler(kr.read(write_bag(tmp_path / "bag", make_ramp_messages(make_stamps(50)))))
    *_, last = iterate_windows(
        sampler,
        [make_joint_message(0, {"a": 1}, received=stamp, topic="joint_states") for stamp in make_stamps(50)],
    )
    assert (last.stamp_ns, len(last.states)) == (EPOCH + 490 * MS, 8)


def test_live_sampler_imports_no_pandas_matplotlib_or_torch():
    code = "import sys, koopman_ros.data.resampling.live_sampler; "
    code += "print({'pandas', 'matplotlib', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.parametrize(("low", "full_turn"), [(-np.pi, 2 * np.pi), (0, 2 * np.pi), (-180, 360), (0, 360)])
def test_an_angle_that_first_wraps_after_training_is_continuous(tmp_path, low, full_turn):
    def make_angle_messages(angle):
        reported = (angle - low) % full_turn + low
        stream = zip(make_stamps(len(angle)), reported, strict=True)
        return merge_by_receive_time(
            *(
                (
                    make_joint_message(stamp, {"a": value}),
                    make_message("/range", FLOAT, stamp, {"data": value}),
                )
                for stamp, value in stream
            )
        )

    angle = low + full_turn * np.arange(0.505, 2.5, 0.01)
    trained = kr.read(
        write_bag(tmp_path / "short", make_angle_messages(angle[:40])), ["/joint_states", "/range"], dt=0.01
    )
    data = read_like(write_bag(tmp_path / "long", make_angle_messages(angle)), trained)
    (states,) = (episode.states for episode in data.episodes)
    assert not trained.angle_names and has_note(data, "did not wrap in training")
    np.testing.assert_allclose(states[:, 0], angle)
    assert states[:, 1].max() <= low + full_turn  # not named like an angle

    for first_message in (0, 90, 110):
        stream = [(topic[1:], *rest) for topic, *rest in make_angle_messages(angle)[first_message:]]
        full_windows = [
            window for window in iterate_windows(LiveSampler(trained), stream) if len(window.states) == 8
        ]
        assert len(full_windows) > 100
        for stamp, history, _ in full_windows:
            row = (stamp - EPOCH) // (10 * MS)
            np.testing.assert_allclose(
                history, ResamplingConfig.from_schema(data).wrap_states(states[row - 7 : row + 1]), atol=1e-9
            )
            assert history[-1, 0] == pytest.approx(history[-1, 1])


def test_a_quaternion_that_first_flips_live_keeps_the_reported_sign(tmp_path):
    def make_imu_messages(count):
        half_angles = zip(make_stamps(count), np.arange(count) / 20, strict=True)
        parts = (
            (stamp, np.sign(np.cos(half_angle)) * np.array([np.sin(half_angle), np.cos(half_angle)]))
            for stamp, half_angle in half_angles
        )
        return [
            make_message("imu", IMU, stamp, {"orientation.z": z, "orientation.w": w})
            for stamp, (z, w) in parts
        ]

    trained = kr.read(write_bag(tmp_path / "bag", make_imu_messages(25)), "/imu.orientation")
    histories = [history for _, history, _ in iterate_windows(LiveSampler(trained), make_imu_messages(100))]
    assert len(histories) == 100 and not trained.sampling["flipping"]
    assert all(
        history[-1, 3] > 0 and abs(np.diff(history, axis=0)).max(initial=0) < 0.06 for history in histories
    )
