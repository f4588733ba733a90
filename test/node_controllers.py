"""Controller nodes that several test modules use."""

from linear_plants import PERIODIC_CONFIG, create_periodic_dataset

import koopman_ros as kr
from koopman_ros.nodes.controller import ControllerNode

LONG_TIMEOUTS = {"stale_after": 600.0, "deadline": 600.0}  # so that a busy machine triggers no safe command
SPEED_CHANNEL = "/odom.twist.twist.linear.x"


def create_speed_controller_node(directory, **parameters):
    """Design a controller that tracks `SPEED_CHANNEL`, save it in `directory`, and return its node."""
    dataset = create_periodic_dataset().replace_schema(
        state_names=["/joint_states.position.oar", SPEED_CHANNEL]
    )
    weights = {"*oar": 1.0, "*linear.x": 10.0, "swing": 0.1, "pull": 0.1}
    config = PERIODIC_CONFIG | {"reference": {"*linear.x": 1.0}, "weights": weights}
    path = directory / "controller"
    kr.train_controller(dataset, config=config).save(path)
    mapping = ["swing=command.effort.swing", "pull=command.effort.pull"]
    return ControllerNode({"controller": str(path), "mapping": mapping} | LONG_TIMEOUTS | parameters)
