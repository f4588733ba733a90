"""The node that simulates the mass-spring-damper chain."""

from typing import Any

from koopman_ros.nodes.support.base_node import ParameterValues
from koopman_ros.nodes.support.runtime import run_node
from koopman_ros.nodes.support.simulator_node import SimulatorNode, SimulatorParameters


class MsdNode(SimulatorNode[SimulatorParameters]):
    """Simulates the chain. It has no parameters beyond those of every plant node."""

    def __init__(self, parameters: ParameterValues | None = None, **options: Any) -> None:
        super().__init__("msd", SimulatorParameters, parameters, **options)


def main() -> None:
    """Run `msd_node`."""
    run_node(MsdNode)


if __name__ == "__main__":
    main()
