"""Designs LQR and MPC: tries the controller on each candidate model in closed loop, and keeps the best."""

from dataclasses import dataclass, field, replace

import numpy as np
from threadpoolctl import threadpool_limits

from koopman_ros.control.lqr import LqrController
from koopman_ros.control.mpc import MpcController
from koopman_ros.control.nonlinear.controller import NonlinearMpcController
from koopman_ros.control.tracking import TrackingController
from koopman_ros.errors import KoopmanError, format_names
from koopman_ros.models.model import Model
from koopman_ros.synthesis.candidates import NO_DETUNING, CandidateFactory, Detuning
from koopman_ros.synthesis.designer import ControllerDesigner, DesignRequest
from koopman_ros.synthesis.linear.designer import design_linear_controller
from koopman_ros.synthesis.linear.settings import LinearSettings
from koopman_ros.synthesis.nonlinear.designer import is_equation_model
from koopman_ros.synthesis.verification.closed_loop import (
    MARGIN_COST_RATIO,
    STALL_FAILURE,
    Performance,
    TrialSet,
    describe_failure,
)
from koopman_ros.synthesis.verification.identifiability import (
    EXCITATION_HINT,
    check_excitation,
    check_input_effects,
)
from koopman_ros.synthesis.verification.plant_models import get_mean_error
from koopman_ros.training.engine.estimator_registry import ESTIMATORS
from koopman_ros.type_aliases import JsonObject

FALLBACK_KINDS = ("koopman", "bilinear", "neural")  # trained in turn, while no candidate passes
FALLBACK_BUDGET = 30.0  # [s] for each
SWITCH_COST_RATIO = 0.9  # a later candidate replaces an earlier one if its relative cost is below this
DETUNINGS = (  # tried in turn while the loop does not tolerate the delay
    Detuning(0.3),
    Detuning(3.0),
    Detuning(3.0, 0.3),
    Detuning(30.0),
    Detuning(30.0, 0.3),
    Detuning(30.0, 0.1),
    Detuning(300.0, 0.3),
    Detuning(3000.0, 0.1),
)
HORIZON_FACTORS = (2, 4)  # tried in turn while the loop of an equation model stalls
# The trials cannot reject a model that the user named if its forecast error is below this fraction of theirs.
SUPERIOR_ERROR_RATIO = 0.5


@dataclass(frozen=True)
class _Candidate:
    """A controller and the results of its trials, without and with the delay."""

    model: Model
    controller: TrackingController
    nominal: Performance
    delayed: Performance
    failure: str  # of `nominal`, or ""
    delay_failure: str
    detuning: Detuning
    comparison: "_Comparison"  # that ran the trials

    @property
    def selection_cost(self) -> float:
        """The mean cost with and without the delay; infinite after a failure."""
        return np.inf if self.failure or self.delay_failure else (self.nominal.cost + self.delayed.cost) / 2


@dataclass
class _Comparison:
    """Runs candidates on the same trials, and records a row of the summary for each."""

    factory: CandidateFactory
    trials: TrialSet
    settings: LinearSettings
    follows_logs: bool = False  # whether the references are logged motions, and the controllers ramp a jump
    idle: Performance | None = None
    rows: list[JsonObject] = field(default_factory=list)

    def evaluate_model(self, model: Model, can_detune: bool, rival_cost: float = np.inf) -> _Candidate:
        """Return the candidate on `model`, detuned if its trials need it, and with a sufficient horizon.

        Detuning stops once the cost is too high to replace a candidate whose cost is `rival_cost`.
        """
        best = self._evaluate_design(model, None, NO_DETUNING)
        # A polynomial that is exact in the logs, such as a fit of quadratic drag, can diverge beyond them.
        if can_detune and best.delayed.cost == np.inf and is_equation_model(model):
            confined = self._evaluate_design(model, None, Detuning(is_confined=True))
            if confined.delayed.cost < np.inf:
                best = confined
        for next_detuning in DETUNINGS:
            if can_detune and best.delay_failure and best.nominal.cost < SWITCH_COST_RATIO * rival_cost:
                detuning = next_detuning._replace(is_confined=best.detuning.is_confined)
                best = self._evaluate_design(model, None, detuning)
        default_horizon = best.controller.horizon
        for factor in HORIZON_FACTORS:
            if self.settings.horizon is None and is_equation_model(model) and best.nominal.has_stalled:
                best = _select_candidate(
                    [best, self._evaluate_design(model, factor * default_horizon, best.detuning)]
                )
        return best

    def evaluate_on_logged_motions(self, model: Model) -> _Candidate:
        """Return a candidate that ramps its reference, for a plant whose models are valid only near the logs.

        It must follow logged motions on the plant's models, and reach the set points on its own `model`.
        """
        trials = self.trials.replace_with_logged_motions(self.factory.plant_models)
        comparison = _Comparison(self.factory, trials, self.settings, follows_logs=True)
        candidate = comparison.evaluate_model(model, can_detune=True)
        if candidate.selection_cost < np.inf:
            assert self.idle is not None
            set_point_trials = self.trials.replace_models(model)
            failure = describe_failure(set_point_trials.evaluate_controller(candidate.controller), self.idle)
            comparison.rows[-1]["failure"] = failure
            candidate = replace(candidate, failure=failure)
        self.rows += [row | {"model": f"{row['model']} (logged motions)"} for row in comparison.rows]
        return candidate

    def _evaluate_design(self, model: Model, horizon: int | None, detuning: Detuning) -> _Candidate:
        controller = self.factory.create_controller(model, horizon, detuning, self.follows_logs)
        if self.idle is None:
            self.idle = self.trials.evaluate_controller(controller, is_idle=True)
            self.rows.append({"model": "no control", "horizon": None, **_summarize(self.idle), "failure": ""})
        nominal = self.trials.evaluate_controller(controller)
        failure = describe_failure(nominal, self.idle)
        delayed = nominal
        delay_failure = ""
        if self.settings.delay and not failure:
            delayed = self.trials.evaluate_controller(controller, self.settings.delay)
            if delayed.cost > MARGIN_COST_RATIO * nominal.cost:
                delay_failure = f"does not tolerate a delay of {self.settings.delay:g} × dt"
        row = {"model": model.kind, "horizon": controller.horizon, **_summarize(nominal)}
        self.rows.append(row | {"failure": failure or delay_failure})
        return _Candidate(model, controller, nominal, delayed, failure, delay_failure, detuning, self)


def design_tracking_controller(request: DesignRequest[LinearSettings]) -> TrackingController:
    """Design the controller of `request.settings.kind`, on the model that is named or else on the best one.

    Raises:
        KoopmanError: If a setting is invalid, the logs do not identify the effect of an input, or no
            controller passes the trials.
    """
    settings = request.settings
    # `practice` runs the simulated plant itself, and a cycle has no steady state to try.
    if settings.cycle or (settings.practice.rounds and not request.model):
        return design_linear_controller(request)
    with threadpool_limits(1):
        factory = CandidateFactory(request)
        if settings.verify:
            return _design_with_trials(request, factory)
        return factory.create_controller(
            request.model or factory.get_model(_list_kinds(settings, factory)[0])
        )


LQR_DESIGNER = ControllerDesigner(LinearSettings, LqrController, design_tracking_controller)
MPC_DESIGNER = ControllerDesigner(LinearSettings, MpcController, design_tracking_controller)


def _design_with_trials(
    request: DesignRequest[LinearSettings], factory: CandidateFactory
) -> TrackingController:
    settings = request.settings
    noise_std = factory.noise_std
    check_excitation(factory.data, noise_std, factory.wiring.feedback_sensors)
    check_input_effects(factory.plant_models)
    models = [plant_model.model for plant_model in factory.plant_models]
    trials = TrialSet(
        factory.data, models, factory.task, factory.periods, noise_std, not settings.wait_for_reference
    )
    comparison = _Comparison(factory, trials, settings)
    plant_error = get_mean_error(factory.plant_models)

    if request.model or "kind" in settings.model:
        model = request.model or factory.get_model(settings.model["kind"])
        best = comparison.evaluate_model(model, can_detune="delay" in settings.model_fields_set)
        is_unsafe = best.failure not in ("", STALL_FAILURE)
        is_refused = is_unsafe and factory.compute_error(model) > SUPERIOR_ERROR_RATIO * plant_error
    else:
        best = _search_kinds(settings, comparison)
        is_refused = best.selection_cost == np.inf
    if is_refused:
        raise KoopmanError(_describe_refusal([row for row in comparison.rows if row["failure"]]))

    controller = best.controller
    idle = best.comparison.idle
    assert idle is not None
    scores = {"model": best.model.kind, **controller.info["scores"], **_summarize(best.nominal)}
    scores |= {f"idle_{name}": _summarize(idle)[name] for name in ("cost", "final_error")}
    if not best.failure:
        scores |= best.comparison.trials.measure_margins(controller, best.nominal)
    notes = [*controller.info["notes"], *_create_notes(best, scores, settings)]
    info = {"scores": scores, "notes": notes, "trials": comparison.rows}
    # A new instance has no warm start from the trials, and so behaves as one that is loaded from the file.
    return type(controller).from_parameters(controller.wiring, info, controller.get_parameters())


def _list_kinds(settings: LinearSettings, factory: CandidateFactory) -> list[str]:
    """Return the kinds of model to compare. The first is preferred."""
    if "kind" in settings.model:
        return [settings.model["kind"]]
    if settings.candidates:
        return settings.candidates
    if settings.kind == "lqr" or not factory.can_fit_equation_model:
        return ["linear", "koopman"]
    # Nonlinear MPC also keeps the plant within the logged conditions, which trials on models cannot reward.
    kinds = [factory.equation_model.kind, "linear"]
    return kinds if is_equation_model(factory.plant_models[0].model) else kinds[::-1]


def _search_kinds(settings: LinearSettings, comparison: _Comparison) -> _Candidate:
    """Return the best candidate of the listed kinds or, if none passes, of the `FALLBACK_KINDS`.

    Raises:
        KoopmanError: If no kind gives a controller.
    """
    factory = comparison.factory
    kinds = _list_kinds(settings, factory)
    fallback_kinds = []
    if settings.kind == "mpc" and not (settings.candidates or factory.has_exact_model):
        fallback_kinds = [kind for kind in FALLBACK_KINDS if kind in ESTIMATORS and kind not in kinds]
    candidates: list[_Candidate] = []
    errors = []

    def try_kind(kind: str, **default_settings: object) -> None:
        model = factory.get_model(kind, **default_settings)
        rival_cost = min((candidate.selection_cost for candidate in candidates), default=np.inf)
        try:
            candidates.append(comparison.evaluate_model(model, can_detune=True, rival_cost=rival_cost))
        except KoopmanError as error:  # such as a linear model that is not stabilisable
            errors.append(error)

    def has_passed() -> bool:
        return any(candidate.selection_cost < np.inf for candidate in candidates)

    for kind in kinds:
        try_kind(kind)
    can_ramp = len(factory.task.tracked_indices) > 0 and settings.kind == "mpc"
    for model in map(factory.get_model, kinds):
        if can_ramp and is_equation_model(model) and not (has_passed() or factory.has_exact_model):
            candidates.append(comparison.evaluate_on_logged_motions(model))
    for kind in fallback_kinds:
        if not has_passed():
            try_kind(kind, budget=FALLBACK_BUDGET)
    if not candidates:
        raise errors[0]
    return _select_candidate(candidates)


def _select_candidate(candidates: list[_Candidate]) -> _Candidate:
    best = candidates[0]
    for candidate in candidates[1:]:
        if candidate.selection_cost < SWITCH_COST_RATIO * best.selection_cost:
            best = candidate
    return best


def _summarize(performance: Performance) -> JsonObject:
    """Return the figures as JSON values, with None after a divergence."""
    figures = {
        "cost": performance.cost,
        "final_error": performance.final_error,
        "saturation": performance.saturation,
    }
    return figures if np.isfinite(performance.cost) else dict.fromkeys(figures)


def _describe_refusal(rows: list[JsonObject]) -> str:
    causes = ", ".join(
        dict.fromkeys(f"the loop of the {row['model']} model {row['failure']}" for row in rows)
    )
    if any("delay" in row["failure"] for row in rows):
        hint = "increase 'rate_weights' or the inputs' 'weights'"
    else:
        hint = (
            f"check 'limits' and 'reference', or {EXCITATION_HINT}, near the reference and on the way to it"
        )
    return f"no controller passed the trials on models of the logs: {causes}; {hint}"


def _create_notes(candidate: _Candidate, scores: JsonObject, settings: LinearSettings) -> list[str]:
    notes = []
    if candidate.detuning.damping:
        values = ", ".join(f"{weight:.3g}" for weight in candidate.controller.task.rate_weights)
        notes.append(f"To tolerate the 'delay', the inputs' rate weights were increased to {values}.")
    offset_gain = candidate.detuning.offset_factor * settings.get_offset_gain()
    if settings.offset_gain is None and offset_gain < settings.get_offset_gain():
        notes.append(f"To tolerate the 'delay', 'offset_gain' was reduced to {offset_gain:.3g}.")
    if candidate.detuning.is_confined:
        notes.append("The models diverge beyond the logged range of the states, so the loop stays within it.")
    if candidate.failure:
        notes.append(
            f"NOT VERIFIED: the loop {candidate.failure} on models of the logs; try it in a simulator."
        )
    elif scores["delay_margin"] < 1 and (settings.delay < 1 or candidate.delay_failure):
        notes.append(
            "The loop does not tolerate a whole sample of delay beyond what the logs have; "
            "if the robot's commands can be that late, set 'delay: 1'."
        )
    if candidate.comparison.follows_logs:
        notes.append(
            "Verified only along motions like the logged ones: the models disagree about large, fast steps. "
            "A jump of the reference becomes a ramp at the logs' RMS speed. Log such steps to avoid it."
        )
    if candidate.nominal.has_stalled:
        notes.append("A trial stopped short of the reference; check that 'limits' allow it to be reached.")
    controller = candidate.controller
    if isinstance(controller, NonlinearMpcController) and controller.region.periods.any():
        names = [controller.sensor_names[index] for index in np.flatnonzero(controller.region.periods)]
        notes.append(
            f"Errors of {format_names(names)} are taken modulo a turn; 'limits' on a state prevent that."
        )
    return notes
