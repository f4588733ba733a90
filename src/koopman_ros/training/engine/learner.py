"""The interface between the trainer and an iterative fitting method."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from koopman_ros.models.dynamics import Dynamics
from koopman_ros.training.core.serialization import StateDict
from koopman_ros.training.engine.problem import TrainingProblem

# Fits the dynamics again on a problem with more rows, by a deadline in `time.monotonic()` seconds.
type RefitFunction = Callable[[TrainingProblem, float], Dynamics]


class Learner(ABC):
    """One candidate model and its optimizer. The trainer decides when it steps, validates and stops.

    Attributes:
        first_round_steps: The length of the first round. Each later round is three times as long.
        max_round_count: The limit on rounds when there is no time budget.
        selection_penalty: Multiplies the validation loss when candidates are compared.
        uses_all_time: Whether, given a deadline, to train in one round that lasts until then.
        is_concurrent: Whether it can step while other candidates do, each on its own thread. It must then
            share no mutable state with them, use no collective operation, and have the same round length.
    """

    first_round_steps: int = 300
    max_round_count: int = 5
    selection_penalty: float = 1.0
    uses_all_time: bool = False
    is_concurrent: bool = False

    @abstractmethod
    def step(self, progress: float) -> None:
        """Take one optimization step. `progress` runs from 0 to 1 in each round, for a schedule."""

    @abstractmethod
    def export(self) -> Dynamics:
        """Return the current dynamics. Later steps must not modify them."""

    @abstractmethod
    def state_dict(self) -> StateDict:
        """Return a copy of everything that `step` changes, random generators included, for a checkpoint."""

    @abstractmethod
    def load_state_dict(self, state: StateDict) -> None:
        """Restore the `state_dict` of a learner that the same factory created."""

    def get_hyperparameters(self) -> dict[str, float | str]:
        """Return the choices to record in `Model.settings` if this candidate is selected."""
        return {}

    def create_refit(self) -> RefitFunction | None:
        """Return a function that refits the current dynamics on all rows, if that needs no validation."""
        return None


type LearnerFactory = Callable[[], Learner]
