"""The wall-clock limit of a training run."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Event


class TimeBudget:
    """This process's deadlines, as `time.monotonic()` values. They are infinite without a limit.

    Ranks and resumed runs read other clocks, so a decision that rests on one goes through `Coordinator`.

    Args:
        seconds: The limit, from now, or None.
        stop: Once set, every deadline counts as past.

    Attributes:
        start_time: When the run began, earlier processes of a resumed run included.
        deadline: When the optimization of candidates must end.
        fit_deadline: When all fitting must end, the refit included.
        final_deadline: When calibration must end.
        validation_seconds: The duration of the latest validation.
        least_squares_seconds: The duration of the baseline's fit, a measure of uninterruptible work.
    """

    def __init__(self, seconds: float | None, stop: Event | None = None) -> None:
        self.seconds = seconds
        self.stop = stop or Event()
        self.start_time = time.monotonic()
        limit = seconds or math.inf
        # The margin is for the last validation and for assembling the model.
        self.final_deadline = self.start_time + 0.98 * limit - min(0.1, 0.04 * limit)
        self.fit_deadline = self.final_deadline
        self.deadline = self.final_deadline
        self.validation_seconds = 0.0
        self.least_squares_seconds = 0.0

    @property
    def elapsed_seconds(self) -> float:
        """The time since `start_time`."""
        return time.monotonic() - self.start_time

    def add_spent_time(self, seconds: float) -> None:
        """Count the time that an earlier process of this run spent."""
        self.start_time -= seconds
        self.deadline -= seconds
        self.fit_deadline -= seconds
        self.final_deadline -= seconds

    def reserve(self, seconds: float) -> None:
        """End optimization at least `seconds` before `fit_deadline`, for the refit."""
        self.deadline = min(self.deadline, self.fit_deadline - seconds)

    def reserve_for_calibration(self, seconds: float) -> None:
        """End all fitting `seconds` earlier."""
        self.fit_deadline -= seconds
        self.reserve(0.0)

    @contextmanager
    def measure_least_squares(self) -> Iterator[None]:
        """Time the baseline's fit, and reserve as long for the spectrum, which is equally uninterruptible."""
        start_time = time.monotonic()
        yield
        self.least_squares_seconds = time.monotonic() - start_time
        self.validation_seconds = self.least_squares_seconds
        self.reserve_for_calibration(self.least_squares_seconds)

    def compute_deadline(self, fraction: float) -> float:
        """Return the time at which `fraction` of the time until `deadline` has passed."""
        return interpolate_deadline(self.deadline, fraction)

    def is_past_deadline(self, deadline: float) -> bool:
        """Return whether `stop` is set, or too little time remains for two validations before `deadline`."""
        return self.stop.is_set() or time.monotonic() + 2 * self.validation_seconds >= deadline


def interpolate_deadline(deadline: float, fraction: float) -> float:
    """Return the time at which `fraction` of the time from now until `deadline` has passed."""
    now = time.monotonic()
    return now + fraction * (deadline - now)
