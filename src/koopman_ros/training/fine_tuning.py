"""Fine-tuning a trained model on new data."""

import time
from dataclasses import replace
from functools import partial
from threading import Event
from typing import Any

import numpy as np

from koopman_ros.data.dataset import Dataset
from koopman_ros.errors import KoopmanError, format_names
from koopman_ros.io.files import PathLike
from koopman_ros.models.dynamics import Dynamics
from koopman_ros.models.least_squares_updates import create_updates
from koopman_ros.models.lifted_dynamics import LiftedDynamics
from koopman_ros.models.model import Model
from koopman_ros.models.transformed_dynamics import TransformedDynamics, get_inner_dynamics
from koopman_ros.numerics.indexing import select_evenly_spaced
from koopman_ros.training.core.settings import TrainSettings
from koopman_ros.training.core.splitting import DataSplit
from koopman_ros.training.core.windows import EpisodeArray
from koopman_ros.training.engine.checkpoint import Checkpoint
from koopman_ros.training.engine.model_selection import BestCandidate
from koopman_ros.training.engine.problem import TrainingProblem
from koopman_ros.training.engine.progress import ProgressCallback
from koopman_ros.training.engine.settings_loading import TrainConfig, load_train_settings
from koopman_ros.training.linear.arx import ArxModel
from koopman_ros.training.linear.arx_search import fit_arx_models, select_shortest_history
from koopman_ros.training.linear.candidate_config import CandidateConfig
from koopman_ros.training.linear.estimator_base import FitContext
from koopman_ros.training.linear.least_squares import fit_least_squares_candidate
from koopman_ros.training.linear.modal import compute_modal_form
from koopman_ros.training.model_assembly import MAX_STORED_SCORE, assemble_model
from koopman_ros.training.session import FitResult, TrainingSession, run_session
from koopman_ros.training.structure.feature_space import FeatureSpace

# The settings that may differ from the model's. Of these, only `horizon` defaults to the model's value.
RUN_SETTINGS = (
    "budget",
    "seed",
    "steps",
    "batch",
    "threads",
    "device",
    "learning_rate",
    "validation",
    "horizon",
)
UPDATE_WINDOW_COUNT = 400  # for the least-squares updates
UPDATE_BATCH_SIZE = 50
STEP_SCALES = (1.0, 0.1)  # one gradient learner for each
MAX_ROUND_COUNT = 4


def fine_tune(
    model: Model,
    data: Dataset,
    budget: float | None = None,
    seed: int | None = None,
    *,
    config: TrainConfig | None = None,
    progress: ProgressCallback | None = None,
    stop: Event | None = None,
    checkpoint: PathLike | Checkpoint | None = None,
    **options: Any,
) -> Model:
    """Continue training `model` on `data`, by least squares and then by gradient descent.

    Args:
        model: The model to start from, which is not modified.
        data: New episodes with the model's channels and dt, from `read_like`.
        budget: A wall-clock limit [s] on the whole call.
        seed: Of every random choice, 0 by default.
        config: Settings of the run, as a YAML file or a mapping. The model's architecture cannot change.
        progress: Receives a `Progress` about ten times a second.
        stop: Setting it ends training with the best model so far, as does Ctrl-C.
        checkpoint: A file from which the same call resumes after a kill. It is removed on return.
        **options: Settings that override `config`.

    Returns:
        A model of the same kind, shape and normalization, which is no worse than `model` on the held-out
        part of `data`. Its scores, prediction intervals, novelty detector and spectrum are those of `data`.

    Raises:
        KoopmanError: If `data` or a setting does not match the model.
    """
    model.check_data(data)
    if get_inner_dynamics(model.dynamics).networks is None:
        raise KoopmanError(
            f"dynamics of type '{model.dynamics.type_tag}' cannot be fine-tuned; train a new model"
        )
    settings = _merge_settings(model, load_train_settings(config, budget=budget, seed=seed, **options))
    return run_session(partial(_fit_model, model), data, settings, progress, stop, checkpoint, model)


def _fit_model(model: Model, session: TrainingSession) -> FitResult:
    _check_constant_channels(model, session.split.training)
    context = _fit_baseline(model, session, session.split)
    problem = context.problem
    initial_nmse = problem.validation.compute_nmse(problem.validation.forecast(model.dynamics))
    dynamics = model.dynamics
    if isinstance(dynamics, TransformedDynamics):
        space = FeatureSpace(dynamics.coordinates, model.normalizer, dynamics.feature_normalizer)
        inner_model = replace(model, dynamics=dynamics.inner, normalizer=dynamics.feature_normalizer)
        inner_context = _fit_baseline(inner_model, session, space.transform_split(session.split))
        best = space.wrap_candidate(_tune_dynamics(inner_model, inner_context), inner_context.problem)
    else:
        best = _tune_dynamics(model, context)

    weighting = model.settings.get("weighting", "equal")
    # With the old schema, the new model serves on the same topics.
    tuned = assemble_model(session, model.schema, problem, best, context, weighting)
    note = f"Fine-tuned from a model whose NMSE on those rows was {initial_nmse:.4g}."
    scores = tuned.scores | {"nmse_before": min(initial_nmse, MAX_STORED_SCORE)}
    return FitResult(replace(tuned, notes=[tuned.notes[0], note, *tuned.notes[1:]], scores=scores))


def _fit_baseline(model: Model, session: TrainingSession, split: DataSplit) -> FitContext:
    """Fit the linear model of `split`, with the normalizer and the history of `model`."""
    trainer = session.trainer
    budget = trainer.budget
    problem = TrainingProblem.from_split(session.settings, split, model.normalizer, session.process_group)

    def fit_arx_model() -> ArxModel:
        history = model.dynamics.encoder_history
        return select_shortest_history(
            fit_arx_models(split, problem.validation, history, 0.2 * (budget.seconds or np.inf))
        )

    arx_model = trainer.coordinator.compute_on_rank_zero(fit_arx_model)
    with budget.measure_least_squares():
        baseline = fit_least_squares_candidate(
            problem, arx_model, model.order if session.estimator.is_baseline else None
        )
    return FitContext(problem, [arx_model], baseline, trainer)


def _tune_dynamics(model: Model, context: FitContext) -> BestCandidate:
    trainer = context.trainer
    budget = trainer.budget
    problem = context.problem
    validation = problem.validation
    (arx_model,) = context.arx_models
    updated_dynamics = trainer.coordinator.compute_on_rank_zero(
        lambda: _update_by_least_squares(model, problem, arx_model, budget.compute_deadline(0.3))
    )
    candidates = [
        BestCandidate(dynamics, validation.score(dynamics))
        for dynamics in (model.dynamics, *updated_dynamics)
    ]
    best = min(candidates, key=lambda candidate: candidate.loss)
    if _has_hidden_layers(model.dynamics):
        from koopman_ros.training.networks.fine_tuning_learner import FineTuningLearner  # imports torch

        config = CandidateConfig(arx_model, model.order, width=0, depth=0, weight_decay=0.1)
        factories = [
            partial(FineTuningLearner, problem, config, best.dynamics, scale) for scale in STEP_SCALES
        ]
        trainer.train_candidates("fine-tuning", factories, problem, best, max_round_count=MAX_ROUND_COUNT)
    best.hyperparameters = None  # the model's own remain valid
    return best


def _merge_settings(model: Model, requested: TrainSettings) -> TrainSettings:
    """Return the model's settings with the requested `RUN_SETTINGS`. Raise if any other differs."""
    model_settings = {
        name: value for name, value in model.settings.items() if name in TrainSettings.model_fields
    }
    model_settings |= {"kind": model.kind, "optimiser": "auto"}
    if model.kind == "neural":
        model_settings["relift"] = None  # it is selected again
    overrides = requested.model_dump(exclude_unset=True)
    for name, value in overrides.items():
        if name not in RUN_SETTINGS and value not in (model_settings.get(name), "auto", None):
            raise KoopmanError(f"fine-tuning keeps the model's '{name}'; omit it, or train a new model")
    inherited = {
        name: value for name, value in model_settings.items() if name not in RUN_SETTINGS or name == "horizon"
    }
    return TrainSettings.load(
        inherited, {name: value for name, value in overrides.items() if name in RUN_SETTINGS}
    )


def _check_constant_channels(model: Model, rows: EpisodeArray) -> None:
    """Raise if a channel varies in `rows` that the model ignores, because it was constant in training."""
    is_varying = np.concatenate(
        [np.ptp(values, axis=0) > 1e-9 * np.abs(values).max(axis=0) for values in (rows.states, rows.inputs)]
    )
    is_ignored = np.concatenate([model.normalizer.scale, model.normalizer.input_scale]) == 0
    channel_names = [*model.state_names, *model.input_names]
    if names := [channel_names[index] for index in np.flatnonzero(is_varying & is_ignored)]:
        raise KoopmanError(
            f"{format_names(names)} was constant in training, so the model ignores them; train a new model"
        )


def _has_hidden_layers(dynamics: Dynamics) -> bool:
    return dynamics.networks is not None and dynamics.networks.has_hidden_layers


def _update_by_least_squares(
    model: Model, problem: TrainingProblem, arx_model: ArxModel, deadline: float
) -> list[Dynamics]:
    """Return the dynamics with each of their linear maps updated and, if they are linear, a new fit."""
    rows = problem.rows
    settings = problem.settings
    steps = min(settings.relift or problem.horizon, problem.horizon)
    updates = [
        update
        for update in create_updates(model.dynamics, model.normalizer)
        if update.trained_dynamics.type_tag == model.dynamics.type_tag  # the model keeps its shape
    ]
    indices = rows.find_window_indices(model.history, steps)
    indices = np.random.default_rng(0).permutation(
        indices[select_evenly_spaced(len(indices), UPDATE_WINDOW_COUNT)]
    )
    for batch in np.array_split(indices, -(-len(indices) // UPDATE_BATCH_SIZE)):
        for update in updates:
            update.add_windows(*rows.get_windows(batch + steps, model.history + steps, 0))
        if time.monotonic() > deadline:
            break
    candidates = [update.solve_dynamics() for update in updates]
    if _has_hidden_layers(model.dynamics):
        return candidates
    if isinstance(model.dynamics, LiftedDynamics):
        return [*candidates, compute_modal_form(arx_model, model.order, settings.is_stable)]
    return [
        *candidates,
        fit_least_squares_candidate(problem, arx_model, model.order, settings.continuous).dynamics,
    ]
