"""Quality-of-service profiles. All are reliable."""

from rclpy.qos import DurabilityPolicy, QoSProfile

# Deep enough that a subscriber which stalls for seconds still receives every sample.
STREAM_QOS = QoSProfile(depth=2000)
# Forecasts are large, so the depth limits the memory that a stalled subscriber costs the predictor.
FORECAST_QOS = QoSProfile(depth=200)
# A late-joining subscriber receives the last message.
LATCHED_QOS = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)
# For subscribing to a topic on which many nodes each latch one message.
MULTI_PUBLISHER_LATCHED_QOS = QoSProfile(depth=100, durability=DurabilityPolicy.TRANSIENT_LOCAL)
# A late-joining subscriber receives the earlier messages too.
HISTORY_QOS = QoSProfile(depth=2000, durability=DurabilityPolicy.TRANSIENT_LOCAL)
# The depth exceeds one because an episode's end and the next one's start are published consecutively.
EPISODE_QOS = QoSProfile(depth=10, durability=DurabilityPolicy.TRANSIENT_LOCAL)
