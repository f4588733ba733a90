"""Reads a recorded ground motion, and resolves its units and its time step."""

import re
from pathlib import Path

import numpy as np

from koopman_ros.errors import KoopmanError, format_suggestion
from koopman_ros.io.files import PathLike
from koopman_ros.plants.structure.motions import STANDARD_GRAVITY, GroundMotion
from koopman_ros.plants.structure.record_formats import parse_record_file

UNIT_FACTORS = {"g": STANDARD_GRAVITY, "m/s2": 1.0, "gal": 0.01}  # to m/s²
_MAX_PLAUSIBLE_PEAK = 5.0  # [g], above that of any recorded earthquake

_PER_SECOND_SQUARED = r"[ _]?/?[ _]?(s|sec)[ _]?(\^?2|²|\*\*2|/[ _]?(s|sec)|\^?-2)"
_UNIT_PATTERNS = {
    "g": r"([\[(] ?|_|\bunits?\W+|\b(in|of) |^)g(\b(?![./*-]\w)|$)",
    "m/s2": rf"(?<![a-z])m{_PER_SECOND_SQUARED}",
    "gal": rf"(?<![a-z])(gals?\b|cm{_PER_SECOND_SQUARED})",
}
_UNSUPPORTED_UNIT_PATTERN = rf"(?<![a-z])(mm|in|ft){_PER_SECOND_SQUARED}|[\[(_](mg|% ?g)\b"
_OTHER_QUANTITY_PATTERN = r"\b(vel(ocity)?|disp(lacement)?)(\b|_)"


def read_record(
    path: PathLike,
    units: str | None = None,
    dt: float | None = None,
    peak: float | None = None,
    column: str | int | None = None,
) -> GroundMotion:
    """Read a ground acceleration record. Its first sample is at t = 0.

    `units` and `dt` are required if the file does not specify them, and must match the file if it does.

    Args:
        path: A PEER AT2, text or CSV file.
        units: "g", "m/s2" or "gal".
        dt: The record's time step [s].
        peak: The peak ground acceleration [g] to scale the record to. It makes `units` optional.
        column: The acceleration column: its header, or its zero-based index if the file has no header.

    Raises:
        KoopmanError: If the file is unreadable or malformed, or its units or time step are ambiguous.
    """
    path = Path(path).expanduser()
    if units is not None and units not in UNIT_FACTORS:
        raise KoopmanError(f"unknown units '{units}'; {format_suggestion(units, UNIT_FACTORS)}")
    if dt is not None and not 0 < dt < np.inf:
        raise KoopmanError(f"dt is {dt:g}; give the record's time step as a positive number of seconds")
    try:
        record = parse_record_file(path, column)
    except OSError as error:
        raise KoopmanError(f"cannot read the record {path}: {error.strerror}") from None
    if len(record.values) < 2:
        raise KoopmanError(f"{path} has {len(record.values)} samples; a record needs at least 2")

    dt = _resolve_time_step(path, record.dt, dt)
    file_units = _detect_units(path, record.labels, reject_unsupported=peak is None)
    if file_units and units and file_units != units:
        raise KoopmanError(f"{path} specifies the units {file_units}, not {units}; omit --units")
    units = file_units or units
    info = {"record": path.name}
    if peak is not None:
        return GroundMotion(dt, record.values, info).scale_to_peak(peak)
    if units is None:
        raise KoopmanError(
            f"{path} does not specify its units; give --units g, m/s2 or gal, or scale it with --peak"
        )
    motion = GroundMotion(dt, record.values * UNIT_FACTORS[units], info)
    if motion.peak > _MAX_PLAUSIBLE_PEAK:
        raise KoopmanError(
            f"{path} has a peak of {motion.peak:.3g} g in the units {units}, above the plausible maximum of "
            f"{_MAX_PLAUSIBLE_PEAK:g} g; check its units, or scale it with --peak"
        )
    return motion


def _resolve_time_step(path: Path, file_dt: float | None, requested_dt: float | None) -> float:
    if file_dt and requested_dt and abs(requested_dt / file_dt - 1) > 1e-3:
        raise KoopmanError(f"{path} has a time step of {file_dt:g} s, not {requested_dt:g}; omit --dt")
    dt = file_dt or requested_dt
    if dt is None:
        raise KoopmanError(f"{path} does not specify its time step; give it in seconds with --dt")
    return dt


def _detect_units(path: Path, labels: list[str], reject_unsupported: bool) -> str | None:
    """Return the units in the first label that has any, or None if there are none or several."""
    for label in map(str.lower, labels):
        is_first_label = label == labels[0].lower()
        if is_first_label and re.search(_OTHER_QUANTITY_PATTERN, label) and "acc" not in label:
            raise KoopmanError(f"{path} contains '{label.strip()}'; give a record of acceleration")
        unsupported_match = re.search(_UNSUPPORTED_UNIT_PATTERN, label)
        if reject_unsupported and unsupported_match:
            raise KoopmanError(
                f"{path} is in {unsupported_match[0].lstrip('[(_')}; "
                "convert it to g, m/s2 or gal, or give --peak"
            )
        matching_units = [units for units, pattern in _UNIT_PATTERNS.items() if re.search(pattern, label)]
        if matching_units:
            return matching_units[0] if len(matching_units) == 1 else None
    return None
