"""The interface of a model kind. It is in this package because every kind starts from the ARX baseline."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import ClassVar

from koopman_ros.training.core.markov import OneStepModel
from koopman_ros.training.engine.learner import LearnerFactory
from koopman_ros.training.engine.model_selection import BestCandidate
from koopman_ros.training.engine.problem import TrainingProblem
from koopman_ros.training.engine.trainer import Trainer
from koopman_ros.training.linear.arx import ArxModel


@dataclass(frozen=True)
class FitContext:
    """What is known before an estimator starts.

    Attributes:
        problem: The data, the settings and the validation set.
        arx_models: The best ridge regression for each history length, shortest first.
        baseline: The linear model.
        trainer: Runs learners, and holds the time budget.
        markov_model: A closed-form model from one row, if that row is a Markov state.
    """

    problem: TrainingProblem
    arx_models: list[ArxModel]
    baseline: BestCandidate
    trainer: Trainer
    markov_model: OneStepModel | None = None


class Estimator(ABC):
    """One model kind: which candidates to train. Register a subclass in `ESTIMATORS`.

    Attributes:
        is_baseline: Whether the linear baseline itself is the result, so that `order` applies to it.
    """

    is_baseline: ClassVar[bool] = False

    @abstractmethod
    def create_candidates(self, context: FitContext, best: BestCandidate) -> list[LearnerFactory]:
        """Return a factory for each learner to try. `best` is the initial candidate."""

    def create_initial_candidate(self, context: FitContext) -> BestCandidate:
        """Return the result if no learner improves on it. By default this is the linear baseline."""
        return replace(context.baseline, curve=[])

    def uses_symmetry(self, problem: TrainingProblem) -> bool:
        """Return whether to search for a mirror symmetry, which then becomes `problem.symmetry`."""
        return False

    def configure_threads(self) -> AbstractContextManager[None]:
        """Return a context manager that sets a library's thread count for the run, and restores it."""
        return nullcontext()

    def fit(self, context: FitContext) -> BestCandidate:
        """Train the candidates, and return the one with the lowest validation loss."""
        best = self.create_initial_candidate(context)
        factories = self.create_candidates(context, best)
        context.trainer.train_candidates(context.problem.settings.kind, factories, context.problem, best)
        return best
