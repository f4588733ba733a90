"""State that the nodes of a namespace replicate among themselves, so that a restarted node can resume.

Every heartbeat carries the sender's whole table. The state therefore survives while any one node runs,
and no file persists into the next launch.
"""

import time
from typing import Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError

HEARTBEAT_TOPIC = "_roster"  # ROS tools hide names that begin with an underscore
HEARTBEAT_PERIOD = 0.2  # [s]
HEARTBEAT_TIMEOUT = 1.0  # [s] without a heartbeat, after which a node is unresponsive
RESTART_DETECTION_TIMEOUT = 3.5  # [s] for a starting node to receive the record of its previous run

# The JSON key of each field of `NodeRun` in a heartbeat message.
_MESSAGE_KEYS = {
    "settings_checksum": "job",
    "is_required_by_sweep": "awaited",
    "first_heartbeat_ns": "started",
    "last_heartbeat_ns": "seen",
    "state": "state",
    "progress": "progress",
    "downtime": "gap",
}


class NodeRun(BaseModel):
    """The record of one run of a node. Times are on the system clock of that node's machine.

    Attributes:
        settings_checksum: Identifies the node's task. Only a run with the same checksum inherits `progress`.
        is_required_by_sweep: Whether a plant delays its next episode while this node is unresponsive.
        first_heartbeat_ns: Time of the first heartbeat [ns].
        last_heartbeat_ns: Time of the latest heartbeat [ns].
        state: Whether the node is running, and otherwise why it shut down.
        progress: The values that the next run needs to resume. Merging keeps the lexicographic maximum.
        downtime: Time from the previous run's last heartbeat to this run's first [s], if it is a restart.
    """

    model_config = ConfigDict(alias_generator=_MESSAGE_KEYS.__getitem__, populate_by_name=True)

    settings_checksum: int
    is_required_by_sweep: bool = False
    first_heartbeat_ns: int = 0
    last_heartbeat_ns: int = 0
    state: Literal["running", "interrupted", "finished"] = "running"
    progress: tuple[int, ...] = ()
    downtime: float | None = None

    def merge_record(self, other: "NodeRun") -> None:
        """Merge another record of this run, or the record of an earlier run of the same node."""
        downtime = other.downtime
        if other.first_heartbeat_ns < self.first_heartbeat_ns:
            if other.state == "finished":
                return
            downtime = max(0, self.first_heartbeat_ns - other.last_heartbeat_ns) / 1e9
        elif other.last_heartbeat_ns > self.last_heartbeat_ns:
            self.last_heartbeat_ns = other.last_heartbeat_ns
            self.state = other.state
        if downtime is not None:
            self.downtime = downtime if self.downtime is None else min(downtime, self.downtime)
        if other.settings_checksum == self.settings_checksum:
            self.progress = max(self.progress, other.progress)


class Restart(NamedTuple):
    """A detected restart of a node."""

    node_name: str
    downtime: float  # [s]

    def __str__(self) -> str:
        return f"{self.node_name} was restarted, after a gap of {self.downtime:.1f} s"


class _Heartbeat(NamedTuple):
    sender_name: str
    runs: dict[str, NodeRun]


_HEARTBEAT_ADAPTER = TypeAdapter(_Heartbeat)


class HeartbeatTable:
    """One node's copy of the latest run of every node in its namespace.

    Attributes:
        node_name: The name of the node that owns this copy.
        local_run: The record of that node's current run.
        receive_times: The steady time of the latest heartbeat from each other node [s].
    """

    def __init__(self, node_name: str, settings_checksum: int, is_required_by_sweep: bool = False) -> None:
        self.node_name = node_name
        self.local_run = NodeRun(
            settings_checksum=settings_checksum, is_required_by_sweep=is_required_by_sweep
        )
        self.receive_times: dict[str, float] = {}
        self._runs = {node_name: self.local_run}

    def update_progress(self, *progress: int) -> bool:
        """Store `progress` if it exceeds the local run's, and return whether it did."""
        has_increased = progress > self.local_run.progress
        if has_increased:
            self.local_run.progress = progress
        return has_increased

    def serialize_heartbeat(self) -> str:
        """Timestamp the local run, and return the table as a JSON heartbeat."""
        run = self.local_run
        run.last_heartbeat_ns = max(time.time_ns(), run.last_heartbeat_ns + 1)
        run.first_heartbeat_ns = run.first_heartbeat_ns or run.last_heartbeat_ns
        return _HEARTBEAT_ADAPTER.dump_json(_Heartbeat(self.node_name, self._runs), by_alias=True).decode()

    def merge_heartbeat(self, text: str) -> list[Restart]:
        """Merge a JSON heartbeat into the table. Malformed text is ignored.

        Returns:
            The restarts that were not known before, including that of the local node.
        """
        try:
            heartbeat = _HEARTBEAT_ADAPTER.validate_json(text)
        except ValidationError:
            return []
        if heartbeat.sender_name != self.node_name and heartbeat.sender_name in heartbeat.runs:
            self.receive_times[heartbeat.sender_name] = time.monotonic()
        self.local_run.first_heartbeat_ns = self.local_run.first_heartbeat_ns or time.time_ns()
        restarts = [self._merge_run(name, run) for name, run in heartbeat.runs.items()]
        return [restart for restart in restarts if restart is not None]

    def find_unresponsive_nodes(self) -> list[str]:
        """Return the nodes required by a sweep whose heartbeat has timed out without a clean shutdown."""
        now = time.monotonic()
        return [
            name
            for name, receive_time in self.receive_times.items()
            if now - receive_time > HEARTBEAT_TIMEOUT
            and self._runs[name].is_required_by_sweep
            and self._runs[name].state == "running"
        ]

    def _merge_run(self, node_name: str, received_run: NodeRun) -> Restart | None:
        stored_run = self._runs.setdefault(node_name, received_run)
        is_local = stored_run is self.local_run
        if received_run.first_heartbeat_ns > stored_run.first_heartbeat_ns:
            if is_local:
                return None  # another node has the same name
            is_unreported = True
            received_run.merge_record(stored_run)
            self._runs[node_name] = received_run
        else:
            is_unreported = is_local and stored_run.downtime is None
            stored_run.merge_record(received_run)
        downtime = self._runs[node_name].downtime
        return Restart(node_name, downtime) if is_unreported and downtime is not None else None
