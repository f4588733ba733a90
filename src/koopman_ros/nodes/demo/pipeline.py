"""The stages of the demo: log episodes, train a model, and forecast a new episode live."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from pkgutil import resolve_name
from threading import Event
from typing import NamedTuple

import numpy as np

from koopman_ros.data.dataset import Dataset
from koopman_ros.data.loading.reading import read_like
from koopman_ros.models.model import Model
from koopman_ros.nodes.demo.episode_logging import log_sweep
from koopman_ros.nodes.demo.forecast_subscriber import ForecastSubscriberNode
from koopman_ros.nodes.demo.node_group import NodeGroup, start_isolated_ros
from koopman_ros.nodes.demo.simulation import Sweep, record_sweep
from koopman_ros.nodes.demo.worker_process import run_worker
from koopman_ros.nodes.predictor import PredictorNode
from koopman_ros.nodes.trainer import TrainerNode
from koopman_ros.numerics.thread_pool import count_usable_cores
from koopman_ros.plants import PLANTS
from koopman_ros.plants.collect import format_bag_name
from koopman_ros.serving.kernel_warmup import compile_forecast_kernels

FORECAST_STEP_COUNT = 50
PROGRESS_PERIOD = 0.5  # [s]


class LiveForecasts(NamedTuple):
    """The result of the live stage."""

    model: Model
    dataset: Dataset  # the episode, as logged
    forecasts: list[np.ndarray]  # as received: each (steps, 1 + states), with the time [s] in column 0
    step_count: int


class DemoPipeline:
    """Runs the demo for a registered plant. Call the stages in order, inside `start_ros`.

    Args:
        plant_name: A name in `PLANTS`.
        output_directory: Receives `bags/`, `model.safetensors` and `new/`.
        seed: The seed of the episodes and of training.
        report_progress: Called periodically with one line on the current stage.
    """

    def __init__(
        self, plant_name: str, output_directory: Path, seed: int, report_progress: Callable[[str], None]
    ) -> None:
        self.model_path = output_directory / "model.safetensors"
        self._plant_name = plant_name
        self._bag_directory = output_directory / "bags"
        self._live_directory = output_directory / "new"
        self._seed = seed
        self._report_progress = report_progress
        self._interrupt_event = Event()
        self._channel_patterns: dict[str, list[str]] = {}

    def start_ros(self) -> AbstractContextManager[None]:
        """Return a context in which ROS runs in a private domain on loopback."""
        return start_isolated_ros(self._interrupt_event)

    def log_episodes(self, episode_count: int) -> None:
        """Simulate and log the first `episode_count` episodes."""

        def report_bag_count() -> None:
            bag_count = len(list(self._bag_directory.iterdir()))
            self._report_progress(f"{bag_count} of {episode_count} episodes")

        sweep = Sweep(self._plant_name, self._seed, range(episode_count))
        plant = log_sweep(sweep, self._bag_directory, self._interrupt_event, report_bag_count)
        # A disturbance's future is unknown in live use, so the model forecasts it as a state.
        self._channel_patterns = {
            "states": [*plant.state_patterns, *plant.disturbance_patterns],
            "inputs": [f"command.{plant.command_field}.*"],
            "disturbances": [],
        }

    def train_model(self, budget: float) -> None:
        """Train on the logged episodes for at most `budget` seconds, and save the model to `model_path`."""
        parameters = {
            "data": str(self._bag_directory),
            "out": str(self.model_path),
            **self._channel_patterns,
            "budget": budget,
            "seed": self._seed,
            "autostart": True,
        }
        with NodeGroup(self._plant_name, self._interrupt_event) as group:
            trainer = group.add_node(TrainerNode, parameters)
            if count_usable_cores() > 1:  # compile for the later stages on a core that training leaves idle
                first_bag = self._bag_directory / format_bag_name(0)
                group.enter_context(run_worker(compile_forecast_kernels, first_bag, self._channel_patterns))
            while not group.spin_until(lambda: trainer.model_path, PROGRESS_PERIOD):
                progress = trainer.progress
                if progress is None:
                    self._report_progress("reading")
                else:
                    self._report_progress(
                        f"{progress.fraction:.0%}, best validation error {progress.best:.4f}"
                    )

    def forecast_episode(self, episode_index: int) -> LiveForecasts:
        """Serve the model while the plant runs episode `episode_index`, and collect the forecasts."""
        defaults = PLANTS[self._plant_name].demo
        predictor_parameters = {"model": str(self.model_path), "steps": FORECAST_STEP_COUNT}
        plant_parameters = {
            "real_time_factor": defaults.real_time_factor,
            "driver": "topic" if defaults.driver_nodes else "internal",
        }
        sweep = Sweep(self._plant_name, self._seed, range(episode_index, episode_index + 1))
        with NodeGroup(self._plant_name, self._interrupt_event) as group:
            predictor = group.add_node(PredictorNode, predictor_parameters)
            subscriber = group.add_node(ForecastSubscriberNode, {})
            for class_reference in defaults.driver_nodes:
                group.add_node(resolve_name(class_reference), {})
            record_sweep(group, sweep, self._live_directory, plant_parameters)
        model = predictor.forecaster.model
        dataset = read_like(self._live_directory, model)
        return LiveForecasts(model, dataset, subscriber.forecasts, FORECAST_STEP_COUNT)
