"""The data of a trained model, which the file format and the exporters read."""

from dataclasses import dataclass, field
from typing import Self

import numpy as np

from koopman_ros.data.schema import ChannelSchema, HasSchema
from koopman_ros.models.dynamics import Dynamics
from koopman_ros.models.normalizer import Normalizer
from koopman_ros.models.novelty import NoveltyDetector
from koopman_ros.models.prediction_intervals import PredictionIntervals
from koopman_ros.models.spectrum import Spectrum
from koopman_ros.type_aliases import JsonObject


@dataclass(frozen=True, eq=False, repr=False)
class ModelParts(HasSchema):
    """The fields of a `Model`, in a base class so that the modules that `Model` calls need not import it.

    Attributes:
        kind: The name of the estimator that trained the model, such as "koopman".
        schema: The channels and the sample period.
        normalizer: The map between the data's units and the coordinates of `dynamics`.
        dynamics: The latent dynamics.
        settings: The training settings, with those that training selected.
        scores: The errors on the validation data.
        notes: Messages that describe what training selected and detected.
        baseline: The linear model of the same data; None for a linear model.
        prediction_intervals: The calibration that `Model.band` uses.
        novelty_detector: The out-of-distribution tests; None if the log was too short to fit them.
        stored_spectrum: The result of `Model.spectrum`.
    """

    kind: str
    schema: ChannelSchema
    normalizer: Normalizer
    dynamics: Dynamics
    settings: JsonObject = field(default_factory=dict)
    scores: JsonObject = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    baseline: Self | None = None
    prediction_intervals: PredictionIntervals | None = None
    novelty_detector: NoveltyDetector | None = None
    stored_spectrum: Spectrum | None = None

    @property
    def order(self) -> int:
        """The dimension of the latent state."""
        return self.dynamics.order

    @property
    def history(self) -> int:
        """The number of rows of states that a forecast reads."""
        return self.dynamics.history

    @property
    def state_std(self) -> np.ndarray:
        """The standard deviation of each state in training, shape (states,)."""
        return self.normalizer.std

    @property
    def relift_steps(self) -> int | None:
        """The number of steps after which a forecast is encoded again; None if it never is."""
        return self.settings.get("relift")
