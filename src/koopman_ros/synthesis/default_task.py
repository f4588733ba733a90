"""The channels and the cost of a controller for a ros2_control robot, where the config does not give them."""

import re
from collections.abc import Sequence

import numpy as np

from koopman_ros.control.initial_pose import pair_inputs_with_sensors
from koopman_ros.control.quantities import get_joint_name
from koopman_ros.control.safety import resolve_safe_command
from koopman_ros.control.wiring import CONTROLLER_STATE, FLOAT_ARRAY, ROS2_CONTROL_TYPES, TWIST_TYPES
from koopman_ros.data.channel_names import split_channel
from koopman_ros.data.dataset import Dataset
from koopman_ros.data.loading.bag_source import BagSource
from koopman_ros.data.loading.channel_matching import group_channels
from koopman_ros.data.loading.default_states import COMMAND_TOPIC
from koopman_ros.data.loading.discovery import find_logs
from koopman_ros.data.loading.log_source import LogSource, ReadOptions
from koopman_ros.data.loading.proposal import select_pose_and_twist
from koopman_ros.data.loading.reading import Paths
from koopman_ros.data.loading.settings import DataSettings
from koopman_ros.data.plans import JOINT_TRAJECTORY_TYPE
from koopman_ros.data.pose_channels import PoseChannels, find_pose_channels
from koopman_ros.errors import KoopmanError, format_names
from koopman_ros.messages.definitions import read_msg_files
from koopman_ros.synthesis.settings import ControlSettings
from koopman_ros.synthesis.wiring import create_wiring
from koopman_ros.type_aliases import JsonObject

MIN_DEFAULT_DT = 0.01  # [s]; a node in Python cannot answer every sample of a 1 kHz driver
PREVIEW_DURATION = 0.4  # [s]
# These three keep the loop stable under a latency that the logs do not show. With a long history, the model
# of a smooth command has large coefficients that cancel only at the logged latency.
SMOOTHING_TIME = 0.025  # [s]; a command's change over this time costs as much as a tracking error
OFFSET_TIME_CONSTANT = 0.35  # [s] of the disturbance estimate
MODEL_HISTORY = 3  # [rows]
RATE_LIMIT_FACTOR = 2.0  # of the fastest logged command; a command that compensates for lag is faster

POSE_ERROR_TIME = 0.25  # [s]; the distance driven in this time costs as much as a typical command change
HEADING_SCALE = 0.5  # [rad]; so does this heading error

ODOMETRY = "nav_msgs/msg/Odometry"
_COMMAND_FIELDS = {
    CONTROLLER_STATE: r"(reference|desired)\.positions\.",
    JOINT_TRAJECTORY_TYPE: r"positions\.",
    FLOAT_ARRAY: r"data\[",
    **dict.fromkeys(TWIST_TYPES, r"(twist\.)?(linear|angular)\."),
}


def select_default_channels(paths: Paths, settings: DataSettings) -> DataSettings:
    """Return `settings` with the logs' only ros2_control command as the inputs, unless it has inputs.

    Raises:
        KoopmanError: If several topics carry such a command.
    """
    if settings.inputs is not None:
        return settings
    options = ReadOptions(user_types=read_msg_files(settings.msg or ()))
    sources = [BagSource(path, options) for path in find_logs(paths).paths if BagSource.can_read(path)]
    if any(source.get_default_selection() for source in sources):
        return settings
    inputs_by_topic = _find_commands(sources)
    if len(inputs_by_topic) > 1:
        raise KoopmanError(
            f"the logs have commands on {format_names(inputs_by_topic)}; "
            "select one under 'data: inputs:' in the config"
        )
    if not inputs_by_topic:
        return settings
    ((topic, inputs),) = inputs_by_topic.items()
    source = next(source for source in sources if topic in source.topics)
    states = settings.states
    if states is None and source.topic_types[topic] in TWIST_TYPES:
        for log in sources:
            log.scan_channels([name for name, msgtype in log.topic_types.items() if msgtype == ODOMETRY])
        states = select_pose_and_twist(sources) or None
    timed_name = states[0] if states and states[0] in source.channels else inputs[0]
    intervals = source.channels[timed_name].timing.intervals if timed_name in source.channels else None
    is_fast = intervals is not None and intervals.period < 0.9 * MIN_DEFAULT_DT
    dt = settings.dt or (MIN_DEFAULT_DT if is_fast else None)
    return settings.model_copy(update={"states": states, "inputs": inputs, "dt": dt})


def get_default_task(data: Dataset, overrides: JsonObject) -> JsonObject:
    """Return the default settings of LQR and MPC for a ros2_control robot, or {} for any other data.

    The joint positions are tracked. They and the changes of the commands are weighted by their inverse
    variances, so that the cost does not depend on units.

    Args:
        data: The logs.
        overrides: The caller's settings. If they have weights, only the rate limits have a default.
    """
    if not data.sampling.get("topics") or overrides.get("kind") not in (None, "mpc", "lqr"):
        return {}
    wiring_names = ("sensors", "safe_command", "joints", "interface_name")
    wiring_settings = {name: overrides[name] for name in wiring_names if name in overrides}
    wiring = create_wiring(data, ControlSettings.load(wiring_settings, {"kind": "mpc", "publish": False}))
    if wiring.get_message_field(wiring.input_names[0]).message_type not in ROS2_CONTROL_TYPES:
        return {}
    states = np.vstack([episode.states for episode in data.episodes])
    inputs = np.vstack([episode.inputs for episode in data.episodes])
    changes = np.vstack([np.diff(episode.inputs, axis=0) for episode in data.episodes])
    is_position = resolve_safe_command(wiring).is_position
    rate_limits = {
        wiring.input_names[index]: RATE_LIMIT_FACTOR * float(abs(changes[:, index]).max()) / data.dt
        for index in np.flatnonzero(is_position)
    }
    pose = find_pose_channels({name: split_channel(name) for name in wiring.sensor_names})
    if pose and "weights" not in overrides and not is_position.any():
        return _get_pose_task(data, pose, wiring.input_names)
    if is_position.all():
        tracked_names = list(pair_inputs_with_sensors(wiring).values())
    else:
        tracked_names = [
            name for name in wiring.sensor_names if get_joint_name(wiring.get_message_field(name))
        ]
    if "weights" in overrides or not tracked_names:
        return {} if "rate_limits" in overrides else {"rate_limits": rate_limits}
    state_variances = dict(zip(data.state_names, states.var(axis=0).tolist(), strict=True))
    input_variances = dict(zip(data.input_names, inputs.var(axis=0).tolist(), strict=True))
    smoothing_weight = max(1.0, SMOOTHING_TIME / data.dt) ** 2
    return {
        "reference": dict.fromkeys(tracked_names, 0.0),
        "wait_for_reference": "reference" not in overrides,
        "weights": {name: 1 / state_variances[name] for name in tracked_names if state_variances[name]},
        "rate_weights": {name: smoothing_weight / input_variances[name] for name in wiring.input_names},
        "rate_limits": rate_limits,
        "horizon": max(20, min(100, round(PREVIEW_DURATION / data.dt))),
        "offset_gain": min(0.1, data.dt / OFFSET_TIME_CONSTANT),
        "model": {"kind": "linear", "history": MODEL_HISTORY},
    }


def _get_pose_task(data: Dataset, pose: PoseChannels, input_names: list[str]) -> JsonObject:
    """Return the task of tracking a planar pose."""
    position_names = [pose.position_names[axis] for axis in "xy"]
    heading_names = [name for axis, name in pose.orientation_names.items() if axis in "zw"]
    columns = [data.state_names.index(name) for name in position_names]
    steps = np.vstack([np.diff(episode.states[:, columns], axis=0) for episode in data.episodes])
    squared_speed = float((steps**2).sum(axis=1).mean()) / data.dt**2
    input_variances = np.vstack([episode.inputs for episode in data.episodes]).var(axis=0).tolist()
    weights = dict.fromkeys(position_names, 1 / (squared_speed * POSE_ERROR_TIME**2))
    weights |= dict.fromkeys(heading_names, (2 / HEADING_SCALE) ** 2)  # a quaternion holds half the angle
    return {
        "reference": {name: float(name.endswith(".w")) for name in weights},
        "weights": weights,
        "rate_weights": {name: 1 / input_variances[data.input_names.index(name)] for name in input_names},
    }


def _find_commands(sources: Sequence[LogSource]) -> dict[str, list[str]]:
    """Return the varying command channels of each topic. A `controller_state` replaces its trajectories."""
    topic_types = {
        topic: msgtype
        for source in sources
        for topic, msgtype in source.topic_types.items()
        if msgtype in (CONTROLLER_STATE, JOINT_TRAJECTORY_TYPE)
        or (msgtype in _COMMAND_FIELDS and COMMAND_TOPIC.search(topic.rpartition("/")[2]))
    }
    for topic, msgtype in list(topic_types.items()):
        if msgtype == CONTROLLER_STATE:
            topic_types.pop(topic.rpartition("/")[0] + "/joint_trajectory", None)
    for source in sources:
        source.scan_channels(list(topic_types))
    inputs_by_topic: dict[str, list[str]] = {}
    for name, channels in group_channels(sources).items():
        topic = channels[0].topic
        is_command = topic in topic_types and re.match(_COMMAND_FIELDS[topic_types[topic]], channels[0].field)
        if is_command and any(channel.value_range > 0 for channel in channels):
            inputs_by_topic.setdefault(topic, []).append(name)
    return inputs_by_topic
