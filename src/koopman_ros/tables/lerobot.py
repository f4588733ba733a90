"""The metadata of a LeRobot data set: a directory of Parquet files in `data/`, with `meta/info.json`."""

import json
from pathlib import Path

from koopman_ros.tables.columns import RawTable
from koopman_ros.tables.file_formats import report_damage

_MAX_DEPTH = 4  # of a file below the data set's directory


def find_lerobot_root(path: Path, subdirectory: str) -> Path | None:
    """Return the directory of the data set that has the file `path` in its `subdirectory`, if any."""
    for parent in path.absolute().parents[:_MAX_DEPTH]:
        if parent.name == subdirectory and (parent.parent / "meta" / "info.json").is_file():
            return parent.parent
    return None


def apply_lerobot_metadata(root: Path, table: RawTable) -> RawTable:
    """Name the elements of each feature, as in `action.elbow`, and add the frame rate as the scalar "fps".

    Raises:
        KoopmanError: `meta/info.json` is invalid.
    """
    info_path = root / "meta" / "info.json"
    renamings: dict[str, str] = {}
    with report_damage(info_path):
        info = json.loads(info_path.read_text("utf-8"))
        frame_rate = float(info["fps"])
        for feature, description in dict(info.get("features", {})).items():
            labels = _flatten_labels(dict(description).get("names"))
            is_complete = f"{feature}[{len(labels)}]" not in table.columns
            if is_complete and len(set(labels)) == len(labels):
                renamings |= {
                    f"{feature}[{index}]": f"{feature}.{label}" for index, label in enumerate(labels)
                }
    columns = {renamings.get(name, name): column for name, column in table.columns.items()}
    return RawTable(columns, table.scalars | {"fps": frame_rate})


def _flatten_labels(names: object) -> list[str]:
    """Return the strings in ["a", "b"], [["a", "b"]] or {"motors": ["a", "b"]}."""
    if isinstance(names, dict):
        names = list(names.values())
    if isinstance(names, list):
        return [label for item in names for label in _flatten_labels(item)]
    return [names] if isinstance(names, str) else []
