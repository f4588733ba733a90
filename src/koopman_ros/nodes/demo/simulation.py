"""Simulating episodes of a plant while a logger records them."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from pkgutil import resolve_name
from typing import NamedTuple

from koopman_ros.errors import KoopmanError
from koopman_ros.nodes.demo.node_group import NodeGroup
from koopman_ros.nodes.logger import DEFAULT_EXCLUDED_TOPICS, LoggerNode
from koopman_ros.nodes.plant import PlantNode
from koopman_ros.nodes.support.base_node import ParameterValues
from koopman_ros.nodes.support.simulator_node import SimulatorNode
from koopman_ros.plants import PLANTS, Plant

STALL_TIMEOUT = 60.0  # [s] without a simulation step
POLL_PERIOD = 0.2  # [s]


class Sweep(NamedTuple):
    """A range of episodes of a registered plant."""

    plant_name: str
    seed: int
    episode_indices: range


def record_sweep(
    group: NodeGroup,
    sweep: Sweep,
    output_directory: Path,
    plant_parameters: ParameterValues,
    handle_bags: Callable[[list[Path]], None] = lambda _: None,
) -> Plant:
    """Add a logger and a plant node to `group`, and spin until every episode is recorded.

    Args:
        group: The group, which may already hold drivers and subscribers of the plant.
        sweep: The episodes to simulate.
        output_directory: The directory for the bags.
        plant_parameters: Further parameters of the plant node.
        handle_bags: Called repeatedly with the finished bags, and once more after the logger has closed.

    Returns:
        The plant of the last episode, for its channel names.

    Raises:
        KoopmanError: If the simulation stalls for `STALL_TIMEOUT`.
    """
    logger_parameters = {
        "out": str(output_directory),
        "autostart": False,
        "exclude": (*DEFAULT_EXCLUDED_TOPICS, "plan", "setpoint"),
    }
    finalizers = group.enter_context(ExitStack())  # entered before the logger, so it exits after the logger
    logger = group.add_node(LoggerNode, logger_parameters)
    finalizers.callback(handle_bags, logger.bag_paths)
    plant_node = _add_plant_node(group, sweep, plant_parameters)
    # The one further subscriber is the logger, which subscribes only after discovering the plant.
    plant_node.required_subscriber_count = logger.count_subscribers(plant_node.primary_topic) + 1

    last_stamp_ns = None
    last_step_time = time.monotonic()
    while not group.spin_until(lambda: len(logger.bag_paths) == len(sweep.episode_indices), POLL_PERIOD):
        handle_bags(logger.bag_paths)
        if plant_node.episode.stamp_ns != last_stamp_ns:
            last_stamp_ns = plant_node.episode.stamp_ns
            last_step_time = time.monotonic()
        elif time.monotonic() - last_step_time > STALL_TIMEOUT:
            raise KoopmanError(
                f"the simulation has stalled for {STALL_TIMEOUT:g} s; "
                "check that DDS may use the loopback interface"
            )
    return plant_node.episode.plant


def _add_plant_node(group: NodeGroup, sweep: Sweep, plant_parameters: ParameterValues) -> SimulatorNode:
    parameters = {
        **plant_parameters,
        "seed": sweep.seed,
        "first_episode": sweep.episode_indices.start,
        "episodes": len(sweep.episode_indices),
    }
    class_reference = PLANTS[sweep.plant_name].demo.plant_node
    if class_reference:
        return group.add_node(resolve_name(class_reference), parameters)
    return group.add_node(PlantNode, parameters | {"plant": sweep.plant_name})
