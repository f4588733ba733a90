"""The node that collects the demo's live forecasts."""

from typing import Any

import numpy as np
from std_msgs.msg import Float64MultiArray

from koopman_ros.io.settings import Settings
from koopman_ros.nodes.support.base_node import BaseNode, ParameterValues
from koopman_ros.nodes.support.qos import STREAM_QOS


class ForecastSubscriberNode(BaseNode[Settings]):
    """Stores every message on `forecast/channels`.

    Attributes:
        forecasts: Arrays of shape (steps, 1 + states), whose first column is the time [s].
    """

    def __init__(self, parameters: ParameterValues | None = None, **options: Any) -> None:
        super().__init__("listener", Settings, parameters, **options)
        self.forecasts: list[np.ndarray] = []
        self.create_subscription(Float64MultiArray, "forecast/channels", self._store_forecast, STREAM_QOS)

    def _store_forecast(self, message: Float64MultiArray) -> None:
        shape = [dimension.size for dimension in message.layout.dim]
        self.forecasts.append(np.reshape(message.data, shape))
