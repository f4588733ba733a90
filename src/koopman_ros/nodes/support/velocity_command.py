"""The `cmd_vel` topic: its message types and its timeout."""

import math
import time
from collections.abc import Callable

from geometry_msgs.msg import Twist, TwistStamped
from rclpy.serialization import deserialize_message

from koopman_ros.nodes.support.dds_profile import find_discovery_client_profile
from koopman_ros.nodes.support.subscriptions import ReceivedMessage, SubscriptionManager, import_message_class

CMD_VEL_TOPIC = "cmd_vel"
DEFAULT_CMD_VEL_TIMEOUT = 0.5  # [s]
_TWIST_TYPE = "geometry_msgs/msg/Twist"
_TWIST_STAMPED_TYPE = "geometry_msgs/msg/TwistStamped"


class VelocityCommandInput:
    """Subscribes to `cmd_vel` as Twist or TwistStamped, and tracks the age of the active command.

    Args:
        subscription_manager: Delivers the messages, which its owner passes to `decode_twist`.
        timeout: Lifetime of a command, from its arrival [s]. 0 disables the timeout.
        get_time: Returns the time [s] on which the timeout runs.
    """

    def __init__(
        self, subscription_manager: SubscriptionManager, timeout: float, get_time: Callable[[], float]
    ) -> None:
        self._subscription_manager = subscription_manager
        self._timeout = timeout or math.inf
        self._get_time = get_time
        self._start_time: float | None = None  # [s] of the active command
        if find_discovery_client_profile():  # such a client discovers no publisher until it subscribes
            subscription_manager.subscribe(CMD_VEL_TOPIC, _TWIST_TYPE)
        else:
            subscription_manager.subscribe(CMD_VEL_TOPIC, accepted_types=(_TWIST_TYPE, _TWIST_STAMPED_TYPE))

    @property
    def is_active(self) -> bool:
        """Whether a timeout has been started and not cancelled."""
        return self._start_time is not None

    @property
    def is_expired(self) -> bool:
        """Whether the active command is older than the timeout."""
        return self._start_time is not None and abs(self._get_time() - self._start_time) > self._timeout

    def decode_twist(self, message: ReceivedMessage) -> Twist:
        """Deserialize a `cmd_vel` message of either type."""
        msgtype = self._subscription_manager.get_message_type(CMD_VEL_TOPIC) or _TWIST_TYPE
        command: Twist | TwistStamped = deserialize_message(message.payload, import_message_class(msgtype))
        return getattr(command, "twist", command)

    def start_timeout(self, message: ReceivedMessage) -> None:
        """Make `message` the active command. Time that it spent in the queue counts towards the timeout."""
        age = max(0.0, (time.time_ns() - message.received_ns) / 1e9)
        self._start_time = self._get_time() - age

    def cancel_timeout(self) -> None:
        """Clear the active command."""
        self._start_time = None
