"""Writing a rosbag2 directory of MCAP files, which ROS 2 Humble and later read.

The `mcap` library encodes the records. A file grows only by whole chunks, so a killed process or a
full disk leaves everything up to the last flush readable.
"""

import os
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Self, cast

import yaml
from mcap.writer import Writer

from koopman_ros.errors import KoopmanError
from koopman_ros.io.files import PathLike, write_atomically
from koopman_ros.messages.definitions import find_installed_definition, generate_definition

# The library keeps each chunk's index in memory until its file is finished, and a logger flushes ten
# chunks a second for as long as it runs. Starting a new file after this many bounds the memory.
MAX_CHUNKS_PER_FILE = 4096

_CHUNK_BYTES = 1 << 20
_MESSAGE_HEADER_BYTES = 31
_METADATA_VERSION = 5  # the newest that Humble reads


@dataclass(frozen=True)
class _TopicDeclaration:
    name: str
    msgtype: str
    definition: str
    qos: str


@dataclass
class _FileSummary:
    """A storage file's entry in `metadata.yaml`. Times are receive times [ns]."""

    name: str
    message_count: int = 0
    first_ns: int = 0
    last_ns: int = 0


class _TransactionalFile:
    """The library's output stream: what it writes reaches the file on `commit`, entirely or not at all."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("xb", buffering=0)
        self._committed_size = 0
        self._pending = bytearray()

    def write(self, data: bytes) -> None:
        self._pending += data

    def tell(self) -> int:
        return self._committed_size + len(self._pending)

    def flush(self) -> None:
        self.commit()

    def commit(self, fsync: bool = False) -> None:
        """Append the pending bytes. On OSError the file is unchanged, and they stay pending."""
        written_size = 0
        try:
            while written_size < len(self._pending):
                written_size += self._file.write(self._pending[written_size:])
            if fsync:
                os.fsync(self._file.fileno())
        except OSError:
            with suppress(OSError):
                self._file.truncate(self._file.seek(self._committed_size))
            raise
        self._committed_size += written_size
        self._pending.clear()

    def close(self) -> None:
        self._file.close()


class BagWriter:
    """Writes serialised messages to a rosbag2 bag, without ROS.

    The bag is a directory of zstd-compressed MCAP files, which `kr.read` and ROS 2 Humble or later can read.
    The output is deterministic. If the process is killed or the disk fills up, all messages up to the last
    successful flush remain readable. Use it as a context manager, or call `close`.

    Args:
        directory: The bag directory. It must be empty or not exist; parent directories are created.
        name: The stem of the storage files, NAME_0.mcap, NAME_1.mcap and so on. The default is the name
            of `directory`; set it if the directory will be renamed.

    Attributes:
        directory: The bag directory.
        path: The storage file that is being written.

    Raises:
        KoopmanError: `directory` is not empty, or cannot be created.

    Example:
        >>> template = MessageTemplate("sensor_msgs/msg/JointState", ["position.knee"])
        >>> with BagWriter("walk") as bag:
        ...     bag.add_topic("/joint_states", template.msgtype)
        ...     bag.write("/joint_states", 20_000_000, template.pack(20_000_000, [0.5]))
    """

    def __init__(self, directory: PathLike, name: str | None = None) -> None:
        self.directory = Path(directory).expanduser()
        if self.directory.exists() and (not self.directory.is_dir() or any(self.directory.iterdir())):
            raise KoopmanError(f"{self.directory} already exists; choose another name, or remove it first")
        self._stem = name or self.directory.absolute().name
        self._topics: dict[str, _TopicDeclaration] = {}
        self._files: list[_FileSummary] = []
        self._message_counts: Counter[str] = Counter()
        self._chunk_topics: list[str] = []  # of each message in the current chunk
        self._chunk_times_ns: list[int] = []
        self._chunk_size = 0
        self._has_failed = False
        self._is_closed = False
        try:
            self.directory.mkdir(parents=True, exist_ok=True)
            self._start_file()
        except OSError as error:
            raise KoopmanError(f"cannot write {self.directory}: {error.strerror}") from None

    def add_topic(
        self,
        topic: str,
        msgtype: str,
        definition: str | None = None,
        *,
        latched: bool = False,
        reliable: bool = True,
    ) -> None:
        """Declare a topic, at any time before its first message. Declaring it again has no effect.

        Args:
            topic: The topic name, such as "/joint_states".
            msgtype: Its type name, such as "sensor_msgs/msg/JointState".
            definition: The type's `.msg` source followed by its dependencies, to embed in the bag. May be
                None for a standard or installed type.
            latched: Whether the recorded QoS durability is transient local instead of volatile.
            reliable: Whether the recorded QoS reliability is reliable instead of best effort.
        """
        if topic in self._topics:
            return
        definition = definition or generate_definition(msgtype) or find_installed_definition(msgtype) or ""
        self._topics[topic] = _TopicDeclaration(
            topic, msgtype, definition, _format_qos_profile(latched, reliable)
        )
        self._register_topic(self._topics[topic])

    def write(self, topic: str, received_ns: int, payload: bytes) -> None:
        """Append one message. Messages are buffered, and flushed automatically after every 1 MiB.

        Args:
            topic: A topic declared with `add_topic`.
            received_ns: The receive time [ns], which is stored as both the log time and the publish time.
            payload: The CDR-serialised message, from `MessageTemplate.pack` or rclpy's `serialize_message`.

        Raises:
            KeyError: `topic` was not declared.
            KoopmanError: The storage file cannot be written.
        """
        if self._chunk_count >= MAX_CHUNKS_PER_FILE:
            with self._report_write_errors():
                self._finish_file()
                self._start_file()
        self._writer.add_message(self._channel_ids[topic], received_ns, payload, received_ns)
        self._chunk_topics.append(topic)
        self._chunk_times_ns.append(received_ns)
        self._chunk_size += _MESSAGE_HEADER_BYTES + len(payload)
        if self._chunk_size >= _CHUNK_BYTES:
            self.flush()

    def flush(self) -> None:
        """Write the buffered messages to the file, so that they survive a crash of this process.

        Raises:
            KoopmanError: The storage file cannot be written. The next flush retries the same messages.
        """
        if self._chunk_times_ns:
            self._record_chunk()
        with self._report_write_errors():
            self._writer.flush()

    def close(self) -> None:
        """Flush, then write the MCAP summary and `metadata.yaml`. Closing again has no effect.

        Raises:
            KoopmanError: A file cannot be written. It is suppressed if an earlier write already raised one.
        """
        if self._is_closed:
            return
        self._is_closed = True
        suppressed_errors = [KoopmanError] if self._has_failed else []
        with closing(self._output), suppress(*suppressed_errors):
            self.flush()
            with self._report_write_errors():
                self._finish_file()
                self._write_metadata()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextmanager
    def _report_write_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._has_failed = True
            raise KoopmanError(
                f"cannot write {self.path}: {error.strerror}; the messages flushed earlier remain readable"
            ) from None

    def _start_file(self) -> None:
        path = self.directory / f"{self._stem}_{len(self._files)}.mcap"
        output = _TransactionalFile(path)
        if self._files:
            self._output.close()
        self.path = path
        self._output: _TransactionalFile = output
        self._files.append(_FileSummary(path.name))
        self._chunk_count = 0
        self._is_file_finished = False
        self._channel_ids: dict[str, int] = {}
        # Only `flush` ends a chunk, so that each is counted and committed.
        self._writer = Writer(cast(IO[bytes], output), chunk_size=sys.maxsize)
        self._writer.start("ros2", "koopman_ros")
        for topic in self._topics.values():
            self._register_topic(topic)
        output.commit()

    def _finish_file(self) -> None:
        if not self._is_file_finished:
            self._writer.finish()
            self._is_file_finished = True
        self._output.commit(fsync=True)

    def _register_topic(self, topic: _TopicDeclaration) -> None:
        schema_id = self._writer.register_schema(topic.msgtype, "ros2msg", topic.definition.encode())
        metadata = {"offered_qos_profiles": topic.qos}
        self._channel_ids[topic.name] = self._writer.register_channel(topic.name, "cdr", schema_id, metadata)

    def _record_chunk(self) -> None:
        """Add the current chunk to the counts and the time range in the metadata."""
        file = self._files[-1]
        first_ns = int(min(self._chunk_times_ns))
        file.first_ns = min(file.first_ns, first_ns) if file.message_count else first_ns
        file.last_ns = max(file.last_ns, int(max(self._chunk_times_ns)))
        file.message_count += len(self._chunk_times_ns)
        self._message_counts.update(self._chunk_topics)
        self._chunk_topics.clear()
        self._chunk_times_ns.clear()
        self._chunk_size = 0
        self._chunk_count += 1

    def _write_metadata(self) -> None:
        topics = [
            {
                "topic_metadata": {
                    "name": topic.name,
                    "type": topic.msgtype,
                    "serialization_format": "cdr",
                    "offered_qos_profiles": topic.qos,
                },
                "message_count": self._message_counts[topic.name],
            }
            for topic in self._topics.values()
        ]
        information = {
            "version": _METADATA_VERSION,
            "storage_identifier": "mcap",
            **_describe_extent(self._files),
            "topics_with_message_count": topics,
            "compression_format": "",
            "compression_mode": "",
            "relative_file_paths": [file.name for file in self._files],
            "files": [{"path": file.name, **_describe_extent([file])} for file in self._files],
        }
        with write_atomically(self.directory / "metadata.yaml") as temporary_path:
            temporary_path.write_text(
                yaml.safe_dump({"rosbag2_bagfile_information": information}, sort_keys=False)
            )


def _describe_extent(files: list[_FileSummary]) -> dict[str, object]:
    """Return the time range and message count of `files`, with the keys of `metadata.yaml`."""
    first_ns = min((file.first_ns for file in files if file.message_count), default=0)
    last_ns = max(file.last_ns for file in files)
    return {
        "starting_time": {"nanoseconds_since_epoch": first_ns},
        "duration": {"nanoseconds": last_ns - first_ns},
        "message_count": sum(file.message_count for file in files),
    }


def _format_qos_profile(latched: bool, reliable: bool) -> str:
    """Format the offered QoS profile as Humble does, with numeric policy values."""
    infinite_duration = "\n    sec: 9223372036\n    nsec: 854775807"
    return (
        "- history: 1\n"
        "  depth: 10\n"
        f"  reliability: {1 if reliable else 2}\n"
        f"  durability: {1 if latched else 2}\n"
        f"  deadline:{infinite_duration}\n"
        f"  lifespan:{infinite_duration}\n"
        "  liveliness: 1\n"
        f"  liveliness_lease_duration:{infinite_duration}\n"
        "  avoid_ros_namespace_conventions: false"
    )
