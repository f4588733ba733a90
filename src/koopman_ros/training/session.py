"""What `train` and `fine_tune` share: ranks, the budget, the checkpoint, the split and calibration."""

import signal
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from threading import Event
from typing import NamedTuple

from koopman_ros.data.dataset import Dataset
from koopman_ros.data.screening.pipeline import screen_dataset
from koopman_ros.errors import KoopmanError, format_names
from koopman_ros.io.files import PathLike
from koopman_ros.models.model import Model
from koopman_ros.numerics.thread_pool import use_thread_pool
from koopman_ros.training.calibration.pipeline import calibrate_model, estimate_calibration_seconds
from koopman_ros.training.core.process_group import ProcessGroup
from koopman_ros.training.core.settings import TrainSettings
from koopman_ros.training.core.splitting import DataSplit, split_dataset
from koopman_ros.training.engine.checkpoint import Checkpoint
from koopman_ros.training.engine.estimator_registry import ESTIMATORS
from koopman_ros.training.engine.process_discovery import get_process_group
from koopman_ros.training.engine.progress import ProgressCallback
from koopman_ros.training.engine.sharding import check_same_channels, shard_dataset
from koopman_ros.training.engine.signals import set_event_on_signal
from koopman_ros.training.engine.time_budget import TimeBudget
from koopman_ros.training.engine.trainer import Trainer
from koopman_ros.training.linear.estimator_base import Estimator
from koopman_ros.type_aliases import JsonObject


@dataclass(frozen=True)
class TrainingSession:
    """The screened and split data of a run, and the objects that run it."""

    settings: TrainSettings
    data: Dataset
    split: DataSplit
    estimator: Estimator
    trainer: Trainer
    process_group: ProcessGroup


class FitResult(NamedTuple):
    """An uncalibrated model and, if it was refitted on the held-out rows, the model before that."""

    model: Model
    model_before_refit: Model | None = None


def run_session(
    fit_model: Callable[[TrainingSession], FitResult],
    data: Dataset,
    settings: TrainSettings,
    progress: ProgressCallback | None,
    stop: Event | None,
    checkpoint: PathLike | Checkpoint | None,
    initial_model: Model | None = None,
) -> Model:
    """Prepare the data, call `fit_model`, and calibrate its result.

    Args:
        fit_model: Fits the dynamics.
        data: This rank's data set.
        settings: The same on every rank, except for `threads` and `device`.
        progress: Receives progress reports.
        stop: Ends training early once set. A first Ctrl-C sets it.
        checkpoint: A path is removed at the end. A `Checkpoint` object is the caller's to remove.
        initial_model: The model that `fit_model` continues from, if any.
    """
    if isinstance(checkpoint, bool):
        raise KoopmanError(f"checkpoint is {checkpoint}; give the path of a file, or omit it")
    process_group = get_process_group()
    run_checkpoint = checkpoint if isinstance(checkpoint, Checkpoint) else Checkpoint(checkpoint)
    with process_group.propagate_errors(), ExitStack() as stack:
        estimator: Estimator = ESTIMATORS[settings.kind]()  # its imports do not count towards the budget
        stack.enter_context(estimator.configure_threads())
        budget = TimeBudget(settings.budget, stop)
        trainer = Trainer(budget, process_group, run_checkpoint, settings.steps, progress)
        stack.enter_context(use_thread_pool(settings.threads))
        stack.enter_context(set_event_on_signal(signal.SIGINT, budget.stop))

        shared_settings = _check_same_settings(settings, process_group)
        check_same_channels(data, process_group)
        data = screen_dataset(data, process_group.all_gather, log_findings=not process_group.rank)
        data = shard_dataset(data, process_group)
        history = initial_model.history if initial_model else settings.history
        split = split_dataset(data, settings.validation, settings.horizon, history, process_group)
        run_inputs = [
            data.schema.to_json(),
            vars(split),
            initial_model.to_arrays() if initial_model else None,
        ]
        budget.add_spent_time(run_checkpoint.open(process_group, shared_settings, run_inputs))
        budget.reserve_for_calibration(estimate_calibration_seconds(data, settings.budget))

        result = fit_model(TrainingSession(settings, data, split, estimator, trainer, process_group))
        model = replace(result.model, notes=result.model.notes + data.screening_notes)
        model = calibrate_model(model, split, budget.final_deadline, result.model_before_refit)
        if process_group.size > 1:  # the refit and the calibration follow each rank's own clock
            model = Model.from_arrays(*process_group.compute_on_rank_zero(model.to_arrays))
        trainer.report_completion(model.scores["loss"])
    if run_checkpoint is not checkpoint:
        run_checkpoint.remove()
    return model


def _check_same_settings(settings: TrainSettings, process_group: ProcessGroup) -> JsonObject:
    """Return rank 0's settings that determine the result, and raise unless this rank has the same."""
    local_settings = settings.model_dump(exclude={"threads"})
    shared_settings = process_group.compute_on_rank_zero(lambda: local_settings)
    differences = [
        name for name, value in local_settings.items() if value != shared_settings[name] and name != "device"
    ]
    if differences:
        raise KoopmanError(f"the ranks differ in {format_names(differences)}; give all the same settings")
    return shared_settings
