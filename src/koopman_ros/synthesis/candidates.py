"""The models of one design of LQR or MPC, and the controller on each of them."""

from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from koopman_ros.control.model_lift import check_model_is_linear
from koopman_ros.control.tracking import TrackingController
from koopman_ros.data.dataset import Dataset
from koopman_ros.errors import KoopmanError
from koopman_ros.models.model import Model
from koopman_ros.models.rollout import forecast_states
from koopman_ros.synthesis.designer import DesignRequest
from koopman_ros.synthesis.linear.designer import design_linear_controller
from koopman_ros.synthesis.linear.lift_fitters import (
    check_model_sensors,
    drop_unmeasured_channels,
    train_control_model,
)
from koopman_ros.synthesis.linear.settings import LinearSettings
from koopman_ros.synthesis.linear.task import build_tracking_task, create_linear_wiring
from koopman_ros.synthesis.model_training import train_plant_model
from koopman_ros.synthesis.nonlinear.angles import FULL_TURN, find_angle_periods, unwrap_angles
from koopman_ros.synthesis.nonlinear.designer import create_nonlinear_mpc
from koopman_ros.synthesis.nonlinear.rigid_body_fitting import (
    RIGID_BODY_KIND,
    find_joints,
    fit_rigid_body_model,
    refit_rigid_body_model,
)
from koopman_ros.synthesis.nonlinear.sparse_fitting import (
    MAX_CHANNEL_COUNT,
    SPARSE_KIND,
    Structure,
    fit_sparse_model,
    fit_structure,
    get_structure,
)
from koopman_ros.synthesis.sensor_noise import estimate_sensor_noise, is_model_exact
from koopman_ros.synthesis.settings import find_channel_indices
from koopman_ros.synthesis.verification.plant_models import PlantModel, fit_plant_models, get_mean_error
from koopman_ros.synthesis.windows import compute_forecast_errors, sample_windows

IMPULSE_STEPS = 3
IMPULSE_WINDOW_COUNT = 50
LINEAR_ERROR_RATIO = 0.5  # linear models stand for the plant if their relative error is below this
RIGID_BODY_ERROR_RATIO = 0.3  # the further structures of a sparse model rarely gain more than this


class Detuning(NamedTuple):
    """Changes that make a loop slower, so that it tolerates more delay or model error."""

    damping: float = 0.0  # this multiple of `CandidateFactory.impulse_costs` is added to the rate weights
    offset_factor: float = 1.0  # on the default gain of the disturbance estimator
    is_confined: bool = False  # whether nonlinear MPC keeps the states within their logged range


NO_DETUNING = Detuning()


class CandidateFactory:
    """Fits each kind of model at most once, and designs a controller on a model.

    Attributes:
        wiring: The channels and limits.
        task: The cost and the constraints.
        data: The logs of the sensors and the inputs, with unwrapped angles.
        can_fit_equation_model: Whether the logs have few enough channels for a sparse or rigid-body model.
    """

    def __init__(self, request: DesignRequest[LinearSettings]) -> None:
        settings = request.settings
        self.wiring = create_linear_wiring(request.data, settings)
        self.task = build_tracking_task(self.wiring, settings)
        if request.model:
            check_model_sensors(request.model, self.wiring)
            if settings.kind == "lqr":
                check_model_is_linear(request.model)
        self._request = request
        self._logged_data = drop_unmeasured_channels(request.data, self.wiring.sensor_names)
        self._known_periods = find_angle_periods(self._logged_data)
        for pattern in settings.angles or []:
            indices = find_channel_indices(pattern, self._logged_data.state_names, "angles")
            self._known_periods[indices] = np.where(
                self._known_periods[indices], self._known_periods[indices], FULL_TURN
            )
        self.data = unwrap_angles(self._logged_data, self._known_periods)
        self.can_fit_equation_model = len(self.data.state_names + self.data.input_names) <= MAX_CHANNEL_COUNT
        self._joints = find_joints(self.data) if self.can_fit_equation_model else None
        self._models: dict[str, Model] = {}

    @cached_property
    def equation_model(self) -> Model:
        """The rigid-body model if it forecasts much better than the simplest sparse one, else the sparse."""
        if self._joints is not None and self._joints.shape[1] > 1:
            model = self.get_model(RIGID_BODY_KIND)
            sparse_error = self.compute_error(fit_structure(self.data, self._known_periods, Structure()))
            if self.compute_error(model) < RIGID_BODY_ERROR_RATIO * sparse_error:
                return model
        return self.get_model(SPARSE_KIND)

    @cached_property
    def periods(self) -> np.ndarray:
        """The period of each state that is an angle, and otherwise 0, (states,)."""
        if not self.can_fit_equation_model:
            return self._known_periods
        return np.array(self.equation_model.settings["periods"])

    @cached_property
    def noise_std(self) -> np.ndarray:
        """The standard deviation of the sensor noise, (states,)."""
        return estimate_sensor_noise(self.data, self.equation_model if self.can_fit_equation_model else None)

    @cached_property
    def has_exact_model(self) -> bool:
        """Whether the equation model is exact up to sensor noise, so that no other kind can be better."""
        return self.can_fit_equation_model and is_model_exact(self.equation_model, self.data)

    @cached_property
    def plant_models(self) -> list[PlantModel]:
        """The equation models or the linear models of the halves of the logs, whichever forecast better."""
        settings = {"kind": "linear", "for_control": True, "seed": self._request.settings.seed}

        def fit_linear_model(data: Dataset) -> Model:
            return train_plant_model(data, settings)

        def refit_equation_model(data: Dataset) -> Model:
            if self.equation_model.kind == RIGID_BODY_KIND:
                return refit_rigid_body_model(data, self.equation_model)
            return fit_structure(data, self.periods, get_structure(self.equation_model))

        if not self.can_fit_equation_model:
            return fit_plant_models(self.data, fit_linear_model)
        refitted = fit_plant_models(self.data, refit_equation_model)
        if self.has_exact_model:
            return refitted
        linear = fit_plant_models(self.data, fit_linear_model)
        return linear if get_mean_error(linear) < LINEAR_ERROR_RATIO * get_mean_error(refitted) else refitted

    @cached_property
    def impulse_costs(self) -> np.ndarray:
        """The states' cost over `IMPULSE_STEPS` samples after a unit impulse of each input, (inputs,)."""
        model = self.plant_models[0].model
        states, inputs = sample_windows(self.data, model.history + IMPULSE_STEPS - 1, IMPULSE_WINDOW_COUNT)
        forecast = partial(forecast_states, model.dynamics, model.normalizer, states[:, : model.history])
        output_matrix = self.task.output_matrix[:, : states.shape[2]]
        costs = []
        for index, size in enumerate(0.1 * model.normalizer.input_scale[: len(self.wiring.input_names)]):
            perturbed = inputs.copy()
            perturbed[:, model.history - 1, index] += size
            response = (forecast(perturbed) - forecast(inputs)) / size
            costs.append(np.median(((response @ output_matrix.T) ** 2).sum(axis=(1, 2))))
        return np.array(costs)

    def get_model(self, kind: str, **default_settings: object) -> Model:
        """Return the model of `kind`. `default_settings` apply to its training, below the user's."""
        if kind not in self._models:
            self._models[kind] = self._fit_model(kind, default_settings)
        return self._models[kind]

    def compute_error(self, model: Model) -> float:
        """Return the mean forecast error of `model` on the logs, relative to holding the last value."""
        return float(compute_forecast_errors(model, self.data).mean())

    def create_controller(
        self,
        model: Model,
        horizon: int | None = None,
        detuning: Detuning = NO_DETUNING,
        ramps_reference: bool = False,
    ) -> TrackingController:
        """Design on `model`.

        Args:
            model: A model of any kind.
            horizon: Replaces the default horizon of nonlinear MPC.
            detuning: Changes the task, the disturbance estimator and the operating region.
            ramps_reference: Whether nonlinear MPC turns the jumps of its reference into ramps.

        Raises:
            KoopmanError: If the model does not suit the controller's kind, or is not stabilisable.
        """
        settings = self._request.settings
        task = self.task
        if settings.offset_gain is None:
            offset_gain = detuning.offset_factor * settings.get_offset_gain()
            settings = settings.model_copy(update={"offset_gain": offset_gain})
        if detuning.damping:
            task = replace(task, rate_weights=task.rate_weights + detuning.damping * self.impulse_costs)
        if settings.kind == "lqr" or _is_model_linear(model):
            return design_linear_controller(replace(self._request, model=model, settings=settings), task)
        horizon = settings.horizon or horizon
        return create_nonlinear_mpc(
            model,
            self.data,
            self.periods,
            self.wiring,
            task,
            horizon,
            settings.get_offset_gain(),
            ramps_reference,
            detuning.is_confined,
        )

    def _fit_model(self, kind: str, default_settings: dict[str, object]) -> Model:
        settings = self._request.settings
        if kind not in (SPARSE_KIND, RIGID_BODY_KIND):
            return train_control_model(
                self._logged_data, self._request, default_settings | settings.model | {"kind": kind}
            )
        if not self.can_fit_equation_model:
            raise KoopmanError(
                f"a {kind} model takes at most {MAX_CHANNEL_COUNT} states and inputs; select fewer 'sensors'"
            )
        detects_angles = settings.angles is None
        if kind == SPARSE_KIND:
            return fit_sparse_model(self.data, self._known_periods, detects_angles)
        if self._joints is None:
            raise KoopmanError(
                f"a {kind} model needs the angle [rad], the velocity and the torque of each joint, and no "
                "other channel; select those under 'sensors' and 'data'"
            )
        return fit_rigid_body_model(self.data, self._joints, self._known_periods, detects_angles)


def _is_model_linear(model: Model) -> bool:
    try:
        check_model_is_linear(model)
    except KoopmanError:
        return False
    return True
