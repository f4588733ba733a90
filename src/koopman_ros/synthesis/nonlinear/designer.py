"""Creates a nonlinear MPC for a model."""

import numpy as np

from koopman_ros.control.nonlinear.controller import NonlinearMpcController
from koopman_ros.control.nonlinear.operating_region import OperatingRegion
from koopman_ros.control.nonlinear.predictor import Predictor
from koopman_ros.control.nonlinear.predictor_factory import create_predictor
from koopman_ros.control.task import TrackingTask
from koopman_ros.control.wiring import Wiring
from koopman_ros.data.dataset import Dataset
from koopman_ros.models.model import Model
from koopman_ros.models.rigid_body_dynamics import RigidBodyDynamics
from koopman_ros.models.sparse_dynamics import SparseDynamics
from koopman_ros.synthesis.nonlinear.sparse_fitting import find_read_states
from koopman_ros.synthesis.sensor_noise import is_model_exact
from koopman_ros.synthesis.windows import sample_windows

# The operating region extends the logged range by this fraction on each side.
REGION_MARGIN = 0.25
# The same for an equation model that is exact up to sensor noise.
EXACT_MODEL_MARGIN = 2.0
MAX_SMALL_ORDER = 16
SMALL_MODEL_HORIZON = 50  # [samples]
LARGE_MODEL_HORIZON = 25
SCALE_WINDOW_COUNT = 2000


def is_equation_model(model: Model) -> bool:
    """Return whether `model` is sparse or rigid-body: a short equation in the measured states."""
    return isinstance(model.dynamics, SparseDynamics | RigidBodyDynamics)


def create_nonlinear_mpc(
    model: Model,
    data: Dataset,
    periods: np.ndarray,
    wiring: Wiring,
    task: TrackingTask,
    horizon: int | None,
    offset_gain: float,
    ramps_reference: bool = False,
    is_confined: bool = False,
) -> NonlinearMpcController:
    """Create the controller.

    Args:
        model: A model of any kind, with the channels of `data`.
        data: The logs of the sensors and the inputs, with unwrapped angles.
        periods: The period of each state that is an angle, and otherwise 0, (states,).
        wiring: The channels and limits.
        task: The cost and the constraints.
        horizon: The number of planned samples. None selects it by the size of the model.
        offset_gain: The gain of the disturbance estimator.
        ramps_reference: Whether jumps of the reference become ramps at the logs' RMS speed.
        is_confined: Whether the operating region is the logged range, without a margin.
    """
    predictor = create_predictor(model)
    region = compute_operating_region(predictor, data, periods, is_confined)
    if horizon is None:
        is_small = is_equation_model(model) and predictor.order <= MAX_SMALL_ORDER
        horizon = SMALL_MODEL_HORIZON if is_small else LARGE_MODEL_HORIZON
    info = {"scores": {"order": predictor.order}, "notes": list(model.notes)}
    ramp_steps = None
    if ramps_reference:
        steps = np.diff(sample_windows(data, 2, SCALE_WINDOW_COUNT).states, axis=1)
        ramp_steps = np.sqrt(np.mean(steps**2, axis=(0, 1)))[task.tracked_indices]
    return NonlinearMpcController(wiring, predictor, task, region, horizon, offset_gain, info, ramp_steps)


def compute_operating_region(
    predictor: Predictor, data: Dataset, periods: np.ndarray, is_confined: bool = False
) -> OperatingRegion:
    """Return the region of `data`. It bounds the states on whose values the model depends."""
    model = predictor.model
    low = np.min([episode.states.min(axis=0) for episode in data.episodes], axis=0)
    high = np.max([episode.states.max(axis=0) for episode in data.episodes], axis=0)
    is_bounded = (high > low) & (periods == 0)
    is_bounded[model.normalizer.anchored_indices] = False
    margin = REGION_MARGIN
    if isinstance(model.dynamics, SparseDynamics):
        is_bounded &= find_read_states(model.dynamics)
    if is_confined:
        margin = 0.0
    elif is_equation_model(model) and is_model_exact(model, data):
        margin = EXACT_MODEL_MARGIN
    margins = np.where(is_bounded, margin * (high - low), np.inf)

    states, inputs = sample_windows(data, model.history + 2, SCALE_WINDOW_COUNT)
    anchors = states[:, -2]
    current = predictor.encode_history(states[:, 1:-1], inputs[:, :-2], anchors)
    following = predictor.encode_history(states[:, 2:], inputs[:, 1:-1], anchors)
    steps = np.sqrt(np.mean((following - current) ** 2, axis=0))
    steps = np.where(steps > 0, steps, 1.0)
    steadiest_index = (((following - current) / steps) ** 2)[:, : model.order].sum(axis=1).argmin()
    return OperatingRegion(
        bounds=np.array([low - margins, high + margins]),
        spans=np.where(high > low, high - low, 1.0),
        periods=periods,
        steady_sample=np.concatenate([anchors[steadiest_index], inputs[steadiest_index, -2]]),
        state_std=np.maximum(current.std(axis=0), steps),
        state_steps=steps,
    )
