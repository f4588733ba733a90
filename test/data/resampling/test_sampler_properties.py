"""On generated message streams, the live sampler gives the rows that reading the bag gives."""

from dataclasses import dataclass

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from made_logs import EPOCH, MS, make_joint_message, merge_by_receive_time, to_elapsed_seconds, write_bag

import koopman_ros as kr
from koopman_ros.data.resampling.live_sampler import LiveSampler

DURATION_MS = 2000


@dataclass
class Publisher:
    period_ms: int
    jitter: float  # relative to the period
    delay_ms: int
    dropout_length: int  # messages lost in the middle of the stream
    has_duplicates: bool

    def create_messages(self, topic, joint_names, rng):
        period = self.period_ms * MS
        count = DURATION_MS // self.period_ms
        stamps = EPOCH + period * np.arange(count) + (self.jitter * period * rng.random(count)).astype(int)
        stamps = np.delete(stamps, range(count // 2, count // 2 + self.dropout_length))
        if self.has_duplicates:
            stamps = np.sort(np.concatenate([stamps, stamps[::17]]))
        messages = []
        for stamp in stamps:
            names = rng.permutation(joint_names).tolist()
            positions = {
                name: np.sin(5 * to_elapsed_seconds(stamp) + ord(name)) + 0.01 * rng.random()
                for name in names
            }
            messages.append(
                make_joint_message(stamp, positions, received=stamp + self.delay_ms * MS, topic=topic)
            )
        return messages


PUBLISHERS = st.builds(
    Publisher,
    period_ms=st.sampled_from([10, 20, 33]),
    jitter=st.sampled_from([0.0, 0.1, 0.6]),
    delay_ms=st.integers(0, 50),
    dropout_length=st.sampled_from([0, 1, 12]),
    has_duplicates=st.booleans(),
)


@settings(max_examples=40)
@given(
    arm=PUBLISHERS,
    gripper=PUBLISHERS,
    command=PUBLISHERS,
    gripper_topic=st.sampled_from(["/joint_states", "/gripper"]),
    dt=st.sampled_from([None, 0.01, 0.05]),
    seed=st.integers(0, 1000),
)
def test_live_rows_equal_offline_rows(tmp_path_factory, arm, gripper, command, gripper_topic, dt, seed):
    rng = np.random.default_rng(seed)
    messages = merge_by_receive_time(
        arm.create_messages("/joint_states", ["a", "b"], rng),
        gripper.create_messages(gripper_topic, ["g"], rng),
        command.create_messages("/command", ["a"], rng),
    )
    bag = write_bag(tmp_path_factory.mktemp("stream") / "bag", messages)
    data = kr.read(bag, sorted({"/joint_states", gripper_topic}), "/command", dt)
    dt_ns = round(data.dt * 1e9)
    offline_rows = {}
    for episode in data.episodes:
        first_step = (round(episode.time[0] * 1e9) + dt_ns // 2) // dt_ns
        for row in range(1, len(episode)):
            offline_rows[first_step + row] = (
                episode.states[row - 1 : row + 1],
                episode.inputs[row - 1 : row],
            )

    sampler = LiveSampler(data)
    live_rows = {}
    for topic, _, received, payload in messages:
        for offset in range(sampler.add_message(topic.removeprefix("/"), payload, received)):
            window = sampler.get_window(2, offset)
            if window and len(window.states) == 2:
                live_rows[window.stamp_ns // dt_ns] = (window.states, window.inputs)

    assert len(live_rows) > 0.4 * DURATION_MS * MS / dt_ns
    for step, rows in live_rows.items():
        np.testing.assert_equal(rows, offline_rows[step])
    assert sampler.describe_conflict() == ""
