"""The process whose exit ends a launch, and the notification that nodes send to it.

A launch file's `respawn` cannot distinguish a killed node from one that finished or rejected its input.
In the latter two cases the node notifies this process, at a socket address derived from KOOPMAN_LAUNCH.
"""

import atexit
import functools
import os
import signal
import socket
import sys
from contextlib import suppress
from pathlib import Path

_EXECUTABLE_SUFFIX = "_node"
_MAX_LAUNCH_ID_LENGTH = 80  # a Unix socket address holds at most 107 bytes


def is_node_executable() -> bool:
    """Return whether this process was started as one of this package's node executables."""
    script_name = Path(sys.argv[0]).name
    module_path = Path(__file__).parent / f"{script_name.removesuffix(_EXECUTABLE_SUFFIX)}.py"
    return script_name.endswith(_EXECUTABLE_SUFFIX) and os.path.isfile(module_path)


def set_end_launch_on_exit(is_enabled: bool) -> None:
    """Set whether the launch ends when Python exits, instead of respawning this node.

    It has no effect outside a launch.
    """
    atexit.unregister(_send_end_notification)
    if is_enabled and _get_socket_address():
        atexit.register(_send_end_notification)


@functools.cache
def _get_socket_address() -> str:
    """Return the launch's abstract socket address, which needs no file, or "" outside a launch."""
    launch_id = os.environ.pop("KOOPMAN_LAUNCH", "")  # removed, so that child processes cannot end the launch
    return f"\0koopman_ros/{launch_id[-_MAX_LAUNCH_ID_LENGTH:]}" if launch_id else ""


def _send_end_notification() -> None:
    # The launch responds with SIGINT, which must not replace this process's exit status.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # If the address is not bound yet, the node is respawned and sends again.
    with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
        sender.sendto(b"end", _get_socket_address())


def main() -> None:
    """Exit once a node sends its notification."""
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, lambda *_: os._exit(0))
    address = _get_socket_address()
    if not address:
        sys.exit("error: launch_end is for the package's launch files, which set KOOPMAN_LAUNCH")
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as listener:
        listener.bind(address)
        listener.recv(1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Python removes the handler while it exits
