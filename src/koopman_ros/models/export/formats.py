"""Writing a model in the format of another tool."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from koopman_ros.errors import KoopmanError, require_module
from koopman_ros.io.container import Arrays
from koopman_ros.io.files import PathLike, check_output_path, write_atomically
from koopman_ros.models.export.continuous_time import convert_to_continuous_time
from koopman_ros.models.export.matrices import compute_matrices
from koopman_ros.models.parts import ModelParts

if TYPE_CHECKING:
    import casadi

MATRIX_SUFFIXES = (".mat", ".npz")
SUFFIXES = (".onnx", ".casadi", ".c", *MATRIX_SUFFIXES)
MAX_STEPS = 10_000
MAX_SEGMENTS = 500  # a model that relifts has a copy of its encoder for each segment


def export_model(model: ModelParts, path: PathLike, steps: int, continuous: bool) -> list[str]:
    """Write `model` in the format that the suffix of `path` names. See `Model.export`."""
    output_path = check_output_path(path)
    suffix = output_path.suffix.lower()
    if suffix not in SUFFIXES:
        raise KoopmanError(f"cannot infer the format of {path}; use the suffix {', '.join(SUFFIXES)}")
    if suffix in MATRIX_SUFFIXES:
        arrays = compute_matrices(model)
        write_arrays = _write_mat if suffix == ".mat" else _write_npz
        write_arrays(convert_to_continuous_time(arrays) if continuous else arrays, output_path)
        return arrays["leaves_out"].tolist()
    if continuous:
        raise KoopmanError(f"a {suffix} file is in discrete time; for continuous time, use .mat or .npz")
    with write_atomically(output_path) as temporary_path:
        if suffix == ".onnx":
            temporary_path.write_bytes(_serialize_onnx(model, steps))
        elif suffix == ".casadi":
            create_casadi_function(model, steps).save(str(temporary_path))
        else:
            require_module("casadi", "export")
            from koopman_ros.models.export.c_source import generate_model_source

            temporary_path.write_text(generate_model_source(model, output_path.stem))
    return []


def create_casadi_function(model: ModelParts, steps: int) -> "casadi.Function":
    """Return the forecast as a CasADi function. See `Model.to_casadi`."""
    _check_steps(model, steps)
    require_module("casadi", "export")
    from koopman_ros.models.export.casadi_functions import create_forecast_function

    return create_forecast_function(model, int(steps))


def _check_steps(model: ModelParts, steps: int) -> None:
    max_steps = min(MAX_STEPS, MAX_SEGMENTS * (model.relift_steps or MAX_STEPS))
    if not (isinstance(steps, int | np.integer) and 0 < steps <= max_steps):
        raise KoopmanError(f"steps is {steps!r}; give an integer from 1 to {max_steps}")


def _serialize_onnx(model: ModelParts, steps: int) -> bytes:
    _check_steps(model, steps)
    require_module("onnx", "export")
    from koopman_ros.models.export.onnx_graph import build_forecast_model

    return build_forecast_model(model, int(steps)).SerializeToString()


def _write_mat(arrays: Arrays, path: Path) -> None:
    from scipy.io import savemat

    # Lists of strings become cell arrays, since a character matrix would pad them to one length.
    cell_arrays = {
        name: array.astype(object) for name, array in arrays.items() if array.dtype.kind == "U" and array.ndim
    }
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        savemat(file, arrays | cell_arrays, oned_as="column")


def _write_npz(arrays: Arrays, path: Path) -> None:
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        np.savez(file, **arrays)  # type: ignore[arg-type]
