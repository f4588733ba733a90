"""Training a model from a data set."""

import math
from dataclasses import replace
from threading import Event
from typing import Any

from koopman_ros.data.dataset import Dataset, check_dataset
from koopman_ros.errors import KoopmanError
from koopman_ros.io.files import PathLike
from koopman_ros.models.model import Model
from koopman_ros.models.normalizer import Normalizer
from koopman_ros.training.baseline_fitting import fit_baseline, resolve_stability
from koopman_ros.training.core.markov import Projection
from koopman_ros.training.core.windows import EpisodeArray
from koopman_ros.training.engine.checkpoint import Checkpoint
from koopman_ros.training.engine.model_selection import BestCandidate
from koopman_ros.training.engine.problem import Symmetry, TrainingProblem
from koopman_ros.training.engine.progress import ProgressCallback
from koopman_ros.training.engine.settings_loading import TrainConfig, load_train_settings
from koopman_ros.training.history_selection import limit_history
from koopman_ros.training.linear.arx import ArxModel
from koopman_ros.training.linear.arx_search import fit_arx_models, select_shortest_history
from koopman_ros.training.linear.estimator_base import FitContext
from koopman_ros.training.linear.least_squares import fit_least_squares_candidate
from koopman_ros.training.linear.symmetry import find_reflection
from koopman_ros.training.model_assembly import assemble_model
from koopman_ros.training.session import FitResult, TrainingSession, run_session
from koopman_ros.training.structure.detection import Structure, find_structure
from koopman_ros.training.structure.feature_space import FeatureSpace

MAX_CHANNEL_COUNT = 4096
MIN_SYMMETRY_BUDGET = 6.0  # [s]; with less, networks cannot exhaust even the unaugmented data
REFIT_BUDGET_FRACTION = 0.12  # reserved where a small data set is refitted on all rows


def train(
    data: Dataset,
    kind: str | None = None,
    order: int | None = None,
    budget: float | None = None,
    seed: int | None = None,
    *,
    config: TrainConfig | None = None,
    progress: ProgressCallback | None = None,
    stop: Event | None = None,
    checkpoint: PathLike | Checkpoint | None = None,
    **options: Any,
) -> Model:
    """Fit a forecasting model to `data`.

    Under torchrun every rank calls this, with its shard of the data or with all, and gets the same model.

    Args:
        data: The episodes, from `read` or `Dataset.from_arrays`.
        kind: "koopman" (the default), "bilinear", "neural", "linear", or another registered kind.
        order: The size of the latent state. By default it is chosen from the data.
        budget: A wall-clock limit [s] on the whole call. Without one, training stops early once the
            validation loss no longer improves, and the same `seed` gives the same model.
        seed: Of every random choice, 0 by default.
        config: Further settings, as a YAML file or a mapping.
        progress: Receives a `Progress` about ten times a second.
        stop: Setting it ends training with the best model so far, as does Ctrl-C.
        checkpoint: A file from which the same call resumes after a kill. It is removed on return.
        **options: Settings that override `config`.

    Returns:
        The model with the lowest validation loss, with its prediction intervals and spectrum.

    Raises:
        KoopmanError: If a setting is invalid, or the data is insufficient.
    """
    settings = load_train_settings(config, kind=kind, order=order, budget=budget, seed=seed, **options)
    check_dataset(data)
    channel_count = len(data.state_names) + len(data.input_names)
    if channel_count > MAX_CHANNEL_COUNT:
        raise KoopmanError(
            f"the data has {channel_count} channels; select at most {MAX_CHANNEL_COUNT} for training"
        )
    return run_session(_fit_model, data, settings, progress, stop, checkpoint)


def _fit_model(session: TrainingSession) -> FitResult:
    settings = session.settings
    estimator = session.estimator
    budget = session.trainer.budget
    coordinator = session.trainer.coordinator
    split = session.split
    refit_rows = split.all_rows if settings.refit else None
    if refit_rows:
        budget.reserve(REFIT_BUDGET_FRACTION * (settings.budget or 0))

    baseline_fit = coordinator.compute_on_rank_zero(lambda: fit_baseline(session))
    problem = TrainingProblem.from_split(settings, split, baseline_fit.normalizer, session.process_group)
    baseline_context = _create_fit_context(session, problem, baseline_fit.arx_models)
    structure = find_structure(
        settings, session.data.schema, split, problem.normalizer, not estimator.is_baseline
    )
    if structure is None:
        problem, best = _fit_estimator(session, baseline_context)
    else:
        problem, best = _fit_estimator_on_features(session, structure, problem.normalizer)
    model = assemble_model(
        session, session.data.schema, problem, best, baseline_context, baseline_fit.weighting
    )
    resolved_settings = (
        structure.to_settings(model.state_names) if structure else {"angles": [], "pose": False}
    )
    notes = model.notes + (structure.describe_parts(model.state_names) if structure else [])
    model = replace(model, settings=model.settings | resolved_settings, notes=notes)

    latest_refit_start = budget.fit_deadline - 3 * budget.least_squares_seconds
    if not refit_rows or coordinator.is_true_on_any_rank(budget.is_past_deadline(latest_refit_start)):
        return FitResult(model)
    return FitResult(
        _refit_model(model, problem, refit_rows, best, baseline_context, budget.fit_deadline), model
    )


def _create_fit_context(
    session: TrainingSession, problem: TrainingProblem, arx_models: list[ArxModel]
) -> FitContext:
    """Resolve the setting `stable`, and realize the linear model."""
    settings = problem.settings
    trainer = session.trainer
    arx_model = select_shortest_history(arx_models)
    with trainer.budget.measure_least_squares():
        stable = trainer.coordinator.compute_on_rank_zero(
            lambda: resolve_stability(settings.stable, arx_model, problem.validation)
        )
        problem = replace(problem, settings=settings.model_copy(update={"stable": stable}))
        order = settings.order if session.estimator.is_baseline else None
        return FitContext(
            problem, arx_models, fit_least_squares_candidate(problem, arx_model, order), trainer
        )


def _fit_estimator(
    session: TrainingSession, context: FitContext, project_rows: Projection | None = None
) -> tuple[TrainingProblem, BestCandidate]:
    problem = replace(context.problem, symmetry=_find_symmetry(session, context.problem, context.arx_models))
    context = replace(context, problem=problem)
    return problem, session.estimator.fit(
        context if session.estimator.is_baseline else limit_history(context, project_rows)
    )


def _fit_estimator_on_features(
    session: TrainingSession, structure: Structure, normalizer: Normalizer
) -> tuple[TrainingProblem, BestCandidate]:
    """Like `_fit_estimator`, in the coordinates of `structure`. Both results are in terms of the states."""
    space = FeatureSpace.from_structure(structure, normalizer, session.split)
    split = space.transform_split(session.split)
    history = split.max_history if session.settings.history else None
    settings = session.settings.model_copy(update={"history": history})
    problem = TrainingProblem.from_split(settings, split, space.feature_normalizer, session.process_group)
    max_seconds = 0.2 * (settings.budget or math.inf)
    arx_models = session.trainer.coordinator.compute_on_rank_zero(
        lambda: fit_arx_models(split, problem.validation, history, max_seconds)
    )
    problem, best = _fit_estimator(
        session, _create_fit_context(session, problem, arx_models), space.project_features
    )
    return space.restore_problem(problem, session.split), space.wrap_candidate(best, problem)


def _find_symmetry(
    session: TrainingSession, problem: TrainingProblem, arx_models: list[ArxModel]
) -> Symmetry | None:
    if not (session.settings.mirror and session.estimator.uses_symmetry(problem)):
        return None
    budget = session.trainer.budget
    coordinator = session.trainer.coordinator
    if (budget.seconds or math.inf) < MIN_SYMMETRY_BUDGET:
        return None
    arx_model = arx_models[:2][-1]  # a longer history would also fit the log's particular inputs
    return coordinator.compute_on_rank_zero(
        lambda: find_reflection(problem.rows, problem.normalizer, arx_model, budget.compute_deadline(0.05))
    )


def _refit_model(
    model: Model,
    problem: TrainingProblem,
    all_rows: EpisodeArray,
    best: BestCandidate,
    baseline_context: FitContext,
    deadline: float,
) -> Model:
    """Refit `model` and its baseline on `all_rows`, with the hyperparameters that validation selected."""
    if model.baseline:
        assert baseline_context.baseline.refit
        linear = baseline_context.baseline.refit(baseline_context.problem.replace_rows(all_rows), deadline)
        model = replace(model, baseline=replace(model.baseline, dynamics=linear))
    if best.refit is None:
        return model
    dynamics = best.refit(problem.replace_rows(all_rows), deadline)
    if not problem.validation.score(dynamics) <= problem.validation.score(best.dynamics):
        return model
    note = "Then refitted on all rows; the scores are those before the refit."
    return replace(model, dynamics=dynamics, notes=[model.notes[0], note, *model.notes[1:]])
