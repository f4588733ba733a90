"""Selection of the Koopman candidates to train, from the size and the rank of the data."""

from dataclasses import replace
from functools import partial

from koopman_ros.training.core.splitting import SMALL_DATASET_ROW_COUNT
from koopman_ros.training.engine.learner import LearnerFactory
from koopman_ros.training.engine.problem import TrainingProblem
from koopman_ros.training.koopman.learner import KoopmanLearner
from koopman_ros.training.linear.arx import ArxModel
from koopman_ros.training.linear.candidate_config import CandidateConfig
from koopman_ros.training.networks.candidates import (
    LOW_RANK,
    apply_user_settings,
    compute_effective_rank,
    create_history_variants,
    create_regularized_variants,
    select_initial_model,
)
from koopman_ros.training.networks.distillation import DistillationSampler
from koopman_ros.training.networks.network_scaling import scale_network

MIN_DEFAULT_WIDTH = 96
LARGE_STUDENT_WIDTH = 128
MAX_DEFAULT_WIDTH = 256
DEFAULT_DEPTH = 4


def create_koopman_candidates(
    problem: TrainingProblem,
    arx_models: list[ArxModel],
    sampler: DistillationSampler,
    learner_class: type[KoopmanLearner] = KoopmanLearner,
) -> list[LearnerFactory]:
    """Create candidates that differ in history length and regularization, and that share `sampler`."""
    settings = problem.settings
    rank = compute_effective_rank(arx_models[0])
    is_large = sampler.teacher is not None and len(problem.rows) >= SMALL_DATASET_ROW_COUNT
    order = settings.order or max(64 if rank <= LOW_RANK else 96, min(rank + 48, 512))
    min_width = LARGE_STUDENT_WIDTH if is_large else MIN_DEFAULT_WIDTH
    is_reduced = rank < arx_models[0].component_count or order < rank
    config = CandidateConfig(
        arx_model=select_initial_model(arx_models, is_reduced),
        order=order,
        width=settings.width or max(min_width, min(order, MAX_DEFAULT_WIDTH)),
        depth=settings.depth or DEFAULT_DEPTH,
        weight_decay=0.1,
        is_compute_limited=is_large,
    )
    config = scale_network(problem, config)
    if sampler.teacher is None:
        variants = create_regularized_variants(problem, config, arx_models)
    else:  # a teacher supplies unlimited data, so little regularization is needed
        config = apply_user_settings(settings, replace(config, weight_decay=0.02))
        variants = create_history_variants(config, arx_models)
    return [partial(learner_class, problem, variant, sampler) for variant in variants]
