"""A plant's complete ROS graph, with one process per node, and a probe node that records its topics."""

import json
import struct
import sys
import time
from pathlib import Path

from diagnostic_msgs.msg import DiagnosticArray
from sensor_msgs.msg import JointState
from std_msgs.msg import String
from trajectory_msgs.msg import JointTrajectory

from koopman_ros.bags.reader import BagReader
from koopman_ros.nodes.support.qos import EPISODE_QOS, STREAM_QOS

sys.path.append(str(Path(__file__).parents[1] / "test"))
from ros_graph import Graph


def read_stamp_ns(payload):
    seconds, nanoseconds = struct.unpack_from("<iI", payload, 4)
    return seconds * 10**9 + nanoseconds


class LiveGraph(Graph):
    """The nodes of `node_parameters`, the plant first, and a logger that writes to `directory`/bags."""

    def __init__(self, directory, node_parameters):
        directory.mkdir()
        super().__init__(directory)
        self.plant_name = next(iter(node_parameters))
        self.bag_directory = directory / "bags"
        self.node_parameters = node_parameters | {"logger": {"out": self.bag_directory, "autostart": False}}
        self.processes = {}
        self.episodes = []  # the latest announcement of each episode
        self.diagnostics = {}  # the latest values, by node name
        self.forecast_stamps = []  # the start stamp of each forecast
        self.latest_stamps = {}  # of "forecast" and "setpoint"
        subscribe = self.node.create_subscription
        namespace = f"/{self.plant_name}"
        subscribe(String, f"{namespace}/episode", self._handle_episode, EPISODE_QOS)
        subscribe(DiagnosticArray, "/diagnostics", self._handle_diagnostics, 100)
        subscribe(JointState, f"{namespace}/setpoint", self._handle_setpoint, STREAM_QOS, raw=True)
        subscribe(
            JointTrajectory, f"{namespace}/forecast/joints", self._handle_forecast, STREAM_QOS, raw=True
        )

    def launch_node(self, name):
        self.diagnostics.pop(name, None)
        self.processes[name] = self.start_node(
            name, namespace=f"/{self.plant_name}", **self.node_parameters[name]
        )

    def launch_all_nodes(self):
        """Launch the plant last, once the predictor has loaded the trainer's model."""
        other_names = [name for name in self.node_parameters if name != self.plant_name]
        for name in other_names:
            self.launch_node(name)
        self.wait_until(lambda: self.diagnostics.keys() >= set(other_names), timeout=600)
        if "predictor" in other_names:
            self.wait_until(lambda: "model" in self.diagnostics["predictor"], timeout=3600)
        self.launch_node(self.plant_name)

    def stop_all_nodes(self):
        for name in self.node_parameters:
            self.processes[name].stop()

    def spin_for(self, seconds):
        deadline = time.monotonic() + seconds
        self.wait_until(lambda: time.monotonic() > deadline, timeout=seconds + 1)

    def get_restart_count(self, name):
        """Return the number of restarts in the graph that node `name` last reported."""
        return int(self.diagnostics.get(name, {}).get("restarts", 0))

    def read_logged_stamps(self, topics):
        """Yield, for each bag, the stamps on each of `topics`."""
        for bag_path in sorted(self.bag_directory.iterdir()):
            bag = BagReader(bag_path)
            stamps = {f"/{self.plant_name}/{topic}": [] for topic in topics}
            for message in bag.iterate_messages([name for name in stamps if name in bag.topics]):
                stamps[message.topic.name].append(read_stamp_ns(message.payload))
            yield dict(zip(topics, stamps.values(), strict=True))

    def _handle_episode(self, message):
        episode = json.loads(message.data)
        del episode["settings"]
        if "end_ns" in episode and self.episodes and self.episodes[-1]["start_ns"] == episode["start_ns"]:
            self.episodes.pop()
        self.episodes.append(episode)

    def _handle_diagnostics(self, message):
        for status in message.status:
            node_name = status.name.rpartition("/")[2]
            self.diagnostics[node_name] = {entry.key: entry.value for entry in status.values}

    def _handle_setpoint(self, payload):
        self.latest_stamps["setpoint"] = read_stamp_ns(payload)

    def _handle_forecast(self, payload):
        stamp_ns = read_stamp_ns(payload)
        self.latest_stamps["forecast"] = stamp_ns
        self.forecast_stamps.append(stamp_ns)
