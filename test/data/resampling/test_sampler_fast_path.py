"""Batches, which may use the sampler's fast path, give the same results as single messages, which do not."""

import numpy as np
import pytest

from koopman_ros.data.resampling.sampler import ResamplingRule, Sampler, create_row_buffer
from koopman_ros.data.resampling.sampler_kernel import BatchPosition

DT_NS = 10_000_000
MESSAGE_COUNT = 400
RULES = [
    ResamplingRule(0.01, 0.05),
    ResamplingRule(0.01, 0.05, is_angle=True),
    ResamplingRule(0.01, 0.05, may_wrap=True),
    *[ResamplingRule(0.01, 0.05)] * 4,
    ResamplingRule(0.01, 0.05, is_awaited=True),
    ResamplingRule(0.01, None),
]


def create_messages(seed: int, irregularity: str) -> tuple[np.ndarray, np.ndarray]:
    generator = np.random.default_rng(seed)
    increments = np.ones(MESSAGE_COUNT, np.int64)
    is_affected = generator.random(MESSAGE_COUNT) < 0.05
    values = generator.normal(size=(MESSAGE_COUNT, len(RULES)))
    values[:, 1:3] = (np.cumsum(0.1 + 0.05 * values[:, 1:3], axis=0) + np.pi) % (2 * np.pi) - np.pi
    values[:, 3:7] = 0.5 + 0.01 * values[:, 3:7]
    if irregularity in ("gaps", "all"):
        increments[is_affected] = generator.choice([-20, -1, 0, 2, 20], is_affected.sum())
    stamps_ns = (np.cumsum(increments) - 30) * DT_NS
    if irregularity in ("jitter", "all"):
        stamps_ns += generator.choice([0, 700, -700, 300_000], MESSAGE_COUNT, p=[0.7, 0.1, 0.1, 0.1])
    if irregularity in ("nan", "all"):
        values[generator.random(values.shape) < 0.01] = np.nan
    if irregularity in ("angles", "all"):
        values[generator.random(MESSAGE_COUNT) < 0.05, 1] = 9999.0
        values[generator.random(MESSAGE_COUNT) < 0.05, 3:7] *= -1
    return stamps_ns, values


def resample_messages(stamps_ns: np.ndarray, values: np.ndarray, batch_size: int) -> list[np.ndarray]:
    """Return the rows and the final state of a sampler."""
    sampler = Sampler(DT_NS, RULES, 7, [[3, 4, 5, 6]])
    output = create_row_buffer(4 * MESSAGE_COUNT, len(RULES))
    row_count = 0
    for start in range(0, MESSAGE_COUNT, batch_size):
        rows = slice(start, start + batch_size)
        batch = (stamps_ns[rows], stamps_ns[rows] + 5000, values[rows])
        row_count = sampler.process_messages(*batch, output, BatchPosition(0, row_count)).row_count
    assert row_count > MESSAGE_COUNT // 2
    state = sampler.state
    return [*output, state.shared, state.channels, state.clock_samples, state.tags]


@pytest.mark.parametrize("irregularity", ["none", "jitter", "gaps", "nan", "angles", "all"])
def test_batches_equal_single_messages(irregularity: str) -> None:
    for seed in range(10):
        messages = create_messages(seed, irregularity)
        expected_arrays = resample_messages(*messages, batch_size=1)
        for actual, expected in zip(resample_messages(*messages, 150), expected_arrays, strict=True):
            np.testing.assert_array_equal(actual, expected)
