"""The node that trains a model on request, and announces its file."""

from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from threading import Event
from typing import TYPE_CHECKING, Any

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt, field_validator
from std_msgs.msg import String
from std_srvs.srv import Trigger

from koopman_ros.errors import KoopmanError
from koopman_ros.io.files import check_output_path
from koopman_ros.io.settings import Settings
from koopman_ros.nodes.support.base_node import BaseNode, ParameterValues
from koopman_ros.nodes.support.diagnostics import ERROR, OK, NodeStatus
from koopman_ros.nodes.support.qos import HISTORY_QOS, LATCHED_QOS
from koopman_ros.nodes.support.runtime import run_node, wait_for_delivery
from koopman_ros.serving.heartbeats import RESTART_DETECTION_TIMEOUT, Restart
from koopman_ros.serving.node_parameters import NameList
from koopman_ros.training.engine.estimator_registry import ESTIMATORS

if TYPE_CHECKING:
    from koopman_ros.training.engine.progress import Progress

JOB_POLL_PERIOD = 0.1  # [s]


class TrainerParameters(Settings):
    """The parameters of `trainer_node`. Those up to `config` match the options of `koopman train`."""

    data: NameList
    out: str
    states: NameList | None = None
    inputs: NameList | None = None
    disturbances: NameList | None = None
    dt: PositiveFloat | None = None
    start: float | None = None
    end: float | None = None
    msg: NameList | None = None
    time: str | None = None
    # For the next four, None selects the value in `config`.
    kind: str | None = None
    order: PositiveInt | None = None
    budget: PositiveFloat | None = None
    seed: NonNegativeInt | None = None
    config: str | None = None
    autostart: bool = False
    after_bags: NonNegativeInt = 0  # start once the logger has finished this many bags; 0: never
    exit_when_done: bool = False  # exit after the training that `autostart` or `after_bags` starts

    @field_validator("kind")
    @classmethod
    def _check_kind(cls, kind: str | None) -> str | None:
        if kind is not None:
            ESTIMATORS.check_name(kind)
        return kind


class TrainerNode(BaseNode[TrainerParameters]):
    """Trains on a worker thread, so that the node stays responsive. Stopping early saves the best model.

    Its progress in the heartbeat is 1 once it has started to train into the initial value of `out`.

    Attributes:
        model_path: The file that was saved last.
        progress: The latest report of the current training.
    """

    mutable_parameters = tuple(
        TrainerParameters.model_fields.keys() - {"autostart", "after_bags", "exit_when_done"}
    )

    def __init__(self, parameters: ParameterValues | None = None, **options: Any) -> None:
        super().__init__("trainer", TrainerParameters, parameters, **options)
        self._initial_output_path = check_output_path(self.settings.out, overwrite=True).absolute()
        self.model_path: Path | None = None
        self.progress: Progress | None = None
        self._thread_pool = ThreadPoolExecutor(1)
        self._stop_event = Event()
        self._job: Future[Path] | None = None
        self._is_service_job = False  # if so, a failure is not fatal, because the caller can retry
        self._job_error = ""
        self._announced_bags: set[str] = set()  # a set, because a restarted logger announces its bags again
        self._model_publisher = self.create_publisher(String, "model", LATCHED_QOS)
        self.create_service(Trigger, "~/start", self._handle_start_request)
        self.create_service(Trigger, "~/stop", self._handle_stop_request)
        self.create_steady_timer(JOB_POLL_PERIOD, self._poll_job)
        # An existing file is an error, unless a heartbeat shows that this node's previous run wrote it.
        self._has_preexisting_output = self._initial_output_path.exists()
        self._output_check_timer = self.create_steady_timer(
            RESTART_DETECTION_TIMEOUT, self._check_preexisting_output
        )
        if self.settings.after_bags:
            self.create_subscription(String, "bags", self._count_bag, HISTORY_QOS)
        if self.settings.autostart and not self._has_preexisting_output:
            self._start_job()

    def get_status(self) -> NodeStatus:
        """Return the status, with the progress of the current training."""
        values: dict[str, object] = {"model": self.model_path or ""}
        if self._job is None:
            if self._job_error:
                return NodeStatus(ERROR, self._job_error, values)
            return NodeStatus(OK, "idle", values)
        progress = self.progress
        if progress is None:
            return NodeStatus(OK, "preparing", values)
        values |= {
            "stage": progress.stage,
            "step": progress.step,
            "elapsed": progress.elapsed,
            "fraction": progress.fraction,
            "validation": progress.validation,
            "best": progress.best,
        }
        return NodeStatus(OK, "training", values)

    def handle_restart(self, restart: Restart) -> None:
        """If this node was killed after it started to train, announce the saved model or train again."""
        was_training = restart.node_name == self.get_name() and self.heartbeat_table.local_run.progress
        if not was_training or self._job or self.model_path:
            return
        if self._initial_output_path.exists():
            self._announce_model(self._initial_output_path)
        else:
            self._start_job(is_service_job=not self._has_automatic_start())

    def close(self) -> None:
        """Stop the current training, and save and announce its best model."""
        self._stop_event.set()
        self._thread_pool.shutdown()
        self._poll_job()
        self.is_finished |= self.model_path is not None  # the next run has nothing to resume
        wait_for_delivery([self._model_publisher])

    def _has_automatic_start(self) -> bool:
        return self.settings.autostart or self.settings.after_bags > 0

    def _check_preexisting_output(self) -> None:
        self._output_check_timer.cancel()
        if self._has_preexisting_output and not self.model_path:
            check_output_path(self.settings.out)

    def _start_job(self, is_service_job: bool = False) -> None:
        if self._job:
            raise KoopmanError("training is already running; wait for it, or call ~/stop")
        if check_output_path(self.settings.out).absolute() == self._initial_output_path:
            self.record_progress(1)
        self._is_service_job = is_service_job
        self._job_error = ""
        self.progress = None
        self._stop_event.clear()
        self._job = self._thread_pool.submit(self._train_model, self.settings)

    def _train_model(self, settings: TrainerParameters) -> Path:
        """Read the data, train and save a model, and return its path. It runs on the worker thread."""
        from koopman_ros.data.loading.settings import DataSettings
        from koopman_ros.training.train import train

        data_options = settings.model_dump(mode="json", include=set(DataSettings.model_fields))
        dataset = DataSettings.from_config(settings.config, **data_options).read_dataset(settings.data)
        for note in dataset.notes:
            self.get_logger().info(note)
        train_options = settings.model_dump(include={"kind", "order", "budget", "seed", "config"})
        model = train(dataset, **train_options, progress=self._store_progress, stop=self._stop_event)
        model.save(settings.out)
        for note in model.notes:
            self.get_logger().info(note)
        return Path(settings.out).expanduser().absolute()

    def _store_progress(self, progress: "Progress") -> None:
        self.progress = progress

    def _poll_job(self) -> None:
        job = self._job
        if job is None or not job.done():
            return
        self._job = None
        try:
            model_path = job.result()
        except KoopmanError as error:
            if not self._is_service_job:
                raise
            self._job_error = str(error)
        else:
            self.get_logger().info(f"wrote {model_path}")
            self._announce_model(model_path)
        self.publish_diagnostics()

    def _announce_model(self, model_path: Path) -> None:
        self.model_path = model_path
        self._model_publisher.publish(String(data=str(model_path)))
        if self.settings.exit_when_done and self._has_automatic_start() and not self._is_service_job:
            self.is_finished = True

    def _count_bag(self, message: String) -> None:
        if len(self._announced_bags) >= self.settings.after_bags:
            return
        self._announced_bags.add(message.data)
        has_started = self._job or self.model_path or self._has_preexisting_output
        if len(self._announced_bags) == self.settings.after_bags and not has_started:
            self._start_job()

    def _handle_start_request(self, _: Trigger.Request, response: Trigger.Response) -> Trigger.Response:
        try:
            self._start_job(is_service_job=True)
        except KoopmanError as error:
            response.message = str(error)
        else:
            response.success = True
            response.message = f"training {self.settings.out}"
        return response

    def _handle_stop_request(self, _: Trigger.Request, response: Trigger.Response) -> Trigger.Response:
        self._stop_event.set()
        response.success = self._job is not None
        response.message = "keeping the best model so far" if self._job else "no training is running"
        return response


def main() -> None:
    """Run `trainer_node`."""
    run_node(TrainerNode)


if __name__ == "__main__":
    main()
