"""The episode format of closed-loop data collection and of cycle fitting."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Trajectory:
    """The measurements and commands of one episode, with the phase of each row."""

    values: np.ndarray  # (rows, sensors + inputs)
    phases: np.ndarray  # (rows,) [samples of the cycle], unwrapped
    reference: np.ndarray  # (references,) the intended mean of each tracked channel
    has_fault: bool  # whether the episode ended in a fault, such as a fall
