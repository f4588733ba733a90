"""Identifies a `SparseDynamics` model from logs, by regression of each state's change over one sample.

Where sensor noise hides that change, the change and the factors are averaged over several samples. This is
the integral form of the same equation, in which the noise of the inner samples cancels.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from koopman_ros.data.dataset import Dataset
from koopman_ros.models.model import Model
from koopman_ros.models.normalizer import Normalizer
from koopman_ros.models.sparse_dynamics import (
    IDENTITY,
    SINE,
    TANH,
    Factors,
    SparseDynamics,
    Terms,
    evaluate_factors,
)
from koopman_ros.synthesis.nonlinear.angles import ANGLE_PERIODS, FULL_TURN, FULL_TURN_IN_DEGREES
from koopman_ros.synthesis.nonlinear.term_selection import select_terms
from koopman_ros.synthesis.sensor_noise import estimate_sensor_noise, is_model_exact
from koopman_ros.synthesis.windows import compute_forecast_errors, regress_affine, sample_windows

SPARSE_KIND = "sparse"
MAX_CHANNEL_COUNT = 32  # of states and inputs; the fit's time grows with the third power of this number
MAX_ROW_COUNT = 8000
HISTORY_ERROR_RATIO = 0.4  # a longer history must reduce the error to this; averaging white noise gives 0.5
MECHANICAL_PASS_COUNT = 3  # of the term selection
AVERAGED_STEP_COUNTS = (1, 2, 4, 8, 16)
MIN_SIGNAL_TO_NOISE = 5.0  # of a state's RMS change over the averaged steps
MIN_POSITION_CORRELATION = 0.9  # of a position's change with another state, its velocity
SATURATION_GAINS = (1.0, 2.0, 4.0)  # per standard deviation of the argument
MIN_SATURATION_CORRELATION = 0.6  # of the argument with the state's change
MAX_ANGLE_STEP = 1.0  # [rad] RMS per sample; a channel that changes faster gets no sine
MIN_DEGREES_STD = 15.0  # a channel that varies more also gets the sines of an angle in degrees
MIN_ANGLE_EFFECT = 4.0  # the factor by which an angle's sines must reduce some state's squared residual
ANGLE_RESIDUAL_TOLERANCE = 1.5  # the factor by which enforcing periodicity may increase it
NEGLIGIBLE_RESIDUAL = 1e-3  # of the variance of a state's change


class Structure(NamedTuple):
    """The form of a sparse model.

    Attributes:
        history: The number of rows that the model reads.
        is_mechanical: Whether the terms suit linked rigid bodies: they are at most quadratic in velocities
            and inputs, have sines of sums of positions, and act at the middle of a step. That needs far fewer
            terms than a first-order step, if the motion within a sample is large.
    """

    history: int = 1
    is_mechanical: bool = False


STRUCTURES = (Structure(), Structure(is_mechanical=True), Structure(history=2), Structure(history=4))


class _Regression(NamedTuple):
    """Consecutive steps from each of the sampled rows. `get_first_step` drops their axis."""

    points: np.ndarray  # [z, u], (steps, rows, order + inputs)
    increments: np.ndarray  # (steps, rows, states)

    def get_first_step(self) -> "_Regression":
        return _Regression(self.points[0], self.increments[0])


class _Fit(NamedTuple):
    model: Model
    residuals: np.ndarray  # (rows, states)
    step_counts: np.ndarray  # (states,), over which each residual is averaged


def fit_sparse_model(data: Dataset, periods: np.ndarray, detects_angles: bool = True) -> Model:
    """Fit a sparse model, and select its structure.

    Args:
        data: The logs, with unwrapped angles.
        periods: The period of each state that is known to be an angle, and otherwise 0, (states,).
        detects_angles: Whether to search for further angles.

    Returns:
        The model. Its `settings["periods"]` includes the detected angles.
    """
    best = _fit_terms(data, periods, STRUCTURES[0])
    for structure in STRUCTURES[1:]:
        if is_model_exact(best.model, data):
            break
        if structure.is_mechanical or _is_residual_predictable(best, data, structure.history):
            fit = _fit_terms(data, periods, structure)
            error = compute_forecast_errors(fit.model, data).mean()
            ratio = 1.0 if structure.is_mechanical else HISTORY_ERROR_RATIO
            if error < ratio * compute_forecast_errors(best.model, data).mean():
                best = fit
    return (_enforce_periodicity(best, data, periods) if detects_angles else best).model


def fit_structure(data: Dataset, periods: np.ndarray, structure: Structure) -> Model:
    """Fit a sparse model of `structure`. The other arguments are those of `fit_sparse_model`."""
    return _fit_terms(data, periods, structure).model


def get_structure(model: Model) -> Structure:
    """Return the structure of a sparse model."""
    assert isinstance(model.dynamics, SparseDynamics)
    return Structure(model.history, model.dynamics.uses_midpoint)


def find_read_states(dynamics: SparseDynamics) -> np.ndarray:
    """Return the mask (states,) of the states on whose value, not only on whose change, a term depends."""
    directions = dynamics.factors.directions[: dynamics.history * dynamics.state_count]
    return directions.reshape(dynamics.history, dynamics.state_count, -1).sum(axis=0).any(axis=1)


def _fit_terms(
    data: Dataset, periods: np.ndarray, structure: Structure, ignored_states: Sequence[int] = ()
) -> _Fit:
    """Select the terms of each state. They read only the changes of `ignored_states`, not their values."""
    normalizer = fit_unanchored_normalizer(data)
    step_counts = _select_step_counts(data)
    regression = _build_regression(data, normalizer, structure.history, step_counts.max())
    points, increments = regression
    if structure.is_mechanical:
        points[..., : len(periods)] += increments / 2
    factors = _create_factors(regression.get_first_step(), normalizer, periods, structure, ignored_states)
    step_values = evaluate_factors(factors, points)
    values = {count: np.ascontiguousarray(step_values[:count].mean(axis=0).T) for count in set(step_counts)}
    is_unbounded = (factors.activations == IDENTITY) & factors.directions.any(axis=0)
    degree = 2 if structure.is_mechanical else 3
    pass_count = MECHANICAL_PASS_COUNT if structure.is_mechanical else 1
    fits = [
        select_terms(values[count], is_unbounded, increments[:count, :, index].mean(0), degree, pass_count)
        for index, count in enumerate(step_counts)
    ]

    products = [product for fit in fits for product in fit.products]
    used_indices = np.unique([0, *(index for product in products for index in product)])
    factor_indices = np.zeros((len(products), max([1, *map(len, products)])), np.int64)
    for row, product in zip(factor_indices, products, strict=True):
        row[: len(product)] = np.searchsorted(used_indices, product)
    terms = Terms(
        factor_indices,
        np.repeat(np.arange(len(fits)), [len(fit.products) for fit in fits]),
        np.concatenate([fit.coefficients for fit in fits]),
    )
    used_factors = Factors(*(np.ascontiguousarray(array[..., used_indices]) for array in factors))
    dynamics = SparseDynamics(used_factors, terms, len(fits), structure.history, structure.is_mechanical)
    model = Model(SPARSE_KIND, data.schema, normalizer, dynamics, {"periods": periods.tolist()})
    return _Fit(model, np.column_stack([fit.residual for fit in fits]), step_counts)


def fit_unanchored_normalizer(data: Dataset) -> Normalizer:
    """Return a normalizer without anchors, since the terms themselves express the model's symmetries."""
    states, inputs = (values[:, 0] for values in sample_windows(data, 1, MAX_ROW_COUNT))
    std = states.std(axis=0) * (np.ptp(states, axis=0) > 0)
    return Normalizer(
        mean=states.mean(axis=0),
        scale=std,
        std=std,
        input_mean=inputs.mean(axis=0),
        input_scale=inputs.std(axis=0) * (np.ptp(inputs, axis=0) > 0),
        drifting_indices=np.empty(0, int),
        angle_indices=np.empty(0, int),
        angle_periods=np.empty(0),
        quaternion_indices=np.empty((0, 4), int),
        reference_quaternions=np.empty((0, 4)),
    )


def _select_step_counts(data: Dataset) -> np.ndarray:
    """Return the number of steps (states,) over which each state's change exceeds its sensor noise."""
    max_count = max(max(map(len, data.episodes)) // 4, 1)
    counts = np.array([count for count in AVERAGED_STEP_COUNTS if count <= max_count])
    states = sample_windows(data, counts[-1] + 1, MAX_ROW_COUNT // 4).states
    mean_squares = np.mean((states[:, counts] - states[:, :1]) ** 2, axis=0)
    is_sufficient = mean_squares >= 2 * (MIN_SIGNAL_TO_NOISE * estimate_sensor_noise(data)) ** 2
    is_sufficient[-1] = True
    return counts[is_sufficient.argmax(axis=0)]


def _build_regression(data: Dataset, normalizer: Normalizer, history: int, step_count: int) -> _Regression:
    """Return the regression for `history` rows. Its rows are the same for every history."""
    max_history = STRUCTURES[-1].history
    states, inputs = sample_windows(data, max_history + step_count, MAX_ROW_COUNT)
    points = []
    for end in range(max_history, max_history + step_count):
        z = normalizer.normalize_history(states[:, end - history : end], inputs[:, end - history : end - 1])
        points.append(np.hstack([z, normalizer.normalize_inputs(inputs[:, end - 1])]))
    increments = np.diff(states[:, max_history - 1 :].swapaxes(0, 1), axis=0)
    return _Regression(np.array(points), increments * normalizer.inverse_scale)


def _create_factors(
    regression: _Regression,
    normalizer: Normalizer,
    periods: np.ndarray,
    structure: Structure,
    ignored_states: Sequence[int],
) -> Factors:
    """Return the constant, the variables, the sine and cosine of each state, and saturations."""
    points, increments = regression
    state_count = len(periods)
    history = structure.history
    identity = np.eye(points.shape[1])
    newest = identity[(history - 1) * state_count : history * state_count]
    inputs = identity[history * state_count :]
    is_used = ~np.isin(np.arange(state_count), ignored_states)
    # Earlier states enter as differences, which do not depend on the origin.
    differences = (identity[state_count:] - identity[:-state_count])[: (history - 1) * state_count]
    variables = np.vstack([newest[is_used & (periods == 0)], inputs, differences])
    variables = variables[np.ptp(points @ variables.T, axis=0) > 0]
    variables /= (points @ variables.T).std(axis=0)[:, None]

    rows = [(0 * identity[0], 1.0, IDENTITY), *((variable, 0.0, IDENTITY) for variable in variables)]
    frequencies = FULL_TURN / np.where(periods > 0, periods, FULL_TURN)
    angle_scales = frequencies * normalizer.scale
    is_angle = is_used & (angle_scales > 0) & (angle_scales * increments.std(axis=0) < MAX_ANGLE_STEP)
    if structure.is_mechanical:
        is_angle &= _find_positions(regression) | (periods > 0)
    single = np.eye(state_count)[is_angle]
    multiples = single  # of each state, in the argument of a sine
    if structure.is_mechanical:
        multiples = np.vstack([single, 2 * single, single[:-1] + single[1:], single[:-1] - single[1:]])
    may_be_degrees = is_used & (periods == 0) & (normalizer.scale > MIN_DEGREES_STD)
    degree_frequencies = FULL_TURN / FULL_TURN_IN_DEGREES * np.eye(state_count)[may_be_degrees]
    for argument in np.vstack([multiples * frequencies, degree_frequencies]):
        direction = (argument * normalizer.scale) @ newest
        rows += [(direction, argument @ normalizer.mean + shift, SINE) for shift in (0, np.pi / 2)]

    # An actuator with a rate limit saturates a linear function of its command and its own state.
    for index in np.flatnonzero(is_used & (periods == 0) & (increments.std(axis=0) > 0)):
        rows += _create_saturations(points, increments[:, index], newest[index], inputs)
    directions, offsets, activations = zip(*rows, strict=True)
    return Factors(np.transpose(directions), np.array(offsets), np.array(activations, np.int64))


def _find_positions(regression: _Regression) -> np.ndarray:
    """Return the mask (states,) of the states whose change is proportional to a state, given one row."""
    points, increments = regression
    states = points[:, : increments.shape[1]]
    covariances = np.abs((states - states.mean(axis=0)).T @ increments) / len(states)
    return (
        covariances > MIN_POSITION_CORRELATION * np.outer(states.std(axis=0), increments.std(axis=0))
    ).any(axis=0)


def _create_saturations(
    points: np.ndarray, increments: np.ndarray, state: np.ndarray, inputs: np.ndarray
) -> list[tuple[np.ndarray, float, int]]:
    """Return tanh factors of the best linear predictor from `state` and one of `inputs`, if it is good."""
    for command in inputs:
        variables = np.array([state, command])
        regressors = np.column_stack([points @ variables.T, np.ones(len(points))])
        weights = np.linalg.lstsq(regressors, increments, rcond=None)[0]
        prediction_std = (regressors @ weights).std()
        if prediction_std > MIN_SATURATION_CORRELATION * increments.std():
            weights /= prediction_std
            return [(gain * weights[:2] @ variables, gain * weights[2], TANH) for gain in SATURATION_GAINS]
    return []


def _is_residual_predictable(fit: _Fit, data: Dataset, history: int) -> bool:
    """Return whether `history` rows explain more of a state's residual than white sensor noise would."""
    points = _build_regression(data, fit.model.normalizer, history, fit.step_counts.max()).points
    for count in set(fit.step_counts):
        residuals = fit.residuals[:, fit.step_counts == count]
        remainders = regress_affine(points[:count].mean(axis=0), residuals).residuals
        if (remainders.var(axis=0) < HISTORY_ERROR_RATIO * residuals.var(axis=0)).any():
            return True
    return False


def _enforce_periodicity(fit: _Fit, data: Dataset, periods: np.ndarray) -> _Fit:
    """Declare a state an angle if it spans a turn, its sines matter, and they alone describe its effect."""
    structure = get_structure(fit.model)
    dynamics = fit.model.dynamics
    assert isinstance(dynamics, SparseDynamics)
    sines = dynamics.factors.directions[:, dynamics.factors.activations == SINE]
    spans = np.ptp(sample_windows(data, 1, MAX_ROW_COUNT).states[:, 0], axis=0)
    has_sine = sines[dynamics.newest_indices].any(axis=1)
    is_candidate = (has_sine & (periods == 0))[:, None] & (spans[:, None] > ANGLE_PERIODS)
    increments = _build_regression(data, fit.model.normalizer, 1, 1).increments[0]
    negligible_variance = NEGLIGIBLE_RESIDUAL * increments.var(axis=0)
    for index, period_index in np.argwhere(is_candidate):
        floor = negligible_variance + fit.residuals.var(axis=0)
        trial_periods = np.where(np.arange(len(periods)) == index, ANGLE_PERIODS[period_index], periods)
        periodic = _fit_terms(data, trial_periods, structure)
        if (periodic.residuals.var(axis=0) > ANGLE_RESIDUAL_TOLERANCE * floor).any():
            continue
        without_state = _fit_terms(data, periods, structure, [int(index)])
        if (without_state.residuals.var(axis=0) > MIN_ANGLE_EFFECT * floor).any():
            fit = periodic
            periods = trial_periods
    return fit
