"""The node that simulates the building, under synthetic or recorded ground motion."""

from typing import Any, Self

from pydantic import model_validator

from koopman_ros.nodes.support.base_node import ParameterValues
from koopman_ros.nodes.support.runtime import run_node
from koopman_ros.nodes.support.simulator_node import SimulatorNode, SimulatorParameters
from koopman_ros.plants import Scenario
from koopman_ros.plants.structure import StructureConfig
from koopman_ros.plants.structure.records import read_record
from koopman_ros.plants.structure.scenarios import create_record_scenario


class StructureParameters(SimulatorParameters):
    """The parameters of `structure_node`. They match the options of `koopman simulate structure`."""

    record: str | None = None  # a file of ground acceleration
    column: str | int | None = None
    units: str | None = None
    dt: float | None = None
    peak: float | None = None

    @model_validator(mode="after")
    def _check_record_options(self) -> Self:
        if self.record is None and {self.column, self.units, self.dt, self.peak} != {None}:
            raise ValueError("'column', 'units', 'dt' and 'peak' require 'record'; set it, or omit them")
        return self


class StructureNode(SimulatorNode[StructureParameters]):
    """Simulates the building."""

    plant_config: StructureConfig

    def __init__(self, parameters: ParameterValues | None = None, **options: Any) -> None:
        super().__init__("structure", StructureParameters, parameters, **options)

    def create_scenario(self, episode_index: int) -> Scenario:
        """Create an episode with the ground motion of `record` if that is set, otherwise a synthetic one."""
        settings = self.settings
        if settings.record is None:
            return super().create_scenario(episode_index)
        motion = read_record(settings.record, settings.units, settings.dt, settings.peak, settings.column)
        return create_record_scenario(self.plant_config, motion, settings.seed)


def main() -> None:
    """Run `structure_node`."""
    run_node(StructureNode)


if __name__ == "__main__":
    main()
