"""The width of a network under the setting `max_latency`."""

from dataclasses import replace

from koopman_ros.errors import KoopmanError
from koopman_ros.training.engine.problem import TrainingProblem
from koopman_ros.training.linear.candidate_config import CandidateConfig

SIZE_MULTIPLE = 16  # of the widths that are tried, which fills the vector registers
# Multiply-adds a second of the forecast kernel on an AVX2 core, at its least efficient sizes. A lifted model
# evaluates many steps at once, and a recurrent one must read its weights again for each.
LIFTED_OPERATION_RATE = 18e9
RECURRENT_OPERATION_RATE = 11e9


def scale_network(problem: TrainingProblem, config: CandidateConfig) -> CandidateConfig:
    """Return `config` with the largest width up to its own that `max_latency` allows, or with the user's.

    Raises:
        KoopmanError: If even the smallest network exceeds `max_latency`.
    """
    settings = problem.settings
    if settings.max_latency is None:
        return config
    for width in range(config.width, 0, -SIZE_MULTIPLE):
        scaled = replace(config, width=settings.width or width)
        latency = estimate_latency(problem, scaled)
        if latency <= settings.max_latency:
            return scaled
    raise KoopmanError(
        f"max_latency is {settings.max_latency:g} s, but a forecast of order {scaled.order} and width "
        f"{scaled.width} takes about {latency:.2g} s; raise it, or lower 'order', 'width' or 'horizon'"
    )


def estimate_latency(problem: TrainingProblem, config: CandidateConfig) -> float:
    """Estimate the time [s] of one forecast over the horizon, from an upper bound on its multiply-adds."""
    state_count = problem.rows.states.shape[1]
    input_count = problem.rows.inputs.shape[1]

    def count_operations(input_size: int, depth: int, output_size: int) -> int:
        hidden_count = (input_size + (depth - 1) * config.width + output_size) * config.width
        return input_size * output_size + hidden_count

    history = config.arx_model.history
    encoder_count = count_operations(history * (state_count + input_count), 2, config.order)
    if problem.settings.kind == "neural":
        stage_count = 4 if problem.settings.continuous else 1
        transition_count = stage_count * count_operations(
            config.order + input_count, config.depth, config.order
        )
        decoder_count = count_operations(config.order, 1, state_count)
        rate = RECURRENT_OPERATION_RATE
    else:
        transition_count = count_operations(history * input_count, 2, config.order)
        decoder_count = count_operations(config.order, config.depth, state_count)
        rate = LIFTED_OPERATION_RATE if problem.settings.kind == "koopman" else RECURRENT_OPERATION_RATE
    return (encoder_count + problem.horizon * (transition_count + decoder_count)) / rate
