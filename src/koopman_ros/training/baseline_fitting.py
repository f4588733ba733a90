"""The first stage of `train`: the normalizer, and the ARX models in its coordinates."""

import math
from dataclasses import dataclass, replace

from koopman_ros.models.normalizer import Normalizer
from koopman_ros.training.core.normalization import create_drift_normalizer, fit_normalizer
from koopman_ros.training.core.serialization import register_record
from koopman_ros.training.core.settings import Stability
from koopman_ros.training.core.validation import ValidationSet
from koopman_ros.training.engine.trainer import NEGLIGIBLE_LOSS
from koopman_ros.training.linear.arx import ArxModel
from koopman_ros.training.linear.arx_search import RIDGES, fit_arx_models, select_shortest_history
from koopman_ros.training.linear.translation_invariance import is_translation_invariant
from koopman_ros.training.session import TrainingSession

DRIFT_TOLERANCE = 1.02  # drifting coordinates are chosen unless their NMSE is larger by more than this factor
UNSTABLE_LOSS_RATIO = 0.5  # unstable modes are kept if they reduce the loss to less than this fraction


@register_record
@dataclass(frozen=True)
class BaselineFit:
    """A normalizer, its weighting, and the best ARX model for each history length."""

    normalizer: Normalizer
    weighting: str
    arx_models: list[ArxModel]


def fit_baseline(session: TrainingSession) -> BaselineFit:
    """Fit ARX models in fixed coordinates and, if channels drift, in relative ones. Return the better."""
    settings = session.settings
    split = session.split
    normalizer, weighting = fit_normalizer(session.data, split.training, settings.weighting)
    if split.all_rows:  # errors are measured against the standard deviation of all rows that a refit uses
        normalizer = replace(normalizer, std=split.all_rows.states.std(axis=0) * (normalizer.std > 0))
    max_seconds = (settings.budget or math.inf) * (0.6 if session.estimator.is_baseline else 0.2)
    # The smallest ridge can rely on directions that a controller's abrupt inputs would excite strongly.
    ridges = RIDGES[1:] if settings.for_control else RIDGES

    def compute_nmse(validation: ValidationSet, arx_models: list[ArxModel]) -> float:
        arx_model = select_shortest_history(arx_models)
        dynamics = arx_model.realize(None, resolve_stability(settings.stable, arx_model, validation))
        return validation.compute_nmse(validation.forecast(dynamics))

    drift_normalizer = None
    if weighting == "equal":
        drift_normalizer = create_drift_normalizer(normalizer, split.training, split.horizon)
    fixed_validation = ValidationSet(split, normalizer, settings.relift)
    if drift_normalizer and not is_translation_invariant(fixed_validation, drift_normalizer.drifting_indices):
        drift_normalizer = None
    if drift_normalizer:
        max_seconds /= 2
    fixed_models = fit_arx_models(split, fixed_validation, settings.history, max_seconds, ridges)
    if drift_normalizer and select_shortest_history(fixed_models).loss >= NEGLIGIBLE_LOSS:
        fixed_nmse = compute_nmse(fixed_validation, fixed_models)
        drift_validation = ValidationSet(split, drift_normalizer, settings.relift)
        drift_models = fit_arx_models(split, drift_validation, settings.history, max_seconds, ridges)
        if compute_nmse(drift_validation, drift_models) <= DRIFT_TOLERANCE * fixed_nmse:
            return BaselineFit(drift_normalizer, weighting, drift_models)
    return BaselineFit(normalizer, weighting, fixed_models)


def resolve_stability(stable: Stability, arx_model: ArxModel, validation: ValidationSet) -> bool:
    """Decide whether eigenvalues are kept within the unit circle.

    Args:
        stable: The user's setting.
        arx_model: The selected ARX model.
        validation: The forecasts on which its two realizations are compared.

    Returns:
        `stable` if it is a boolean. For "auto", True unless unstable modes reduce the validation loss to
        less than `UNSTABLE_LOSS_RATIO` times the stable realization's.
    """
    if stable != "auto":
        return stable
    stable_loss = validation.score(arx_model.realize(None, stable=True))
    required_loss = UNSTABLE_LOSS_RATIO * stable_loss
    # `arx_model.loss` is the loss without stabilization, so most data sets need no second realization.
    if stable_loss < NEGLIGIBLE_LOSS or arx_model.loss > required_loss:
        return True
    return validation.score(arx_model.realize(None, stable=False)) >= required_loss
