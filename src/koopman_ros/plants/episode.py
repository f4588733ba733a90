"""Runs one episode of any plant, and records it in a bag."""

from contextlib import closing
from typing import NamedTuple

import numpy as np

from koopman_ros.bags.writer import BagWriter
from koopman_ros.errors import KoopmanError
from koopman_ros.io.files import PathLike
from koopman_ros.plants.base import Scenario
from koopman_ros.plants.messages import (
    MeasurementSerializer,
    create_command_template,
    get_recorded_topics,
    serialize_description,
)

FORMAT_VERSION = 1
# Episodes start at multiples of this interval, so that an episode's stamps depend only on its index.
EPISODE_SPACING_NS = 1000 * 10**9
MAX_EPISODE_COUNT = 2_000_000  # the seconds of a stamp are a 32-bit integer


class EpisodeRunner:
    """Steps a scenario's plant and serializes its messages.

    For each sample, call `serialize_measurements` and then `apply_setpoint`. The first stamp is
    (episode_index + 1) × 1000 s or `min_start_ns`, whichever is later, rounded up to a multiple of dt.

    Args:
        plant_name: The plant's registered name.
        scenario: The episode to run.
        seed: The seed that `scenario` was created with.
        episode_index: The episode's index in its sweep.
        is_endless: Whether to ignore `scenario.steps` and run until a fault.
        min_start_ns: The earliest permitted first stamp [ns].
    """

    def __init__(
        self,
        plant_name: str,
        scenario: Scenario,
        seed: int,
        episode_index: int,
        *,
        is_endless: bool = False,
        min_start_ns: int = 0,
    ) -> None:
        self.plant = scenario.plant
        self.driver = scenario.driver
        self.index = episode_index
        self.steps = None if is_endless else scenario.steps
        self.sample_count = 0
        self._dt_ns = round(self.plant.dt * 1e9)
        earliest_ns = max((episode_index + 1) * EPISODE_SPACING_NS, min_start_ns)
        self.start_ns = earliest_ns + (-earliest_ns) % self._dt_ns
        self._command_template = create_command_template(self.plant.actuators, self.plant.command_field)
        self._serializer = MeasurementSerializer(self.plant)
        metadata = scenario.info if "settings" in scenario.info else {"settings": scenario.info}
        self._description = {
            "format": FORMAT_VERSION,
            "plant": plant_name,
            **metadata,
            "episode": episode_index,
            "seed": seed,
            "dt": self.plant.dt,
            "start_ns": self.start_ns,
            "steps": self.steps,
            "topics": get_recorded_topics(self.plant),
            "states": list(self.plant.state_patterns),
            "inputs": [f"command.{self.plant.command_field}.*"] if self.plant.actuators else [],
            "disturbances": list(self.plant.disturbance_patterns),
        }

    @property
    def stamp_ns(self) -> int:
        """The stamp of the current sample [ns]."""
        return self.start_ns + self.sample_count * self._dt_ns

    @property
    def is_finished(self) -> bool:
        """Whether the plant has a fault, or all steps have run."""
        return self.plant.fault is not None or self.sample_count == self.steps

    def serialize_start_message(self) -> bytes:
        """Return the first payload of the `episode` topic: the episode's description."""
        return serialize_description(self._description)

    def serialize_end_message(self, **extra_fields: object) -> bytes:
        """Return the last payload of `episode`: the description, `end_ns`, `fault` and `extra_fields`."""
        end_fields = {"end_ns": self.stamp_ns - self._dt_ns, "fault": self.plant.fault}
        return serialize_description(self._description | end_fields | extra_fields)

    def serialize_measurements(self) -> dict[str, bytes]:
        """Return each measurement topic's payload for the current sample."""
        return self._serializer.serialize_measurement(self.stamp_ns, self.plant.measure())

    def apply_setpoint(self, setpoint: np.ndarray) -> bytes:
        """Advance by one sample, and return the `command` payload, stamped with that sample's start."""
        payload = self._command_template.pack(self.stamp_ns, self.plant.step(setpoint))
        self.sample_count += 1
        return payload


class EpisodeResult(NamedTuple):
    """The outcome of a recorded episode.

    Attributes:
        duration: The simulated time [s].
        fault: The reason for an early termination, or None.
    """

    duration: float
    fault: str | None


def check_episode_range(first_index: int, episode_count: int) -> None:
    """Raise a `KoopmanError` if the stamps of `episode_count` episodes from `first_index` would overflow."""
    end_index = first_index + episode_count
    if end_index > MAX_EPISODE_COUNT:
        raise KoopmanError(
            f"the sweep would extend to {end_index} episodes, but at most {MAX_EPISODE_COUNT} are supported; "
            "use another seed for more"
        )


def record_episode(
    plant_name: str,
    scenario: Scenario,
    seed: int,
    episode_index: int,
    bag_directory: PathLike,
    bag_name: str | None = None,
) -> EpisodeResult:
    """Run a scenario with its driver, record it in a new bag, and close its plant.

    Args:
        plant_name: The plant's registered name, which is the namespace of the topics.
        scenario: The episode to run.
        seed: The seed that `scenario` was created with.
        episode_index: The episode's index in its sweep.
        bag_directory: The bag directory to create.
        bag_name: The base name of the bag's storage file. By default it is the directory's name.
    """
    with closing(scenario.plant), BagWriter(bag_directory, bag_name) as writer:
        runner = EpisodeRunner(plant_name, scenario, seed, episode_index)
        absolute_topics = {}
        for topic, msgtype in get_recorded_topics(runner.plant).items():
            absolute_topics[topic] = f"/{plant_name}/{topic}"
            writer.add_topic(absolute_topics[topic], msgtype, latched=topic == "episode")
        writer.write(absolute_topics["episode"], runner.stamp_ns, runner.serialize_start_message())
        while not runner.is_finished:
            stamp_ns = runner.stamp_ns
            for topic, payload in runner.serialize_measurements().items():
                writer.write(absolute_topics[topic], stamp_ns, payload)
            writer.write(absolute_topics["command"], stamp_ns, runner.apply_setpoint(runner.driver.advance()))
        writer.write(absolute_topics["episode"], runner.stamp_ns, runner.serialize_end_message())
    return EpisodeResult(runner.sample_count * runner.plant.dt, runner.plant.fault)
