"""The replay node without ROS: the messages of bags, with the times and topics at which to publish them."""

from collections.abc import Iterator
from typing import NamedTuple

from koopman_ros.bags.storage import Topic, make_topic_absolute
from koopman_ros.data.channel_names import split_channel
from koopman_ros.data.loading.bag_source import BagSource, open_bag_sources
from koopman_ros.data.loading.reading import read_like, resolve_namespace
from koopman_ros.data.plans import JOINT_TRAJECTORY_TYPE, pack_plan
from koopman_ros.data.resampling.config import ResamplingConfig
from koopman_ros.data.resampling.live_sampler import LiveSampler
from koopman_ros.data.schema import HasSchema
from koopman_ros.errors import KoopmanError
from koopman_ros.io.files import PathLike

_EXCLUDED_TOPICS = ("/rosout", "/parameter_events")  # they describe nodes that are no longer running
_PLAN_TOPIC = "plan"
_PLAN_INTERVAL_ROWS = 10
_MAX_REORDERING_NS = 10**9  # a smaller step back in receive time is jitter, and a larger one a clock reset


class PlaybackMessage(NamedTuple):
    """A message to publish."""

    elapsed_seconds: float  # since the first message
    topic: str
    payload: bytes


class Playback:
    """The messages of one or more bags in recorded order, with no pause between bags.

    Args:
        path: A bag, or a directory of bags.
        model: If given, and trained on topics, only its topics are played, under the relative names to which
            its predictor subscribes. Otherwise all topics are played under their recorded names.
        plan_steps: If positive, the model's recorded commands are also published in advance on `plan`, for at
            least this many steps.

    Attributes:
        topics: The topics to publish, by published name. Delete an entry to skip its messages.

    Raises:
        KoopmanError: If `path` holds no bag, or a bag lacks a topic of the model.
    """

    def __init__(self, path: PathLike, model: HasSchema | None = None, plan_steps: int = 0) -> None:
        self._sources = open_bag_sources(path)
        if not self._sources:
            raise KoopmanError(f"{path} is a table, which contains no messages; give the path of a bag")
        if model and not model.state_names[0].startswith("/"):
            model = None  # it was trained on a table, whose columns do not identify topics
        self._model = model
        self._plan_steps = plan_steps
        self._published_names = [self._map_topic_names(source) for source in self._sources]
        self.topics: dict[str, Topic] = {
            published_name: source.bag.topics[recorded_name]
            for source, names in zip(self._sources, self._published_names, strict=True)
            for recorded_name, published_name in names.items()
        }
        self._publishes_plans = bool(model and plan_steps and _get_command_names(model))
        if self._publishes_plans:
            self.topics[_PLAN_TOPIC] = Topic(_PLAN_TOPIC, JOINT_TRAJECTORY_TYPE)

    @property
    def notes(self) -> list[str]:
        """The bag readers' notes, such as on a truncated file."""
        return [note for source in self._sources for note in source.bag.notes]

    def iterate_messages(self) -> Iterator[PlaybackMessage]:
        """Yield the messages of the topics that are in `topics`, with nondecreasing times."""
        elapsed_seconds = 0.0
        for source, published_names in zip(self._sources, self._published_names, strict=True):
            plan_generator = None
            if self._model and self._publishes_plans and _PLAN_TOPIC in self.topics:
                plan_generator = _PlanGenerator(source, self._model, self._plan_steps)
            recorded_names = [name for name in published_names if published_names[name] in self.topics]
            previous_ns = None
            for topic, received_ns, payload in source.bag.iterate_messages(recorded_names):
                interval_ns = 0 if previous_ns is None else received_ns - previous_ns
                if not -_MAX_REORDERING_NS < interval_ns < 0:
                    elapsed_seconds += max(interval_ns, 0) / 1e9
                    previous_ns = received_ns
                published_name = published_names[topic.name]
                plan = (
                    plan_generator.process_message(published_name, payload, received_ns)
                    if plan_generator
                    else None
                )
                if plan:
                    yield PlaybackMessage(elapsed_seconds, _PLAN_TOPIC, plan)
                yield PlaybackMessage(elapsed_seconds, published_name, payload)

    def _map_topic_names(self, source: BagSource) -> dict[str, str]:
        """Return the published name of each topic to play from `source`, by recorded name."""
        if self._model is None:
            return {name: name for name in source.bag.topics if name not in _EXCLUDED_TOPICS}
        config = ResamplingConfig.from_schema(self._model)
        channel_paths = config.resolve_fields()
        recorded_channels = resolve_namespace(source, config.channel_names, config.namespace)
        published_names = {
            make_topic_absolute(split_channel(recorded_channels[name]).topic): path.topic
            for name, path in channel_paths.items()
        }
        for name in published_names:
            if name not in source.bag.topics:
                raise KoopmanError(
                    f"{source.name} lacks {name}, which the model reads; use a bag with that topic"
                )
        return published_names


class _PlanGenerator:
    """Resamples a bag as the predictor will, and builds plans from the commands that were recorded later."""

    def __init__(self, source: BagSource, model: HasSchema, steps: int) -> None:
        self._episodes = read_like(source.bag.path, model).episodes
        self._sampler = LiveSampler(model)
        self._dt = model.dt
        self._command_names = _get_command_names(model)
        self._command_indices = [model.input_names.index(name) for name in self._command_names]
        self._steps = steps + _PLAN_INTERVAL_ROWS
        self._last_plan_row = -_PLAN_INTERVAL_ROWS
        # Rows that are timed by arrival get new times in a replay, so their plans get a zero stamp.
        self._is_stamped = any(self._sampler.config.rules[name].is_stamped for name in model.state_names)

    def process_message(self, topic: str, payload: bytes, received_ns: int) -> bytes | None:
        """Return the plan to publish before this message, or None if no new plan is due."""
        row_count = self._sampler.add_message(topic, payload, received_ns)
        window = self._sampler.get_window(1, row_count - 1) if row_count else None
        if window is None:
            return None
        for episode_index, episode in enumerate(self._episodes):
            row_index = round((window.stamp_ns / 1e9 - episode.time[0]) / self._dt)
            if not 0 <= row_index < len(episode) - 1:
                continue
            if episode_index == 0 and 0 <= row_index - self._last_plan_row <= _PLAN_INTERVAL_ROWS - row_count:
                return None
            self._episodes = self._episodes[episode_index:]
            self._last_plan_row = row_index
            commands = episode.inputs[:-1][
                row_index : row_index + self._steps + row_count, self._command_indices
            ]
            return pack_plan(
                self._command_names, self._dt, window.stamp_ns if self._is_stamped else 0, commands
            )
        return None


def _get_command_names(model: HasSchema) -> list[str]:
    return [name for name in model.input_names if name not in model.disturbance_names]
