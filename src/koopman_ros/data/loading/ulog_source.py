"""The log format for PX4's ULog files."""

from collections.abc import Sequence
from pathlib import Path
from typing import Self

from koopman_ros.data.loading.joined_source import JoinedSource
from koopman_ros.data.loading.log_source import DefaultSelection, ReadOptions
from koopman_ros.data.loading.table_source import TableSource
from koopman_ros.data.patterns import match_channels

_QUATERNION = [f"vehicle_attitude.q[{index}]" for index in range(4)]
# Each list contains alternatives, of which the first that varies is used. They differ between PX4 versions.
_STATE_PATTERNS = (
    ["vehicle_local_position.?,vehicle_local_position.v?"],
    ["vehicle_attitude.q"],
    ["vehicle_angular_velocity.xyz", "vehicle_attitude.*speed", "sensor_combined.gyro_rad"],
)
_INPUT_PATTERNS = (
    "actuator_motors.control,actuator_servos.control",
    "actuator_motors.control",
    "actuator_controls_0.control",
    "vehicle_torque_setpoint.xyz,vehicle_thrust_setpoint.xyz",
    "actuator_outputs.output",
)


class ULogSource(JoinedSource):
    """A ULog file, whose channels are named TOPIC.FIELD."""

    suffixes = (".ulg", ".ulog")

    @classmethod
    def open_sources(cls, path: Path, options: ReadOptions) -> list[Self]:
        """Return the file as a single source."""
        from koopman_ros.tables.ulog_reader import read_ulog

        notes: list[str] = []
        parts = []
        for topic, table in read_ulog(path, notes).items():
            part = TableSource(path, table, None)
            part.topic = topic
            parts.append(part)
        return [cls(str(path), parts, notes)]

    def scan_channels(self, patterns: Sequence[str], strict: bool = False) -> None:
        """Scan all topics."""
        if self.topics:
            return
        super().scan_channels(patterns)
        if self.channels.keys() >= set(_QUATERNION):
            self.topics["vehicle_attitude"].quaternions = [_QUATERNION]

    def get_default_selection(self) -> DefaultSelection:
        """Return the vehicle's pose and twist, and the actuator controls."""
        self.scan_channels(["*"])
        states = [name for patterns in _STATE_PATTERNS for name in self._find_varying_channels(patterns)]
        if not states:
            topic = max(self.topics.values(), key=lambda topic: topic.message_count)
            states = [channel.name for channel in topic.channels if "timestamp" not in channel.field]
        inputs = self._find_varying_channels(_INPUT_PATTERNS)
        return DefaultSelection(
            states, inputs, drop_constant_states=True, input_reason="the actuator controls"
        )

    def _find_varying_channels(self, patterns: Sequence[str]) -> list[str]:
        for pattern in patterns:
            names = [
                name for name in match_channels(pattern, self.channels) if self.channels[name].value_range
            ]
            if names:
                return names
        return []
