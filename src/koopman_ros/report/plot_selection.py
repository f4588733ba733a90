"""The choice of channels and rows to plot."""

import re
from typing import NamedTuple

import numpy as np

from koopman_ros.data.dataset import Episode
from koopman_ros.models.model import Model
from koopman_ros.report.forecasts import get_max_history

CANDIDATE_WINDOW_COUNT = 40


class PositionVelocityPair(NamedTuple):
    """The state indices of a position and of its velocity."""

    position: int
    velocity: int


def rank_states_by_variance(model: Model) -> list[int]:
    """Return the indices of the non-constant states, in order of decreasing variance in training."""
    std = model.state_std
    return [int(index) for index in np.argsort(-std, kind="stable") if std[index] > 0]


def find_position_velocity_pairs(model: Model) -> list[PositionVelocityPair]:
    """Match positions with velocities by name, in order of decreasing variance of the position."""
    indices_by_name = {name: index for index, name in enumerate(model.state_names)}
    pairs = []
    for position in rank_states_by_variance(model):
        velocity_name = model.state_names[position].replace(".position.", ".velocity.")
        velocity_name = re.sub(r"\bq(?![a-z])", "dq", velocity_name)
        velocity = indices_by_name.get(velocity_name, position)
        if velocity != position:
            pairs.append(PositionVelocityPair(position, velocity))
    return pairs


def select_plotted_states(model: Model, count: int = 4) -> list[int]:
    """Return the indices of up to `count` representative states.

    The first two are the position and the velocity of a hip, or else of the joint with the largest variance.
    Then comes the state with the largest variance in each other group, where a group is the names that differ
    only in their last field or index.
    """
    names = model.state_names
    ranked_states = rank_states_by_variance(model)
    pairs = find_position_velocity_pairs(model)
    hip_pairs = [pair for pair in pairs if "hip" in names[pair.position].lower()]
    leading_states = list((hip_pairs or pairs)[0]) if pairs else []
    first_state_by_group: dict[str, int] = {}
    for index in leading_states + ranked_states:
        group = re.sub(r"\.[^.]*$|\[?\d+\]?$", "", names[index])
        first_state_by_group.setdefault(group, index)
    return list(dict.fromkeys([*first_state_by_group.values(), *ranked_states]))[:count]


def find_max_variance_window(model: Model, episode: Episode, row_count: int) -> int:
    """Return the first row of the window of `row_count` rows with the largest normalized variance.

    The window follows a full history, if the episode is long enough.
    """
    last_start = len(episode) - row_count
    first_start = max(0, min(get_max_history(model), last_start))
    starts = np.linspace(first_start, max(first_start, last_start), CANDIDATE_WINDOW_COUNT)
    starts = np.unique(starts.astype(int))
    variances = [
        np.sum((episode.states[start : start + row_count].std(axis=0) * model.normalizer.inverse_scale) ** 2)
        for start in starts
    ]
    return int(starts[np.argmax(variances)])
