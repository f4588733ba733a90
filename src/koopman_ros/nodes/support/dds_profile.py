"""Fast DDS settings with which a restarted node quickly resumes communication.

They address these defaults:

- A new process gets the lowest free port, which is that of the killed process. It creates a new
  shared-memory segment there, while every publisher on the machine continues to write to the old one
  (https://github.com/eProsima/Fast-DDS/issues/5053).
- A new participant may discover a running one only from that one's next announcement, up to 3 s later.
- It then delivers nothing on a reliable topic until the publisher's next heartbeat, another 3 s later.
- A client of a discovery server discovers only the topics that it already subscribes to.
"""

import os
import random
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import NamedTuple


class _FastDdsVersion(NamedTuple):
    library_name: bytes
    profile_variable: str  # the environment variable that names a profile file
    heartbeat_tag: str  # the XML tag of the heartbeat period


_VERSIONS = (
    _FastDdsVersion(b"libfastdds.so", "FASTDDS_DEFAULT_PROFILES_FILE", "heartbeat_period"),  # 3.x
    _FastDdsVersion(b"libfastrtps.so", "FASTRTPS_DEFAULT_PROFILES_FILE", "heartbeatPeriod"),  # 2.x
)
PROFILE_VARIABLES = [version.profile_variable for version in _VERSIONS]

# Offsets within a domain's 250 ports.
DISCOVERY_PORT_OFFSET = 10
LAST_PORT_OFFSET = 249
_DATA_PORT_OFFSETS = range(131, 241, 2)  # odd ports carry data; other programs allocate upwards from 11
_PARTICIPANT_PORT_GAIN = 2
_CONCURRENT_START_MARGIN = 8  # participants that may start between the choice of a port and its use
_MAX_PORT = 65535
_PROFILE_TEMPLATE = """<?xml version="1.0"?>
<profiles xmlns="http://www.eprosima.com">
  <participant profile_name="koopman_ros" is_default_profile="true"><rtps>
    <port><offsetd3>{offset}</offsetd3></port>
    <builtin><discovery_config>
      <leaseAnnouncement><sec>0</sec><nanosec>500000000</nanosec></leaseAnnouncement>
    </discovery_config></builtin>
  </rtps></participant>
  <data_writer profile_name="koopman_ros" is_default_profile="true">
    <times><{heartbeat_tag}><sec>0</sec><nanosec>200000000</nanosec></{heartbeat_tag}></times>
  </data_writer>
</profiles>
"""


@contextmanager
def apply_dds_profile(domain_id: int) -> Iterator[None]:
    """Apply the settings to a participant that is created in the block, unless the user has a profile.

    Enter it after `rclpy.init`, around the creation of the process's first node.
    """
    version = _detect_fast_dds_version()
    with ExitStack() as stack:
        stack.enter_context(_set_environment_variable("ROS_SUPER_CLIENT", "TRUE"))
        if version and not _find_user_profiles():
            offset = _select_data_port_offset(domain_id)
            file = stack.enter_context(NamedTemporaryFile("w", suffix=".xml"))
            file.write(_PROFILE_TEMPLATE.format(offset=offset, heartbeat_tag=version.heartbeat_tag))
            file.flush()
            stack.enter_context(_set_environment_variable(version.profile_variable, file.name))
        yield


def find_discovery_client_profile() -> Path | None:
    """Return the user's profile if it sets `discoveryProtocol` to CLIENT, as opposed to SUPER_CLIENT."""
    for path in _find_user_profiles():
        with suppress(OSError):
            content = re.sub(rb"(?s)<!--.*?-->", b"", path.read_bytes())
            if set(re.findall(rb"<discoveryProtocol>\s*(\w+)", content)) == {b"CLIENT"}:
                return path
    return None


def compute_base_port(domain_id: int) -> int:
    """Return the first of the 250 UDP ports that RTPS assigns to a domain."""
    return 7400 + 250 * domain_id


def _detect_fast_dds_version() -> _FastDdsVersion | None:
    """Return the version that is loaded in this process, or None for other middleware or without /proc."""
    with suppress(FileNotFoundError):
        memory_map = Path("/proc/self/maps").read_bytes()
        for version in _VERSIONS:
            if version.library_name in memory_map:
                return version
    return None


def _find_user_profiles() -> list[Path]:
    paths = [Path(os.environ[variable]) for variable in PROFILE_VARIABLES if os.environ.get(variable)]
    return [*paths, *Path().glob("DEFAULT_FAST*_PROFILES.xml")]


def _select_data_port_offset(domain_id: int) -> int:
    """Return an `offsetd3` for which the next participant's data port has no shared-memory segment yet.

    That port is base port + offsetd3 + 2 * participant id, and the id is the lowest whose discovery port
    is free.
    """
    base_port = compute_base_port(domain_id)
    bound_ports = _read_bound_udp_ports()
    id_offset = 0
    while base_port + DISCOVERY_PORT_OFFSET + id_offset in bound_ports:
        id_offset += _PARTICIPANT_PORT_GAIN
    segment_ports = {path.name.rpartition("port")[2] for path in Path("/dev/shm").glob("fast*_port*")}
    excess = max(0, base_port + LAST_PORT_OFFSET - _MAX_PORT)  # the last domain has fewer ports
    ports = [base_port + offset - excess for offset in _DATA_PORT_OFFSETS]

    def count_unused_ports(index: int) -> int:
        """Count consecutive unused ports from `ports[index]`; a concurrent start increments the id."""
        window = ports[index : index + _CONCURRENT_START_MARGIN]
        is_used = [str(port) in segment_ports or port in bound_ports for port in window]
        return [*is_used, True].index(True)

    index = max(random.sample(range(len(ports)), len(ports)), key=count_unused_ports)
    return max(DISCOVERY_PORT_OFFSET + 1, ports[index] - base_port - id_offset)


def _read_bound_udp_ports() -> set[int]:
    with suppress(OSError):
        rows = Path("/proc/net/udp").read_text().splitlines()[1:]
        return {int(row.split()[1].rpartition(":")[2], 16) for row in rows}
    return set()


@contextmanager
def _set_environment_variable(name: str, value: str) -> Iterator[None]:
    previous = os.environ.get(name)
    os.environ[name] = value
    try:
        yield
    finally:
        if previous is None:
            del os.environ[name]
        else:
            os.environ[name] = previous
