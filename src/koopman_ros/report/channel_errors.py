"""The table of each channel's forecast error in its own unit."""

import re
from typing import NamedTuple

import numpy as np

from koopman_ros.data.channel_names import split_channel, strip_common_namespace
from koopman_ros.models.model import Model
from koopman_ros.report.metrics import PREDICTOR_NAMES, Evaluation

# The units that REP 103 gives to the fields of the standard messages. A joint is revolute or prismatic.
_JOINT_UNITS = {r"position\b.*": "rad or m", r"velocity\b.*": "rad/s or m/s", r"effort\b.*": "N m or N"}
_BODY_UNITS = {
    r"(pose\.)*position\.[xyz]": "m",
    r"(twist\.)+linear\.[xyz]": "m/s",
    r"((twist\.)+angular|angular_velocity)\.[xyz]": "rad/s",
    r"linear_acceleration\.[xyz]": "m/s²",
    r"(wrench\.)?force\.[xyz]": "N",
    r"(wrench\.)?torque\.[xyz]": "N m",
}


class ChannelErrorTable(NamedTuple):
    """The result of `tabulate_channel_errors`."""

    header: list[str]
    rows: list[list[object]]


def tabulate_channel_errors(evaluation: Evaluation, max_row_count: int) -> ChannelErrorTable:
    """Return the RMSE and the NMSE of the non-constant channels, or of those with the largest NMSE."""
    model = evaluation.model
    indices = np.flatnonzero(model.state_std)
    nmse = evaluation.compute_channel_nmse()
    labels = strip_common_namespace(model.state_names)
    rows: list[list[object]] = []
    for position in sorted(np.argsort(-nmse)[:max_row_count]):
        index = indices[position]
        errors = [evaluation.squared_errors[name][:, index] for name in PREDICTOR_NAMES]
        rmse = np.sqrt([errors[0].mean(), errors[0][-1], errors[1].mean(), errors[2].mean()]).tolist()
        rows.append([labels[index], get_unit(model, model.state_names[index]), *rmse, float(nmse[position])])
    title = "channel" if len(rows) == len(indices) else f"channel ({len(rows)} worst of {len(indices)})"
    header = [title, "unit", "RMSE", f"at step {evaluation.steps}", "linear", "hold last", "NMSE"]
    return ChannelErrorTable(header, rows)


def get_unit(model: Model, name: str) -> str:
    """Return the unit of a channel if its standard message type defines one, and otherwise "as logged"."""
    topic, field = split_channel(name)
    relative_topic = topic.removeprefix(f"{model.sampling.get('namespace', '')}/")
    msgtype = model.sampling.get("topics", {}).get(relative_topic, {}).get("type", "")
    if not re.match(r"(sensor|nav|geometry)_msgs/", msgtype):
        return "as logged"
    units = _JOINT_UNITS if msgtype.endswith("/JointState") else _BODY_UNITS
    return next((unit for pattern, unit in units.items() if re.fullmatch(pattern, field)), "as logged")
