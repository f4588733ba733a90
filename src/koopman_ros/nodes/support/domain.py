"""Isolation of a process in a private ROS domain on the loopback interface."""

import os
import random
import socket
from contextlib import suppress

from koopman_ros.errors import KoopmanError
from koopman_ros.nodes.support.dds_profile import (
    DISCOVERY_PORT_OFFSET,
    LAST_PORT_OFFSET,
    PROFILE_VARIABLES,
    compute_base_port,
)

_DISCOVERY_VARIABLES = ("ROS_STATIC_PEERS", "ROS_DISCOVERY_SERVER", "ROS_LOCALHOST_ONLY", "CYCLONEDDS_URI")
_DOMAIN_IDS = range(1, 101)


def isolate_domain() -> socket.socket:
    """Restrict this process and its children to loopback, in a ROS domain that no local process uses.

    Call it before `rclpy.init`. It sets ROS_DOMAIN_ID and the discovery variables in `os.environ`.

    Returns:
        A socket that reserves the domain until it is closed.

    Raises:
        KoopmanError: If every domain from 1 to 100 is in use.
    """
    for name in (*_DISCOVERY_VARIABLES, *PROFILE_VARIABLES):
        os.environ.pop(name, None)
    os.environ["ROS_AUTOMATIC_DISCOVERY_RANGE"] = "LOCALHOST"
    for domain_id in random.SystemRandom().sample(_DOMAIN_IDS, len(_DOMAIN_IDS)):
        # A domain's first participant binds the discovery port. The last port serves as the reservation.
        base_port = compute_base_port(domain_id)
        reservation = socket.socket(type=socket.SOCK_DGRAM)
        with suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
            reservation.bind(("127.0.0.1", base_port + LAST_PORT_OFFSET))
            probe.bind(("127.0.0.1", base_port + DISCOVERY_PORT_OFFSET))
            if str(domain_id) != os.environ.get("ROS_DOMAIN_ID"):
                os.environ["ROS_DOMAIN_ID"] = str(domain_id)
                return reservation
        reservation.close()
    raise KoopmanError("no ROS domain from 1 to 100 is free on loopback; stop some ROS processes")
