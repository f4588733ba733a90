"""Two publishers of the same joints on one topic, in bags and live."""

import numpy as np
import pytest
from made_logs import (
    EPOCH,
    MS,
    SECOND,
    has_note,
    make_joint_message,
    make_stamps,
    merge_by_receive_time,
    to_elapsed_seconds,
    write_bag,
)

import koopman_ros as kr
from koopman_ros.data.loading.reading import read_like
from koopman_ros.data.resampling.live_sampler import LiveSampler
from koopman_ros.data.resampling.publisher_conflicts import ConflictScanner
from koopman_ros.errors import KoopmanError

ROW_COUNT = 600
ROBOT_START = EPOCH + 4 * MS  # between rows, so that every row is interpolated
POSITIONS = "/joint_states.position.*"


def compute_pose(time):
    """Return the joint angles (..., 2) [rad] at `time` [s]. The knee crosses zero."""
    return np.stack([1.0 + 0.3 * np.sin(2 * time), 0.8 * np.cos(3 * time)], axis=-1)


def create_robot_messages(stamps=None, offset=0.0):
    stamps = make_stamps(ROW_COUNT, start=ROBOT_START) if stamps is None else stamps
    poses = compute_pose(to_elapsed_seconds(stamps)) + offset
    return [
        make_joint_message(stamp, {"hip": hip, "knee": knee})
        for stamp, (hip, knee) in zip(stamps, poses, strict=True)
    ]


def create_constant_messages(period_ms, phase_ms, value=0.0, names=("hip", "knee"), duration_ms=6000):
    stamps = make_stamps(duration_ms // period_ms, period_ms * MS, ROBOT_START + phase_ms * MS)
    return [make_joint_message(stamp, dict.fromkeys(names, value)) for stamp in stamps]


def feed_live_sampler(sampler, messages):
    """Return each window of up to 5 rows, as (time of the last row, largest error [rad])."""
    results = []
    for topic, _, received, payload in messages:
        if sampler.add_message(topic.lstrip("/"), payload, received) and (window := sampler.get_window(5)):
            stamp, states, _ = window
            times = to_elapsed_seconds(stamp) - 0.01 * np.arange(len(states))[::-1]
            results.append((to_elapsed_seconds(stamp), np.abs(states - compute_pose(times)).max()))
    return np.array(results)


@pytest.fixture(scope="module")
def clean_data(tmp_path_factory):
    return kr.read(write_bag(tmp_path_factory.mktemp("clean") / "bag", create_robot_messages()), POSITIONS)


CONSTANT_PUBLISHERS = [
    (100, 3, 0.0),
    (50, 0, 0.0),
    (33, 1, 0.0),
    (14, 2, -2.0),
    (10, 3, 0.0),
    (10, 5, 0.0),
    (2, 1, 0.0),
]


@pytest.mark.parametrize(("period_ms", "phase_ms", "value"), CONSTANT_PUBLISHERS)
def test_constant_publisher_is_excluded_from_a_bag(tmp_path, clean_data, period_ms, phase_ms, value):
    messages = merge_by_receive_time(
        create_constant_messages(period_ms, phase_ms, value), create_robot_messages()
    )
    bag = write_bag(tmp_path / "bag", messages)
    for data in (kr.read(bag, POSITIONS), read_like(bag, clean_data)):
        assert data.dt == 0.01
        (episode,) = data.episodes
        np.testing.assert_array_equal(episode.states, clean_data.episodes[0].states)
        assert has_note(data, f"Dropped {6000 // period_ms} messages of /joint_states")
        assert has_note(data, "second publisher")


@pytest.mark.parametrize(("period_ms", "phase_ms", "value"), CONSTANT_PUBLISHERS)
def test_constant_publisher_is_excluded_live(clean_data, period_ms, phase_ms, value):
    sampler = LiveSampler(clean_data)
    messages = merge_by_receive_time(
        create_constant_messages(period_ms, phase_ms, value), create_robot_messages()
    )
    times, errors = feed_live_sampler(sampler, messages).T
    assert errors[times > 0.5].max() < 1e-3
    assert (times > 0.5).sum() == ROW_COUNT - 51
    assert "second publisher" in sampler.describe_conflict()
    assert "hip" in sampler.describe_conflict()


def test_live_warning_ends_after_the_second_publisher_stops(clean_data):
    sampler = LiveSampler(clean_data)
    constant = create_constant_messages(100, 3, duration_ms=1000)
    feed_live_sampler(sampler, merge_by_receive_time(constant, create_robot_messages()))
    assert sampler.get_event_counts()["conflicting"] >= 6
    assert sampler.describe_conflict() == ""


def test_joint_that_only_the_constant_publisher_reports_is_kept(tmp_path):
    constant = create_constant_messages(20, 3, names=("hip", "knee", "caster"))
    data = kr.read(
        write_bag(tmp_path / "bag", merge_by_receive_time(constant, create_robot_messages())), POSITIONS
    )
    (episode,) = data.episodes
    np.testing.assert_allclose(episode.states[:, :2], compute_pose(episode.time - EPOCH / SECOND), atol=1e-3)
    assert data.state_names[2].endswith("caster")


@pytest.mark.parametrize("period_ms", [10, 50])
def test_two_varying_publishers_are_rejected(tmp_path, clean_data, period_ms):
    other = create_robot_messages(
        make_stamps(6000 // period_ms, period_ms * MS, ROBOT_START + 3 * MS), offset=1.0
    )
    messages = merge_by_receive_time(create_robot_messages(), other)
    with pytest.raises(KoopmanError, match=r"two publishers report conflicting values of /joint_states"):
        kr.read(write_bag(tmp_path / "bag", messages), POSITIONS)
    sampler = LiveSampler(clean_data)
    assert feed_live_sampler(sampler, messages)[:, 0].max() < 1.2
    assert "two publishers" in sampler.describe_conflict()


def test_both_publishers_of_a_command_are_kept(tmp_path):
    commands = merge_by_receive_time(
        create_robot_messages(make_stamps(ROW_COUNT, start=EPOCH + 2 * MS)), create_constant_messages(100, 5)
    )
    commands = [("/command", *message[1:]) for message in commands]
    bag = write_bag(tmp_path / "bag", merge_by_receive_time(create_robot_messages(), commands))
    data = kr.read(bag, POSITIONS, "/command.position.hip")
    assert (data.episodes[0].inputs == 0).sum() == 60


SIGNALS = {
    "periodic impacts": lambda index, rng: np.where(index % 20 == 0, 5 + rng.random(len(index)), 0.0),
    "random impulses": lambda index, rng: rng.normal(size=len(index)).clip(0),
    "encoder dither": lambda index, rng: 1e-3 * rng.integers(0, 2, len(index)),
    "white noise": lambda index, rng: rng.normal(size=len(index)),
    "nyquist oscillation": lambda index, rng: (-1.0) ** index + 0.01 * rng.normal(size=len(index)),
}
INTERVALS_MS = {
    "steady": lambda count, rng: np.full(count, 10.0),
    "jitter": lambda count, rng: rng.uniform(2, 16, count),
    "bursts": lambda count, rng: np.resize([0.2, 0.2, 0.2, 19.4], count),
}


@pytest.mark.parametrize("timing", INTERVALS_MS)
@pytest.mark.parametrize("signal", SIGNALS)
def test_one_publisher_is_never_a_conflict(signal, timing):
    rng = np.random.default_rng(0)
    count = 200_000
    stamps = EPOCH + np.cumsum(INTERVALS_MS[timing](count, rng) * MS).astype(np.int64)
    scanner = ConflictScanner()
    scanner.scan_batch(stamps, stamps, SIGNALS[signal](np.arange(count), rng)[:, None])
    assert scanner.excluded_columns.tolist() == []
    assert scanner.ambiguous_columns.tolist() == []
