"""The estimator of the model kind "linear"."""

from koopman_ros.training.engine.learner import LearnerFactory
from koopman_ros.training.engine.model_selection import BestCandidate
from koopman_ros.training.linear.estimator_base import Estimator, FitContext


class LinearEstimator(Estimator):
    """Returns the least-squares baseline, which needs no iterative training."""

    is_baseline = True

    def create_candidates(self, context: FitContext, best: BestCandidate) -> list[LearnerFactory]:
        """Return no candidates."""
        return []
