import json
from types import SimpleNamespace

import pytest

from koopman_ros.serving import heartbeats
from koopman_ros.serving.heartbeats import HEARTBEAT_TIMEOUT, HeartbeatTable, Restart


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    clock = SimpleNamespace(now=100.0, monotonic=lambda: clock.now, time_ns=lambda: round(clock.now * 1e9))
    monkeypatch.setattr(heartbeats, "time", clock)
    return clock


def create_plant_and_logger(plant_state="running"):
    """Return the tables of a plant with progress 7, and of a logger that has received its heartbeat."""
    plant = HeartbeatTable("plant", 1, is_required_by_sweep=True)
    logger = HeartbeatTable("logger", 2)
    plant.update_progress(7)
    plant.local_run.state = plant_state
    assert logger.merge_heartbeat(plant.serialize_heartbeat()) == []
    return plant, logger


@pytest.mark.parametrize("plant_sends_first", [True, False])
@pytest.mark.parametrize(("checksum", "expected_progress"), [(1, (7,)), (5, ())])
def test_restart_is_reported_once_per_node_and_only_equal_settings_resume(
    clock, plant_sends_first, checksum, expected_progress
):
    _, logger = create_plant_and_logger()
    clock.now += 12.5
    plant = HeartbeatTable("plant", checksum)
    exchanges = [(plant, logger), (logger, plant)]
    if not plant_sends_first:
        exchanges.reverse()
    reports = []
    for _ in range(3):
        for sender, receiver in exchanges:
            restarts = receiver.merge_heartbeat(sender.serialize_heartbeat())
            reports += [(receiver.node_name, restart) for restart in restarts]
        clock.now += 1
    assert sorted(reports) == [("logger", Restart("plant", 12.5)), ("plant", Restart("plant", 12.5))]
    assert plant.local_run.progress == expected_progress


def test_progress_survives_a_run_that_never_received_it_and_a_stale_table(clock):
    plant, stale_table = create_plant_and_logger()
    plant.update_progress(8)
    current_table = HeartbeatTable("gait", 3)
    current_table.merge_heartbeat(plant.serialize_heartbeat())
    clock.now += 1
    current_table.merge_heartbeat(HeartbeatTable("plant", 1).serialize_heartbeat())
    clock.now += 1
    third_plant = HeartbeatTable("plant", 1)
    for sender in (stale_table, current_table, stale_table):
        third_plant.merge_heartbeat(sender.serialize_heartbeat())
    assert (third_plant.local_run.progress, third_plant.local_run.downtime) == ((8,), 1.0)


def test_run_after_a_finished_run_is_not_a_restart(clock):
    _, logger = create_plant_and_logger("finished")
    clock.now += 1
    plant = HeartbeatTable("plant", 1)
    for sender, receiver in [(logger, plant), (plant, logger), (logger, plant)]:
        assert receiver.merge_heartbeat(sender.serialize_heartbeat()) == []
    assert plant.local_run.progress == ()


@pytest.mark.parametrize(("state", "expected_names"), [("running", ["plant"]), ("interrupted", [])])
def test_only_a_node_without_a_clean_shutdown_is_unresponsive(clock, state, expected_names):
    _, logger = create_plant_and_logger(state)
    assert logger.find_unresponsive_nodes() == []
    clock.now += 2 * HEARTBEAT_TIMEOUT
    assert logger.find_unresponsive_nodes() == expected_names


@pytest.mark.parametrize("text", ["", "lap 3", '["plant", {"plant": {}}]', '["plant", {}]'])
def test_malformed_heartbeat_is_ignored(text):
    table = HeartbeatTable("logger", 2)
    assert (table.merge_heartbeat(text), table.receive_times) == ([], {})


def test_heartbeat_keys_are_stable():
    heartbeat = json.loads(HeartbeatTable("plant", 1).serialize_heartbeat())
    expected_run = {"job": 1, "awaited": False, "started": 10**11, "seen": 10**11, "state": "running"}
    assert heartbeat == ["plant", {"plant": expected_run | {"progress": [], "gap": None}}]
