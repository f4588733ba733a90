"""RViz markers for the forecast paths of a robot's limb tips, such as its feet."""

import math
import time
from typing import TYPE_CHECKING

import numpy as np
from geometry_msgs.msg import Point
from std_msgs.msg import ColorRGBA, String
from visualization_msgs.msg import Marker, MarkerArray

from koopman_ros.errors import KoopmanError
from koopman_ros.nodes.support.base_node import BaseNode
from koopman_ros.nodes.support.qos import LATCHED_QOS

if TYPE_CHECKING:
    from koopman_ros.serving.forecaster import Forecast, Forecaster
    from koopman_ros.serving.forward_kinematics import ForwardKinematics

PUBLISH_PERIOD = 0.1  # [s]
MAX_POINT_COUNT = 60  # in one path
LINE_WIDTH = 0.004  # [m]
SPHERE_DIAMETER = 0.02  # [m]
COLORS = ((0.82, 0.29, 0.36), (0.18, 0.53, 0.67), (0.93, 0.68, 0.29), (0.4, 0.7, 0.4))


class MarkerPublisher:
    """Publishes `forecast/markers`, in the frame of the root link of the URDF on `robot_description`."""

    def __init__(self, node: BaseNode) -> None:
        self._node = node
        self._urdf = ""
        self._kinematics: ForwardKinematics | None = None
        self._kinematics_urdf = ""  # this and the next are the inputs from which `_kinematics` was created
        self._kinematics_forecaster: Forecaster | None = None
        self._next_publish_time = 0.0  # steady time [s]
        self._publisher = node.create_publisher(MarkerArray, "forecast/markers", 1)
        node.create_subscription(String, "robot_description", self._store_urdf, LATCHED_QOS)

    @property
    def has_subscribers(self) -> bool:
        """Whether `forecast/markers` has a subscriber."""
        return bool(self._publisher.get_subscription_count())

    def publish_forecast(self, forecast: "Forecast", forecaster: "Forecaster") -> None:
        """Publish the paths of `forecast`, if there is a subscriber and `PUBLISH_PERIOD` has elapsed."""
        now = time.monotonic()
        if now < self._next_publish_time or not self.has_subscribers:
            return
        self._next_publish_time = now + PUBLISH_PERIOD
        if self._kinematics_urdf != self._urdf or self._kinematics_forecaster is not forecaster:
            self._kinematics_urdf = self._urdf
            self._kinematics_forecaster = forecaster
            try:
                self._kinematics = self._create_kinematics(forecaster)
            except KoopmanError as error:
                self._kinematics = None
                self._node.get_logger().warning(f"no markers: {error}")
        if self._kinematics is None:
            return

        states = np.vstack([forecast.history[-1:], forecast.states])
        stride = math.ceil(len(states) / MAX_POINT_COUNT)
        paths = self._kinematics.compute_tip_positions(states[::stride])
        markers = []
        for tip_index, (tip_name, path) in enumerate(paths.items()):
            markers += _create_path_markers(tip_index, tip_name, path)
        for marker in markers:
            marker.header.frame_id = self._kinematics.root_link
            marker.header.stamp.sec, marker.header.stamp.nanosec = divmod(forecast.stamp_ns, 10**9)
        self._publisher.publish(MarkerArray(markers=markers))

    def _store_urdf(self, message: String) -> None:
        self._urdf = message.data

    def _create_kinematics(self, forecaster: "Forecaster") -> "ForwardKinematics":
        from koopman_ros.serving.forward_kinematics import ForwardKinematics

        if not self._urdf:
            topic = self._node.resolve_topic_name("robot_description")
            raise KoopmanError(f"no URDF has been received on {topic}")
        fields = [forecaster.sampler.channel_paths[name].field for name in forecaster.model.state_names]
        joint_columns = {
            field.removeprefix("position."): column
            for column, field in enumerate(fields)
            if field.startswith("position.")
        }
        kinematics = ForwardKinematics(self._urdf, joint_columns)
        if not kinematics.compute_tip_positions(np.zeros((1, len(fields)))):
            raise KoopmanError("the model lacks the joint positions of every limb in robot_description")
        return kinematics


def _create_path_markers(tip_index: int, tip_name: str, path: np.ndarray) -> list[Marker]:
    """Create a line along `path`, of shape (points, 3) [m], and a sphere at its first point."""
    points = [Point(x=x, y=y, z=z) for x, y, z in path.tolist()]
    red, green, blue = COLORS[tip_index % len(COLORS)]
    color = ColorRGBA(r=red, g=green, b=blue, a=1.0)
    line = Marker(ns=tip_name, id=0, type=Marker.LINE_STRIP, color=color, points=points)
    line.scale.x = LINE_WIDTH
    sphere = Marker(ns=tip_name, id=1, type=Marker.SPHERE, color=color)
    sphere.pose.position = points[0]
    sphere.scale.x = sphere.scale.y = sphere.scale.z = SPHERE_DIAMETER
    line.lifetime.sec = sphere.lifetime.sec = 1
    return [line, sphere]
