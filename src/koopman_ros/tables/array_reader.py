"""Loading the variables of an NPZ, NPY or MAT file. Nothing is unpickled."""

import zipfile
from math import prod
from pathlib import Path

import numpy as np

from koopman_ros.tables.array_headers import check_mat_headers, check_npz_headers, count_npy_values
from koopman_ros.tables.limits import check_size


def load_numpy(path: Path) -> dict[str, object]:
    """Return the arrays of an NPZ file, or that of an NPY file as "y". An array of objects is None."""
    if not zipfile.is_zipfile(path):
        with path.open("rb") as file:
            check_size(path, value_count=count_npy_values(file))
        array = np.load(path, mmap_mode="r", allow_pickle=False)
        return {"y": np.array(array)}
    with np.load(path, allow_pickle=False) as archive:
        check_npz_headers(path, archive.zip)
        variables: dict[str, object] = {}
        for name in archive.files:
            try:
                variables[name] = archive[name]
            except ValueError as error:
                if "allow_pickle" not in str(error):
                    raise
                variables[name] = None
        return variables


def load_mat(path: Path) -> dict[str, object]:
    """Return the variables of a MAT file up to version 7, with structs as dicts and cells as lists."""
    from scipy.io import loadmat, matlab, whosmat

    try:
        version = matlab.matfile_version(str(path))[0]
        if version == 1:
            check_mat_headers(path)
        else:
            check_size(path, value_count=sum(prod(map(int, shape)) for _, shape, _ in whosmat(str(path))))
        variables = loadmat(str(path), simplify_cells=True)
    except matlab.MatReadError as error:
        raise ValueError(error) from None
    return {name: value for name, value in variables.items() if not name.startswith("__")}
