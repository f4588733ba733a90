"""The coverage of the predictor's published interval, when a log is replayed into it without DDS."""

import numpy as np
from real_logs import HISTORY, STEPS, STRIDE

from koopman_ros.data.plans import pack_plan
from koopman_ros.messages.encoder import MessageTemplate
from koopman_ros.models.prediction_intervals import DEFAULT_COVERAGE_LEVEL
from koopman_ros.serving.forecaster import Forecaster
from koopman_ros.serving.forecaster_kernel import FORECAST_WRITTEN
from koopman_ros.serving.interval_tracker import IntervalTracker

MESSAGE_TYPE = "sensor_msgs/msg/JointState"
EPISODE_GAP_ROW_COUNT = 100_000


def measure_live_coverage(model, episodes):
    """Replay `episodes` in order, with their inputs as the plan, and score the windows of `real_logs`."""
    state_fields = [f"position.state{index}" for index in range(len(model.state_names))]
    input_fields = [f"position.input{index}" for index in range(len(model.input_names))]
    paths = [f"states.{field}" for field in state_fields] + [f"inputs.{field}" for field in input_fields]
    mapping = dict(zip([*model.state_names, *model.input_names], paths, strict=True))
    forecaster = Forecaster(model, STEPS, mapping=mapping)
    forecaster.sampler.topic_types.update(states=MESSAGE_TYPE, inputs=MESSAGE_TYPE)
    tracker = IntervalTracker(forecaster, DEFAULT_COVERAGE_LEVEL)
    state_template = MessageTemplate(MESSAGE_TYPE, state_fields)
    input_template = MessageTemplate(MESSAGE_TYPE, input_fields)
    dt_ns = forecaster.sampler.config.dt_ns

    coverages = []
    first_row = 0
    for states, inputs in zip(*episodes, strict=True):
        first_row += EPISODE_GAP_ROW_COUNT
        forecaster.add_plan(pack_plan(model.input_names, model.dt, first_row * dt_ns, inputs.astype(float)))
        for row in range(len(states)):
            stamp_ns = (first_row + row) * dt_ns
            forecaster.add_message("inputs", input_template.pack(stamp_ns, inputs[row]), stamp_ns)
            result = forecaster.add_message("states", state_template.pack(stamp_ns, states[row]), stamp_ns)
            has_forecast = result == FORECAST_WRITTEN or (result > 0 and forecaster.serve())
            if row % STRIDE == (HISTORY - 1) % STRIDE and HISTORY - 1 <= row < len(states) - STEPS:
                assert has_forecast and forecaster.row_index == first_row + row, forecaster.failure_reason
                interval = forecaster.serialize_interval(
                    forecaster.get_last_forecast(), DEFAULT_COVERAGE_LEVEL
                )
                low, high = map(forecaster.messages.deserialize_states, interval)
                targets = states[row + 1 : row + 1 + STEPS]
                coverages.append(np.mean((low <= targets) & (targets <= high)))
            if has_forecast:
                tracker.track_forecast()
        first_row += len(states)
    return float(np.mean(coverages))
