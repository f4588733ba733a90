"""The predictor's outputs that are computed only while they have subscribers."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from nav_msgs.msg import Path
from sensor_msgs.msg import JointState
from std_msgs.msg import Float64MultiArray
from trajectory_msgs.msg import JointTrajectory

from koopman_ros.errors import KoopmanError
from koopman_ros.nodes.support.base_node import BaseNode
from koopman_ros.nodes.support.markers import MarkerPublisher
from koopman_ros.nodes.support.qos import FORECAST_QOS

if TYPE_CHECKING:
    from koopman_ros.serving.forecaster import Forecast, Forecaster


class OptionalOutputs:
    """Publishes a forecast's planned inputs, prediction interval, markers, path and look-ahead.

    Args:
        node: The predictor.
        get_newest_payload: Returns the newest serialized message of a topic that the model reads.

    Attributes:
        has_subscribers: Whether any of them had a subscriber at the last `poll_subscribers`.
    """

    def __init__(self, node: BaseNode, get_newest_payload: Callable[[str], bytes]) -> None:
        self.has_subscribers = False
        self._get_newest_payload = get_newest_payload
        self._path_publisher = node.create_publisher(Path, "forecast/path", FORECAST_QOS)
        self._joint_state_publisher = node.create_publisher(JointState, "forecast/joint_states", FORECAST_QOS)
        self._plan_publisher = node.create_publisher(JointTrajectory, "forecast/plan", FORECAST_QOS)
        self._low_publisher = node.create_publisher(Float64MultiArray, "forecast/low", FORECAST_QOS)
        self._high_publisher = node.create_publisher(Float64MultiArray, "forecast/high", FORECAST_QOS)
        self._marker_publisher = MarkerPublisher(node)

    def set_forecaster(self, forecaster: "Forecaster", look_ahead: float) -> None:
        """Prepare the outputs of a new model. `look_ahead` [s] selects a step, and 0 the last one.

        Raises:
            KoopmanError: If `look_ahead` is beyond the forecast.
        """
        # Imported here, after `main` has limited the BLAS threads.
        from koopman_ros.serving.forecast_views import ForecastViews

        dt = forecaster.model.dt
        step = max(1, round(look_ahead / dt)) if look_ahead else forecaster.steps
        if step > forecaster.steps:
            raise KoopmanError(
                f"`look_ahead` is {look_ahead:g} s, beyond the forecast's {forecaster.steps * dt:g} s; "
                "reduce it, or increase `steps`"
            )
        self._views: ForecastViews = ForecastViews(forecaster.model, forecaster.sampler)
        self._look_ahead_step = step

    def poll_subscribers(self) -> None:
        """Update `has_subscribers`, which is cached to keep the middleware calls off the forecast's path."""
        self.has_subscribers = bool(
            self._marker_publisher.has_subscribers
            or self._plan_publisher.get_subscription_count()
            or self._count_interval_subscribers()
            or self._path_publisher.get_subscription_count()
            or self._joint_state_publisher.get_subscription_count()
        )

    def publish_outputs(self, forecaster: "Forecaster", lag: int, band_level: float) -> None:
        """Publish each output that has a subscriber.

        Args:
            forecaster: The forecaster that has just made a forecast.
            lag: The number of rows by which that forecast's start precedes the newest row.
            band_level: The coverage of the prediction interval, between 0 and 1.
        """
        forecast = forecaster.get_last_forecast(lag)
        if forecast.inputs.size and self._plan_publisher.get_subscription_count():
            plan = forecaster.messages.serialize_plan(forecast.stamp_ns, forecast.planned_inputs)
            self._plan_publisher.publish(plan)
        if forecaster.model.prediction_intervals and self._count_interval_subscribers():
            interval = forecaster.serialize_interval(forecast, band_level)
            self._low_publisher.publish(interval.low)
            self._high_publisher.publish(interval.high)
        self._marker_publisher.publish_forecast(forecast, forecaster)
        self._publish_views(forecast)

    def _publish_views(self, forecast: "Forecast") -> None:
        views = self._views
        step = self._look_ahead_step
        if step <= len(forecast.states) and self._joint_state_publisher.get_subscription_count():
            self._joint_state_publisher.publish(
                views.serialize_joint_state(forecast.stamp_ns, forecast.states, step)
            )
        if views.pose and self._path_publisher.get_subscription_count():
            pose_payload = self._get_newest_payload(views.pose.topic)
            self._path_publisher.publish(
                views.serialize_path(forecast.stamp_ns, forecast.states, pose_payload)
            )

    def _count_interval_subscribers(self) -> int:
        return self._low_publisher.get_subscription_count() + self._high_publisher.get_subscription_count()
