"""The node that simulates any registered plant."""

from typing import Any

from koopman_ros.nodes.support.base_node import ParameterValues
from koopman_ros.nodes.support.runtime import run_node
from koopman_ros.nodes.support.simulator_node import SimulatorNode, SimulatorParameters


class PlantParameters(SimulatorParameters):
    """The parameters of `plant_node`."""

    plant: str  # a name in `koopman_ros.plants.PLANTS`


class PlantNode(SimulatorNode[PlantParameters]):
    """Simulates the plant that the parameter `plant` names, including one that another package registers."""

    def __init__(self, parameters: ParameterValues | None = None, **options: Any) -> None:
        super().__init__("plant", PlantParameters, parameters, **options)

    def get_plant_name(self) -> str:
        """Return the parameter `plant`."""
        return self.settings.plant


def main() -> None:
    """Run `plant_node`."""
    run_node(PlantNode)


if __name__ == "__main__":
    main()
