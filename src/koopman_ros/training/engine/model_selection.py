"""Tracking the best of several candidates by validation loss."""

import math
from dataclasses import dataclass, field

from koopman_ros.models.dynamics import Dynamics
from koopman_ros.training.core.serialization import StateDict
from koopman_ros.training.core.validation import ValidationSet
from koopman_ros.training.engine.learner import Learner, RefitFunction


@dataclass
class BestCandidate:
    """The dynamics with the lowest validation loss so far.

    Attributes:
        dynamics: Those dynamics.
        loss: Their validation loss, times their selection penalty.
        hyperparameters: Those of the learner that exported them, or None for a closed-form fit.
        refit: Refits them on all rows, if that is possible.
        curve: The learning curve, as (step, validation loss), over all candidates.
    """

    dynamics: Dynamics
    loss: float
    hyperparameters: dict[str, float | str] | None = None
    refit: RefitFunction | None = None
    curve: list[tuple[int, float]] = field(default_factory=list)

    def replace_with(self, other: "BestCandidate") -> None:
        """Take over all fields of `other`."""
        vars(self).update(vars(other))


@dataclass
class CandidateRun:
    """One learner and the results of its rounds."""

    learner: Learner
    loss: float = math.inf  # its best, times its selection penalty
    round_count: int = 0
    seconds_per_step: float = 0.0
    is_improving: bool = True


class ModelSelection:
    """The candidates of one training stage.

    Args:
        stage_name: The name in progress reports.
        validation: The forecasts on which candidates are scored.
        best: The result to beat, which is updated in place.
        is_resumable: Whether checkpoints are written.
    """

    def __init__(
        self, stage_name: str, validation: ValidationSet, best: BestCandidate, is_resumable: bool
    ) -> None:
        self.stage_name = stage_name
        self.validation = validation
        self.best = best
        self.runs: list[CandidateRun] = []
        self._is_resumable = is_resumable
        self._best_run_index: int | None = None
        self._best_learner_state: StateDict | None = None  # from which a resumed run recreates `best.refit`

    def record_validation(self, run: CandidateRun, dynamics: Dynamics, loss: float, step: int) -> None:
        """Record the validation `loss` of the `dynamics` that `run` exported at `step`."""
        learner = run.learner
        best = self.best
        penalized_loss = loss * learner.selection_penalty
        run.loss = min(run.loss, penalized_loss)
        if penalized_loss < best.loss:
            best.dynamics = dynamics
            best.loss = penalized_loss
            best.hyperparameters = learner.get_hyperparameters()
            best.refit = learner.create_refit()
            self._best_run_index = self.runs.index(run)
            self._best_learner_state = learner.state_dict() if best.refit and self._is_resumable else None
        if loss < math.inf:
            best.curve.append((step, loss))

    def get_result(self) -> StateDict:
        """Return what a resumed run needs to skip this stage."""
        return {
            "run_index": self._best_run_index,
            "learner": self._best_learner_state,
            "dynamics": self.best.dynamics,
            "loss": self.best.loss,
            "curve": list(self.best.curve),
        }

    def restore_result(self, result: StateDict) -> None:
        """Invert `get_result`. It may overwrite the state of the best run's learner."""
        best = self.best
        best.loss = result["loss"]
        best.curve = list(result["curve"])
        self._best_run_index = result["run_index"]
        self._best_learner_state = result["learner"]
        if self._best_run_index is None:
            return
        learner = self.runs[self._best_run_index].learner
        best.dynamics = result["dynamics"]
        best.hyperparameters = learner.get_hyperparameters()
        best.refit = None
        if self._best_learner_state is not None:
            learner.load_state_dict(self._best_learner_state)
            best.refit = learner.create_refit()

    def state_dict(self) -> StateDict:
        """Return what a resumed run needs to continue this stage. The journal holds the finished rounds."""
        runs = [{"learner": run.learner.state_dict(), "loss": run.loss} for run in self.runs]
        return {"result": self.get_result(), "runs": runs}

    def load_state_dict(self, state: StateDict) -> None:
        """Invert `state_dict`, once the same learners have been created."""
        self.restore_result(state["result"])
        for run, run_state in zip(self.runs, state["runs"], strict=True):
            run.learner.load_state_dict(run_state["learner"])
            run.loss = run_state["loss"]
