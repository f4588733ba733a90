"""One round of training: one learning-rate schedule, with validation and checkpoints."""

import math
import signal
import time
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from threading import Event

from koopman_ros.numerics.thread_pool import map_in_parallel
from koopman_ros.training.core.process_group import ProcessGroup
from koopman_ros.training.core.serialization import StateDict, register_record
from koopman_ros.training.engine.checkpoint import Checkpoint
from koopman_ros.training.engine.model_selection import CandidateRun, ModelSelection
from koopman_ros.training.engine.progress import ProgressReporter
from koopman_ros.training.engine.signals import set_event_on_signal
from koopman_ros.training.engine.time_budget import TimeBudget

ROUND_GROWTH = 3  # the length of a round over that of the previous one
IMPROVEMENT_RATIO = 0.97  # a round improves if it brings the loss below this fraction of the previous best
VALIDATIONS_PER_ROUND = 6


@dataclass
class _RoundState:
    """Times are seconds since the start of the run, so that they remain valid in another process."""

    start_seconds: float
    end_seconds: float
    planned_step_count: float  # infinite if only the time ends the round
    initial_losses: list[float]  # each candidate's best before this round
    latest_loss: float
    validation_count: int
    step_count: int = 0
    progress: float = 0.0


@register_record
@dataclass(frozen=True)
class _RoundResult:
    """The journal entry of a finished round."""

    losses: list[float]  # of each candidate
    initial_losses: list[float]
    seconds_per_step: float
    best_loss: float
    total_step_count: int


class RoundRunner:
    """Runs rounds in lockstep on all ranks.

    Args:
        fixed_step_count: The length of every round, or None for rounds of growing length.
        budget: The clock.
        process_group: The ranks.
        checkpoint: Stores the state periodically, and on SIGTERM.
        reporter: Receives the progress after each step.

    Attributes:
        step_count: The number of steps of all learners so far.
    """

    def __init__(
        self,
        fixed_step_count: int | None,
        budget: TimeBudget,
        process_group: ProcessGroup,
        checkpoint: Checkpoint,
        reporter: ProgressReporter,
    ) -> None:
        self.fixed_step_count = fixed_step_count
        self.checkpoint = checkpoint
        self.step_count = 0
        self._budget = budget
        self._process_group = process_group
        self._reporter = reporter

    def run_round(
        self, selection: ModelSelection, runs: Sequence[CandidateRun], deadline: float, may_extend: bool
    ) -> None:
        """Train `runs` for one round, or replay that round's result from the journal.

        Args:
            selection: Receives the validation results.
            runs: One candidate, or concurrent ones that step side by side. They are updated in place.
            deadline: The latest end of the round, as a `time.monotonic()` value.
            may_extend: Continue until `deadline` if no further round would fit before it.
        """

        def compute_result() -> _RoundResult:
            state = self._resume_round(selection) or self._plan_round(
                runs, deadline, may_extend, selection.best.loss
            )
            self._run_steps(selection, runs, state)
            return _RoundResult(
                losses=[run.loss for run in runs],
                initial_losses=state.initial_losses,
                seconds_per_step=(self._budget.elapsed_seconds - state.start_seconds) / state.step_count,
                best_loss=selection.best.loss,
                total_step_count=self.step_count,
            )

        result = self.checkpoint.journal.replay_or_compute(compute_result)
        for run, loss, initial_loss in zip(runs, result.losses, result.initial_losses, strict=True):
            run.loss = loss
            run.seconds_per_step = result.seconds_per_step / len(runs)
            run.is_improving = loss < IMPROVEMENT_RATIO * initial_loss
            run.round_count += 1
        selection.best.loss = result.best_loss
        self.step_count = result.total_step_count

    def _plan_round(
        self, runs: Sequence[CandidateRun], deadline: float, may_extend: bool, best_loss: float
    ) -> _RoundState:
        run = runs[0]
        step_count = self.fixed_step_count or run.learner.first_round_steps * ROUND_GROWTH**run.round_count
        seconds_for_two_rounds = (1 + ROUND_GROWTH) * step_count * run.seconds_per_step
        if run.learner.uses_all_time:
            seconds_for_two_rounds = math.inf
        is_last_round = may_extend and seconds_for_two_rounds > deadline - time.monotonic()
        return _RoundState(
            start_seconds=self._budget.elapsed_seconds,
            end_seconds=deadline - self._budget.start_time,
            planned_step_count=math.inf
            if self._process_group.all_reduce_max(is_last_round)[0]
            else step_count,
            initial_losses=[run.loss for run in runs],
            latest_loss=best_loss,
            # The first round skips its early validations, where a candidate could only win by chance.
            validation_count=0 if run.round_count else VALIDATIONS_PER_ROUND // 2,
        )

    def _run_steps(self, selection: ModelSelection, runs: Sequence[CandidateRun], state: _RoundState) -> None:
        terminated = Event()
        with set_event_on_signal(signal.SIGTERM, terminated) if self.checkpoint.path else nullcontext():
            while state.progress < 1:
                list(map_in_parallel(lambda run: run.learner.step(state.progress), runs))
                state.step_count += 1
                self.step_count += len(runs)
                state.progress, is_checkpoint_due, is_terminated = self._process_group.all_reduce_max(
                    self._compute_progress(state),
                    time.monotonic() >= self.checkpoint.next_write_time,
                    terminated.is_set(),
                )
                if int(state.progress * VALIDATIONS_PER_ROUND) > state.validation_count:
                    self._validate_candidates(selection, runs, state)
                if is_terminated or (is_checkpoint_due and state.progress < 1):
                    self.checkpoint.write(
                        lambda: self._get_round_state(selection, state), self._budget.elapsed_seconds
                    )
                if is_terminated:
                    terminated.set()
                    self._process_group.barrier()  # torchrun kills the other ranks once one has exited
                    break
                self._report_step(selection, state)
        if terminated.is_set():
            signal.raise_signal(signal.SIGTERM)
            raise SystemExit(128 + signal.SIGTERM)  # a container's first process ignores the signal

    def _compute_progress(self, state: _RoundState) -> float:
        """Return the larger of the round's completed fractions of steps and of time, or 1 after `stop`."""
        budget = self._budget
        duration = max(state.end_seconds - state.start_seconds - 2 * budget.validation_seconds, 1e-9)
        time_fraction = (budget.elapsed_seconds - state.start_seconds) / duration
        return min(1.0, max(state.step_count / state.planned_step_count, time_fraction, budget.stop.is_set()))

    def _validate_candidates(
        self, selection: ModelSelection, runs: Sequence[CandidateRun], state: _RoundState
    ) -> None:
        start_time = time.monotonic()
        state.validation_count = int(state.progress * VALIDATIONS_PER_ROUND)
        for run in runs:
            dynamics = run.learner.export()
            (state.latest_loss,) = self._process_group.all_reduce_max(selection.validation.score(dynamics))
            selection.record_validation(run, dynamics, state.latest_loss, self.step_count)
        self._budget.validation_seconds = time.monotonic() - start_time

    def _report_step(self, selection: ModelSelection, state: _RoundState) -> None:
        best_loss = selection.best.loss
        loss = state.latest_loss if state.latest_loss < math.inf else best_loss
        self._reporter.report_progress(selection.stage_name, self.step_count, state.progress, loss, best_loss)

    def _get_round_state(self, selection: ModelSelection, state: _RoundState) -> StateDict:
        return {"selection": selection.state_dict(), "round": asdict(state), "step_count": self.step_count}

    def _resume_round(self, selection: ModelSelection) -> _RoundState | None:
        """Restore the interrupted round, which is the first that the journal lacks."""
        saved = self.checkpoint.pop_round_state()
        if saved is None:
            return None
        selection.load_state_dict(saved["selection"])
        self.step_count = saved["step_count"]
        return _RoundState(**saved["round"])
