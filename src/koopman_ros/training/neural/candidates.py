"""Selection of the neural candidates to train, from the size and the rank of the data."""

from dataclasses import replace
from functools import partial

from koopman_ros.errors import KoopmanError
from koopman_ros.training.core.splitting import SMALL_DATASET_ROW_COUNT
from koopman_ros.training.engine.learner import LearnerFactory
from koopman_ros.training.engine.problem import TrainingProblem
from koopman_ros.training.linear.arx import ArxModel
from koopman_ros.training.linear.candidate_config import CandidateConfig
from koopman_ros.training.networks.candidates import (
    LOW_RANK,
    compute_effective_rank,
    create_history_variants,
    create_regularized_variants,
    select_initial_model,
)
from koopman_ros.training.networks.network_scaling import scale_network
from koopman_ros.training.neural.ensemble import EnsembleLearner
from koopman_ros.training.neural.gauss_newton import (
    MAX_PARAMETER_COUNT,
    GaussNewtonLearner,
    count_step_parameters,
)
from koopman_ros.training.neural.learner import NeuralLearner

COMPACT_WIDTH = 16
NARROW_WIDTH = 4
DEFAULT_WIDTH = 128
LARGE_WIDTH = 192  # for a large data set of high rank
DEFAULT_DEPTH = 3
MAX_ENSEMBLE_MEMBER_ORDER = 8
ENSEMBLE_MEMBER_WIDTH = 8
MAX_FAST_PARAMETER_COUNT = 700  # up to this size, a compact model trains as fast as a wide one
SELECTION_PENALTY = 1.5  # on the candidate type that is less likely to generalize


def create_neural_candidates(
    problem: TrainingProblem, arx_models: list[ArxModel], is_teacher: bool = False
) -> list[LearnerFactory]:
    """Create compact candidates for small data sets and systems, and wide ones otherwise.

    The candidate that a short round of training is most likely to suffice for comes first.

    Args:
        problem: The data and the settings.
        arx_models: The fitted ARX models, shortest history first.
        is_teacher: Whether the model is a teacher for distillation. A teacher has too little time for
            `LARGE_WIDTH`. It forecasts with the mean context, since a student could only memorize others.

    Raises:
        KoopmanError: If the setting `optimiser` is "gauss-newton" and the model is too large for it.
    """
    settings = problem.settings
    is_small_dataset = len(problem.rows) < SMALL_DATASET_ROW_COUNT
    rank = compute_effective_rank(arx_models[0])
    component_count = arx_models[0].component_count
    order = settings.order or select_order(rank, component_count, is_small_dataset)
    is_reduced = order < component_count
    wide_config = CandidateConfig(
        arx_model=select_initial_model(arx_models, is_reduced),
        order=order,
        width=settings.width
        or (DEFAULT_WIDTH if is_teacher or is_small_dataset or rank <= LOW_RANK else LARGE_WIDTH),
        depth=settings.depth or DEFAULT_DEPTH,
        weight_decay=0.1 if is_small_dataset else 0.04,
        is_compute_limited=is_teacher and not is_small_dataset,
    )
    compact_config = CandidateConfig(wide_config.arx_model, order, settings.width or COMPACT_WIDTH, depth=1)
    if not (is_small_dataset or is_reduced):  # then a compact model can use a longer history than a wide one
        compact_config = replace(compact_config, arx_model=select_initial_model(arx_models, tolerance=0.02))

    def create_wide_candidates(selection_penalty: float = 1.0) -> list[LearnerFactory]:
        config = replace(wide_config, selection_penalty=selection_penalty)
        config = config if is_teacher else scale_network(problem, config)
        variants = create_regularized_variants(problem, config, arx_models)
        return [partial(NeuralLearner, problem, variant, not is_teacher) for variant in variants]

    compact_candidates = _create_compact_candidates(problem, compact_config, arx_models)
    parameter_count = count_step_parameters(compact_config)
    supports_gauss_newton = parameter_count <= MAX_PARAMETER_COUNT and (settings.depth or 1) == 1
    if settings.optimiser == "gauss-newton":
        if not supports_gauss_newton:
            raise KoopmanError(
                f"optimiser 'gauss-newton' supports depth 1 and up to {MAX_PARAMETER_COUNT} parameters, "
                f"not depth {settings.depth or 1} and {parameter_count}; lower order or width, or unset depth"
            )
        return compact_candidates
    requires_gradient_descent = (
        settings.optimiser != "auto" or settings.continuous or not settings.least_squares_start
    )
    if requires_gradient_descent or not supports_gauss_newton:
        return create_wide_candidates()
    is_fast = parameter_count <= MAX_FAST_PARAMETER_COUNT
    if is_small_dataset and (is_fast or min(rank, order) < component_count):
        return compact_candidates
    if is_small_dataset:
        return create_wide_candidates() + compact_candidates
    if is_fast:
        if not (is_teacher or settings.width or settings.activation):
            # Fewer cubic units have fewer spurious terms, which would dominate beyond the logged amplitudes.
            narrow_config = replace(
                compact_config,
                width=NARROW_WIDTH,
                activation="cubic",
                selection_penalty=1 / SELECTION_PENALTY,
            )
            compact_candidates.append(partial(GaussNewtonLearner, problem, narrow_config))
        # A compact model is trained on longer windows and has fewer failure modes, so it is preferred.
        return create_wide_candidates(SELECTION_PENALTY) + compact_candidates
    return create_wide_candidates()


def select_order(rank: int, component_count: int, is_small_dataset: bool) -> int:
    """Return `rank` if the channels are redundant, and otherwise add about as many unmeasured coordinates."""
    if rank < component_count:
        return rank
    return min(2 * rank + (2 if is_small_dataset else 6), max(64, rank + 16))


def _create_compact_candidates(
    problem: TrainingProblem, config: CandidateConfig, arx_models: list[ArxModel]
) -> list[LearnerFactory]:
    """Create Gauss-Newton variants of `config`. For a small data set and order, the last is an ensemble."""
    settings = problem.settings
    first_activation, *other_activations = [settings.activation] if settings.activation else ["cubic", "silu"]
    variants = create_history_variants(replace(config, activation=first_activation), arx_models)
    variants += [replace(config, activation=activation) for activation in other_activations]
    is_small_dataset = len(problem.rows) < SMALL_DATASET_ROW_COUNT
    if not is_small_dataset or settings.order or config.order > MAX_ENSEMBLE_MEMBER_ORDER:
        return [partial(GaussNewtonLearner, problem, variant) for variant in variants]
    # A small validation set can favor a single model by chance, so that must beat the ensemble by a margin.
    single_models: list[LearnerFactory] = [
        partial(GaussNewtonLearner, problem, replace(variant, selection_penalty=SELECTION_PENALTY))
        for variant in variants[:-1]
    ]
    member_config = replace(variants[-1], width=settings.width or ENSEMBLE_MEMBER_WIDTH)
    return [*single_models, partial(EnsembleLearner, problem, member_config)]
