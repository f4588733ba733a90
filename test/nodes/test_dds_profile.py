"""Fast DDS ports, and discovery through a server on loopback."""

import os
import socket
import sys
from contextlib import suppress
from pathlib import Path

import koopman_ros as kr
from koopman_ros.nodes.support.dds_profile import PROFILE_VARIABLES

SERVER_PROGRAM = """
import rclpy
rclpy.init(signal_handler_options=rclpy.SignalHandlerOptions.NO)
rclpy.spin(rclpy.create_node("server"))
"""
SERVER_PROFILE = """<profiles xmlns="http://www.eprosima.com">
<transport_descriptors><transport_descriptor><transport_id>loopback</transport_id><type>UDPv4</type>
<interfaceWhiteList><address>127.0.0.1</address></interfaceWhiteList>
</transport_descriptor></transport_descriptors>
<participant profile_name="server" is_default_profile="true"><rtps>
<userTransports><transport_id>loopback</transport_id></userTransports>
<useBuiltinTransports>false</useBuiltinTransports>
<prefix>44.53.00.5f.45.50.52.4f.53.49.4d.41</prefix>
<builtin><discovery_config><discoveryProtocol>SERVER</discoveryProtocol></discovery_config>
<metatrafficUnicastLocatorList><locator><udpv4><address>127.0.0.1</address><port>{port}</port>
</udpv4></locator>
</metatrafficUnicastLocatorList></builtin></rtps></participant></profiles>"""
CLIENT_PROFILE = """<profiles xmlns="http://www.eprosima.com">
<participant profile_name="client" is_default_profile="true"><rtps><builtin><discovery_config>
<discoveryProtocol>CLIENT</discoveryProtocol>
</discovery_config></builtin></rtps></participant></profiles>"""


def read_udp_ports(pid):
    """Return the UDP ports that a process has bound."""
    sockets = set()
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            sockets.add(os.readlink(descriptor))
    rows = [row.split() for row in Path("/proc/net/udp").read_text().splitlines()[1:]]
    return {int(row[1].rpartition(":")[2], 16) for row in rows if f"socket:[{row[9]}]" in sockets}


def test_data_port_avoids_stale_segments_for_a_nonzero_participant_id(graph):
    base_port = 7400 + 250 * int(os.environ["ROS_DOMAIN_ID"])  # the probe node is participant 0
    ports = range(base_port + 131, base_port + 249, 2)
    free_port = next(port for port in ports if not any(Path("/dev/shm").glob(f"fast*_port{port}")))
    segments = [Path(f"/dev/shm/fast_test{os.getpid()}_port{port}") for port in ports if port != free_port]
    try:
        for segment in segments:
            segment.touch()
        process = graph.start_node("gait")
        graph.wait_for_status("gait")
    finally:
        for segment in segments:
            segment.unlink(missing_ok=True)
    assert read_udp_ports(process.pid).intersection(ports) == {free_port}


def test_logger_records_behind_a_discovery_server(graph, tmp_path, monkeypatch):
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    (tmp_path / "server.xml").write_text(SERVER_PROFILE.format(port=port))
    environment = os.environ | dict.fromkeys(PROFILE_VARIABLES, str(tmp_path / "server.xml"))
    # LOCALHOST adds a locator that a server rejects. Its profile restricts it to loopback instead.
    environment["ROS_AUTOMATIC_DISCOVERY_RANGE"] = "SYSTEM_DEFAULT"
    server_process = graph.start_process([sys.executable, "-c", SERVER_PROGRAM], env=environment)
    graph.wait_until(lambda: port in read_udp_ports(server_process.pid))
    monkeypatch.setenv("ROS_DISCOVERY_SERVER", f"127.0.0.1:{port}")
    logger = graph.start_node("logger", out=tmp_path / "bags", autostart=False, episodes=1)
    graph.start_node("msd", episodes=1, duration=1.0, real_time_factor=5.0, subscribers=1)
    graph.wait_until(lambda: logger.poll() == 0, 60.0)
    assert kr.read(tmp_path / "bags").row_count == 10
    assert "logger" not in graph.node.get_node_names()  # the probe does not use the server


def test_logger_rejects_a_discovery_client_profile(graph, tmp_path, monkeypatch):
    (tmp_path / "client.xml").write_text(CLIENT_PROFILE)
    for variable in PROFILE_VARIABLES:
        monkeypatch.setenv(variable, str(tmp_path / "client.xml"))
    assert "set it to SUPER_CLIENT" in graph.start_node("logger", out=tmp_path / "bags").expect_error()
