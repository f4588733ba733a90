"""Designs LQR and MPC: fits a linear model to the logs, and optionally refines it with closed-loop data."""

import time
from dataclasses import replace

import numpy as np
from threadpoolctl import threadpool_limits

from koopman_ros.control.lqr import LqrController
from koopman_ros.control.model_lift import check_model_is_linear
from koopman_ros.control.mpc import MpcController
from koopman_ros.control.task import TrackingTask
from koopman_ros.control.wiring import Wiring
from koopman_ros.errors import KoopmanError
from koopman_ros.synthesis.designer import DesignRequest
from koopman_ros.synthesis.linear.closed_loop_data import simulate_closed_loop_episode
from koopman_ros.synthesis.linear.lift_fitters import CycleLiftFitter, LiftFitter, ModelLiftFitter
from koopman_ros.synthesis.linear.settings import LinearSettings
from koopman_ros.synthesis.linear.task import build_tracking_task, create_linear_wiring
from koopman_ros.synthesis.linear.trajectory import Trajectory
from koopman_ros.training.engine.progress import Progress

DEFAULT_HORIZON = 20  # [samples]


def design_linear_controller(
    request: DesignRequest[LinearSettings], task: TrackingTask | None = None
) -> LqrController:
    """Design an `LqrController` or an `MpcController`, as `request.settings.kind` selects.

    A model that the caller passes is used unchanged, so the `practice` setting does not apply to it.
    `task` replaces the one that the settings define.

    Raises:
        KoopmanError: If the model is not linear, or the settings conflict with the model or the source.
    """
    settings = request.settings
    if request.model:
        check_model_is_linear(request.model)
        if settings.cycle:
            raise KoopmanError("'cycle' is true, so the designer fits its own periodic model; omit --model")
    collects_closed_loop_data = settings.practice.rounds > 0 and not request.model
    if collects_closed_loop_data and not request.create_scenario:
        raise KoopmanError(
            "'practice' needs a built-in plant to simulate; remove it, and add closed-loop logs to the data"
        )

    with threadpool_limits(1):
        wiring = create_linear_wiring(request.data, settings)
        task = task or build_tracking_task(wiring, settings)
        fitter_class = CycleLiftFitter if settings.cycle else ModelLiftFitter
        fitter = fitter_class(request, wiring, task)
        if collects_closed_loop_data:
            return _refine_in_closed_loop(request, fitter, wiring, task)
        return _fit_controller(settings, fitter, wiring, task)


def _fit_controller(
    settings: LinearSettings, fitter: LiftFitter, wiring: Wiring, task: TrackingTask
) -> LqrController:
    lift = fitter.fit_lift()
    info = {"scores": {"order": lift.A.shape[1], **fitter.scores}, "notes": fitter.notes}
    if settings.kind == "lqr":
        return LqrController(wiring, lift, task, info)
    return MpcController(wiring, lift, task, info, settings.horizon or DEFAULT_HORIZON)


def _refine_in_closed_loop(
    request: DesignRequest[LinearSettings], fitter: LiftFitter, wiring: Wiring, task: TrackingTask
) -> LqrController:
    """Alternate between fitting a controller and collecting closed-loop data with it.

    Returns:
        The controller fitted to all the data if the last round had no fault. Otherwise, the controller of the
        round with the most rows before a fault: the plant is strongly nonlinear near a fault, so more data
        can make the fit worse.
    """
    settings = request.settings
    collector = _ClosedLoopCollector(request, fitter, len(wiring.input_names))
    best_row_count = 0
    for round_number in range(1, settings.practice.rounds + 1):
        controller = _fit_controller(settings, fitter, wiring, task)
        trajectories = [collector.collect_episode(controller) for _ in range(settings.practice.episodes)]
        fault_count = sum(trajectory.has_fault for trajectory in trajectories)
        fitter.scores[f"faults_in_round_{round_number}"] = fault_count
        fitter.add_trajectories(trajectories)

        # `MeasurementMonitor` must accept these disturbances, which can exceed the logged ones.
        statistics = controller.get_log_statistics()
        for trajectory in trajectories:
            statistics = statistics.extend_ranges(trajectory.values[:, : len(controller.sensor_names)])
        wiring = replace(wiring, log_statistics=statistics.to_json())
        controller.wiring = wiring

        row_count = sum(len(trajectory.values) for trajectory in trajectories)
        if row_count >= best_row_count:
            best_row_count = row_count
            best_controller = controller
            best_round_number = round_number
    if not fault_count:
        return _fit_controller(settings, fitter, wiring, task)
    scores = fitter.scores | best_controller.info["scores"] | {"round_kept": best_round_number}
    best_controller.info["scores"] = scores
    best_controller.reset()
    best_controller.clear_reference()
    return best_controller


class _ClosedLoopCollector:
    """Simulates successive closed-loop episodes with random references and dither, and reports progress."""

    def __init__(self, request: DesignRequest[LinearSettings], fitter: LiftFitter, input_count: int) -> None:
        variances = [episode.inputs[:, :input_count].var(axis=0) for episode in fitter.data.episodes]
        self._request = request
        self._fitter = fitter
        self._command_std = np.sqrt(np.mean(variances))
        self._rng = np.random.default_rng([request.settings.seed, 1])
        self._episode_count = 0
        self._start_time = time.monotonic()

    def collect_episode(self, controller: LqrController) -> Trajectory:
        """Simulate the next episode. Its index follows those of the logs, so its random draws are new."""
        request = self._request
        settings = request.settings.practice
        assert request.create_scenario is not None
        scenario = request.create_scenario(settings.plant, request.settings.episodes + self._episode_count)
        dither_std = settings.noise * self._command_std * self._rng.uniform(0.5, 1.5)
        reference = self._fitter.sample_reference(self._rng)
        trajectory = simulate_closed_loop_episode(controller, scenario, reference, dither_std, self._rng)
        self._episode_count += 1
        if request.progress:
            elapsed = time.monotonic() - self._start_time
            fraction = self._episode_count / (settings.rounds * settings.episodes)
            request.progress(Progress("practice", self._episode_count, elapsed, fraction, np.nan, np.nan))
        return trajectory
