"""A shear building under earthquakes: bare, with a tuned mass damper (TMD), or with an active mass driver.

`kernel` has the equations of motion, `model` their parameters and linearization, `motions` and `records`
the ground motions, `plant` and `scenarios` the `Plant` and its episodes, `simulation` the complete runs,
`lqr` the baseline controller, and `control` the default control task.

For a control loop compiled with Numba, call `create_simulator(config, motion)`. In each sample, read
`simulator.measurement` and call `step_simulator(simulator, voltage)`. Then call `compute_figures_of_merit`.
"""

from koopman_ros.io.files import find_package_resource
from koopman_ros.plants.spec import DemoDefaults, PlantSpec
from koopman_ros.plants.structure.config import StructureConfig
from koopman_ros.plants.structure.control import get_control_defaults
from koopman_ros.plants.structure.kernel import Simulator, step_simulator
from koopman_ros.plants.structure.model import create_simulator
from koopman_ros.plants.structure.motions import GroundMotion, synthetic_motion
from koopman_ros.plants.structure.plant import Building
from koopman_ros.plants.structure.scenarios import create_scenario
from koopman_ros.plants.structure.simulation import Response, compute_figures_of_merit, simulate

SPEC = PlantSpec(
    config_class=StructureConfig,
    create_scenario=create_scenario,
    get_control_defaults=get_control_defaults,
    config_file=find_package_resource("config/structure.yaml"),
    demo=DemoDefaults(episode_count=12, budget=40.0, real_time_factor=10.0),
)

__all__ = [
    "SPEC",
    "Building",
    "GroundMotion",
    "Response",
    "Simulator",
    "StructureConfig",
    "compute_figures_of_merit",
    "create_scenario",
    "create_simulator",
    "get_control_defaults",
    "simulate",
    "step_simulator",
    "synthetic_motion",
]
