"""Derives from the logs how a controller's commands reach the robot, and checks that they can."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from koopman_ros.control.initial_pose import InitialPose, pair_inputs_with_sensors
from koopman_ros.control.quantities import get_joint_name
from koopman_ros.control.safety import resolve_safe_command
from koopman_ros.control.setpoint import SetpointEncoder
from koopman_ros.control.wiring import (
    DEFAULT_OUTPUT_TOPIC,
    FLOAT_ARRAY,
    JOINT_STATE,
    ROS2_CONTROL_TYPES,
    SafeAction,
    Wiring,
)
from koopman_ros.errors import KoopmanError, format_names
from koopman_ros.synthesis.settings import ControlSettings

# The differences to these later rows account for a servo's lag, inertia and delay.
_DIFFERENCE_STEPS = (1, 2, 4, 8, 16)
_MAX_REGRESSION_ROWS = 2000  # of each episode
_SINGULAR_VALUE_CUTOFF = 1e-6  # relative, for standardized regressors


def configure_output(
    wiring: Wiring,
    settings: ControlSettings,
    measurements: Sequence[np.ndarray],
    commands: Sequence[np.ndarray],
) -> Wiring:
    """Return `wiring` with its output topic, the joints of a command array, and the holding offsets.

    Args:
        wiring: The channels and limits.
        settings: The design's settings.
        measurements: One (rows, sensors) array per episode.
        commands: One (rows, inputs) array per episode.

    Raises:
        KoopmanError: If the logs are bags, `settings.publish` is true, and `controller_node` would refuse
            the controller.
    """
    wiring = replace(
        _map_array_to_joints(wiring, settings),
        output_topic=settings.output_topic or get_logged_output_topic(wiring),
        waits_for_reference=settings.wait_for_reference,
    )
    problem = find_publishing_problem(wiring)
    if problem and settings.publish:
        raise KoopmanError(
            f"controller_node could not run this design: {problem}. To design it anyway, set `publish: false`"
        )
    if wiring.get_message_field(wiring.input_names[0]).message_type not in ROS2_CONTROL_TYPES:
        return wiring
    return replace(wiring, holding_offsets=_fit_holding_offsets(wiring, measurements, commands))


def find_publishing_problem(wiring: Wiring) -> str:
    """Return why `controller_node` would refuse a controller from bags with its default parameters, or ""."""
    if not wiring.schema.sampling.get("topics"):
        return ""
    safe_command = resolve_safe_command(wiring)
    try:
        SetpointEncoder(wiring)
        InitialPose(wiring, safe_command.is_position)
    except KoopmanError as error:
        return str(error)
    return safe_command.describe_undefined() if safe_command.undefined_names else ""


def describe_output(wiring: Wiring) -> list[str]:
    """Return notes on the message that `controller_node` publishes, or on why it cannot."""
    if problem := find_publishing_problem(wiring):
        return [f"controller_node will refuse this controller: {problem}."]
    if not wiring.schema.sampling.get("topics"):
        return []
    encoder = SetpointEncoder(wiring)
    notes = [f"controller_node publishes {encoder.message_type} on `{wiring.output_topic}`."]
    if encoder.message_type == FLOAT_ARRAY and wiring.feedback_sensors:
        pairs = [
            f"{wiring.get_message_field(name).path} drives {wiring.get_message_field(sensor).path}"
            for name, sensor in wiring.feedback_sensors.items()
        ]
        notes.append(f"Its {', '.join(pairs)}.")
    if encoder.logged_constants:
        values = [f"{path}={value:g}" for path, value in encoder.logged_constants.items()]
        notes.append(f"These fields keep their logged values: {format_names(values, 20)}.")
    return notes


def get_logged_output_topic(wiring: Wiring) -> str:
    """Return the topic on which the logged robot takes commands."""
    field = wiring.get_message_field(wiring.input_names[0])
    # On `command`, a plant reports the setpoint that it has applied.
    is_report = field.message_type == JOINT_STATE and field.topic.rpartition("/")[2] == "command"
    return field.topic if wiring.schema.sampling.get("topics") and not is_report else DEFAULT_OUTPUT_TOPIC


def _map_array_to_joints(wiring: Wiring, settings: ControlSettings) -> Wiring:
    """Set the sensor and the safe command of each element of a Float64MultiArray, where they are known.

    Without `interface_name`, an element is a position or a velocity if such a joint sensor tracked it.
    """
    input_fields = {name: wiring.get_message_field(name) for name in wiring.input_names}
    if any(field.message_type != FLOAT_ARRAY for field in input_fields.values()):
        if settings.joints or settings.interface_name:
            raise KoopmanError(f"'joints' and 'interface_name' describe a {FLOAT_ARRAY}; remove them")
        return wiring
    if settings.joints and not settings.interface_name:
        raise KoopmanError("'joints' needs 'interface_name': position, velocity or effort")
    feedback_sensors = dict(wiring.feedback_sensors)
    actions: dict[str, SafeAction] = {}
    for name, field in input_fields.items():
        if settings.joints:
            length = (field.array_lengths or {}).get("data", 0)
            if len(settings.joints) != length:
                raise KoopmanError(f"'joints' has {len(settings.joints)} names, but the array has {length}")
            joint_name = settings.joints[int(re.sub(r"\D", "", field.path))]
            feedback_sensors.pop(name, None)
            if settings.interface_name in ("position", "velocity"):
                feedback_sensors[name] = _find_joint_sensor(wiring, joint_name, settings.interface_name)
        interface_name = settings.interface_name or _get_interface_name(wiring, feedback_sensors.get(name))
        if interface_name:
            actions[name] = "hold" if interface_name == "position" else "zero"
    safe_command = wiring.safe_command
    if isinstance(safe_command, dict):
        safe_command = {name: actions[name] for name in actions if name not in safe_command} | safe_command
    elif safe_command == "auto" and actions:
        safe_command = actions
    return replace(wiring, feedback_sensors=feedback_sensors, safe_command=safe_command)


def _get_interface_name(wiring: Wiring, sensor_name: str | None) -> str | None:
    if sensor_name is None:
        return None
    field = wiring.get_message_field(sensor_name)
    return next((array for array in ("position", "velocity") if get_joint_name(field, array)), None)


def _find_joint_sensor(wiring: Wiring, joint_name: str, array: str) -> str:
    for name in wiring.sensor_names:
        if get_joint_name(wiring.get_message_field(name), array) == joint_name:
            return name
    raise KoopmanError(f"no sensor is the {array} of '{joint_name}' in 'joints'; add it to the states")


def _fit_holding_offsets(
    wiring: Wiring, measurements: Sequence[np.ndarray], commands: Sequence[np.ndarray]
) -> dict[str, list[float]]:
    """Fit command - position = c + W positions + terms that vanish at rest, and return [c, W] by input."""
    is_position = dict(zip(wiring.input_names, resolve_safe_command(wiring).is_position, strict=True))
    pairs = {name: sensor for name, sensor in pair_inputs_with_sensors(wiring).items() if is_position[name]}
    input_columns = [wiring.input_names.index(name) for name in pairs]
    sensor_columns = [wiring.sensor_names.index(name) for name in pairs.values()]
    regressor_blocks = []
    offset_blocks = []
    for measured, commanded in zip(measurements, commands, strict=True):
        positions = measured[:, sensor_columns]
        rows = np.arange(
            0, len(positions) - max(_DIFFERENCE_STEPS), 1 + len(positions) // _MAX_REGRESSION_ROWS
        )
        differences = [positions[rows + step] - positions[rows] for step in _DIFFERENCE_STEPS]
        regressor_blocks.append(np.hstack([positions[rows], *differences]))
        offset_blocks.append(commanded[rows][:, input_columns] - positions[rows])
    regressors = np.vstack(regressor_blocks)
    if not pairs or len(regressors) <= regressors.shape[1]:
        return {}
    offsets = np.vstack(offset_blocks)
    mean = regressors.mean(axis=0)
    scale = np.maximum(regressors.std(axis=0), np.finfo(float).tiny)
    solution = (
        np.linalg.lstsq((regressors - mean) / scale, offsets, _SINGULAR_VALUE_CUTOFF)[0] / scale[:, None]
    )
    coefficients = np.zeros((len(pairs), 1 + len(wiring.sensor_names)))
    coefficients[:, 0] = offsets.mean(axis=0) - mean @ solution
    coefficients[:, 1 + np.array(sensor_columns)] = solution[: len(pairs)].T
    return dict(zip(pairs, coefficients.tolist(), strict=True))
