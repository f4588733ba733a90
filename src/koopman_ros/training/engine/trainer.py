"""Allocating rounds of training among candidates, with early stopping."""

import math
from collections.abc import Iterable

from koopman_ros.training.core.process_group import ProcessGroup
from koopman_ros.training.engine.checkpoint import Checkpoint
from koopman_ros.training.engine.coordinator import Coordinator
from koopman_ros.training.engine.learner import LearnerFactory
from koopman_ros.training.engine.model_selection import BestCandidate, CandidateRun, ModelSelection
from koopman_ros.training.engine.problem import TrainingProblem
from koopman_ros.training.engine.progress import ProgressCallback, ProgressReporter
from koopman_ros.training.engine.round_runner import RoundRunner
from koopman_ros.training.engine.time_budget import TimeBudget, interpolate_deadline

NEGLIGIBLE_LOSS = 1e-11  # single precision cannot improve on it
# A candidate is not created with less time left than these seconds and validations together.
MIN_CANDIDATE_SECONDS = 0.2
MIN_CANDIDATE_VALIDATIONS = 4
PROBE_ROUND_COUNT = 3


class Trainer:
    """Gives each candidate a first round, and trains the best in longer rounds while it improves.

    Args:
        budget: The clock.
        process_group: The ranks.
        checkpoint: The run's checkpoint and journal.
        fixed_step_count: Train each candidate for one round of this length, if given.
        progress: Receives progress reports.

    Attributes:
        coordinator: For decisions that depend on the clock.
    """

    def __init__(
        self,
        budget: TimeBudget,
        process_group: ProcessGroup,
        checkpoint: Checkpoint,
        fixed_step_count: int | None = None,
        progress: ProgressCallback | None = None,
    ) -> None:
        self.budget = budget
        self.coordinator = Coordinator(process_group, checkpoint.journal)
        self._reporter = ProgressReporter(progress, budget)
        self._runner = RoundRunner(fixed_step_count, budget, process_group, checkpoint, self._reporter)

    def train_candidates(
        self,
        stage_name: str,
        factories: Iterable[LearnerFactory],
        problem: TrainingProblem,
        best: BestCandidate,
        deadline: float = math.inf,
        max_round_count: float = math.inf,
        is_probe: bool = False,
    ) -> None:
        """Train the candidates, and update `best` whenever one has a lower validation loss.

        Args:
            stage_name: The name in progress reports.
            factories: One for each candidate, in the order in which to try them.
            problem: Supplies the validation set.
            best: The result to beat, which is updated in place.
            deadline: An end before the budget's, as a `time.monotonic()` value.
            max_round_count: A further limit on rounds when there is no deadline.
            is_probe: Whether to stop after `PROBE_ROUND_COUNT` rounds or, without a deadline, after one.
        """
        budget = self.budget
        end_seconds, best.loss = self.coordinator.compute_on_rank_zero(
            lambda: (min(deadline, budget.deadline) - budget.start_time, best.loss)
        )
        deadline = budget.start_time + end_seconds
        is_resumable = self._runner.checkpoint.path is not None
        selection = ModelSelection(stage_name, problem.validation, best, is_resumable)
        self._run_first_rounds(selection, list(factories), deadline)
        if selection.runs and not self._runner.fixed_step_count:
            run = self._select_run(selection, deadline)
            round_limit = (
                min(max_round_count, run.learner.max_round_count) if deadline == math.inf else math.inf
            )
            if is_probe:
                round_limit = 1 if deadline == math.inf else PROBE_ROUND_COUNT
            while (
                run.is_improving and self._can_continue(selection, deadline) and run.round_count < round_limit
            ):
                self._runner.run_round(selection, [run], deadline, may_extend=True)

        journal = self.coordinator.journal
        was_finished_earlier = journal.is_replaying
        result = journal.replay_or_compute(selection.get_result)
        if was_finished_earlier:
            selection.restore_result(result)

    def report_completion(self, loss: float) -> None:
        """Send the final progress report, with the saved model's validation `loss`."""
        self._reporter.report_progress("done", self._runner.step_count, 1.0, loss, loss)

    def _run_first_rounds(
        self, selection: ModelSelection, factories: list[LearnerFactory], deadline: float
    ) -> None:
        """Give each candidate its first round, which consecutive concurrent ones share."""

        def run_group(group: list[CandidateRun]) -> None:
            # Together, the first rounds of several candidates may take half of the time.
            is_only_candidate = len(factories) == 1
            fraction = 1 if is_only_candidate else len(group) / (2 * len(factories) - len(selection.runs))
            selection.runs += group
            self._runner.run_round(
                selection, group, interpolate_deadline(deadline, fraction), is_only_candidate
            )

        group: list[CandidateRun] = []
        for create_learner in factories:
            margin = MIN_CANDIDATE_SECONDS + MIN_CANDIDATE_VALIDATIONS * self.budget.validation_seconds
            if not self._can_continue(selection, deadline - margin * (1 + len(group))):
                break
            run = CandidateRun(create_learner())
            if run.learner.is_concurrent:
                group.append(run)
                continue
            if group:
                run_group(group)
                group = []
            run_group([run])
        if group:
            run_group(group)

    def _select_run(self, selection: ModelSelection, deadline: float) -> CandidateRun:
        """Return the candidate to train further.

        Optimizers converge at different rates. So if a learner of another class is within a factor of two
        of the best, both get a second round first.
        """
        first, *others = sorted(selection.runs, key=lambda run: run.loss)
        alternatives = [
            run
            for run in others
            if type(run.learner) is not type(first.learner) and run.loss < 2 * first.loss
        ]
        if not alternatives or selection.best.loss < NEGLIGIBLE_LOSS:
            return first
        finalists = (first, alternatives[0])
        for run, fraction in zip(finalists, (1 / 3, 1 / 2), strict=True):
            if not self.coordinator.is_true_on_any_rank(self.budget.is_past_deadline(deadline)):
                self._runner.run_round(
                    selection, [run], interpolate_deadline(deadline, fraction), may_extend=False
                )
        return min(finalists, key=lambda run: run.loss)

    def _can_continue(self, selection: ModelSelection, deadline: float) -> bool:
        is_late = self.coordinator.is_true_on_any_rank(self.budget.is_past_deadline(deadline))
        return not is_late and selection.best.loss >= NEGLIGIBLE_LOSS
