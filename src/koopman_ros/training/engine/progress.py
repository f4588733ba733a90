"""Progress reports for the caller of a training run."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

from koopman_ros.training.engine.time_budget import TimeBudget

REPORT_INTERVAL = 0.1  # [s] at least, except at the end of a round


@dataclass(frozen=True)
class Progress:
    """The argument of a `progress` callback. Losses are mean squared validation errors in normalized units.

    Attributes:
        stage: What is being trained, such as "teacher" or "koopman", and finally "done".
        step: The number of optimization steps so far.
        elapsed: The time so far [s].
        fraction: The completed fraction of the budget or, without one, of the current round.
        validation: The latest loss.
        best: The lowest loss.
    """

    stage: str
    step: int
    elapsed: float
    fraction: float
    validation: float
    best: float


type ProgressCallback = Callable[[Progress], None]


class ProgressReporter:
    """Calls `callback`, if there is one, at a limited rate."""

    def __init__(self, callback: ProgressCallback | None, budget: TimeBudget) -> None:
        self._callback = callback
        self._budget = budget
        self._last_report_time = -math.inf

    def report_progress(
        self, stage: str, step: int, round_progress: float, loss: float, best_loss: float
    ) -> None:
        """Report the state after `step`, where `round_progress` of the current round is complete."""
        now = time.monotonic()
        is_due = now - self._last_report_time > REPORT_INTERVAL or round_progress >= 1
        if self._callback is None or not is_due:
            return
        self._last_report_time = now
        elapsed = now - self._budget.start_time
        fraction = min(elapsed / self._budget.seconds, 1.0) if self._budget.seconds else round_progress
        self._callback(Progress(stage, step, elapsed, fraction, loss, best_loss))
