"""Matching joints by name in the output of `ros2 topic echo --csv`, whose rows may list them in any order."""

from itertools import takewhile

import numpy as np

from koopman_ros.tables.columns import Columns, read_columns

_FIRST_NAME_COLUMN = 3  # after the header's seconds, nanoseconds and frame


def unify_joint_order(columns: Columns) -> Columns:
    """Put the values of every row of a JointState table in the joint order of its first row.

    Such a table has numbered columns: the header, n names, and n values for each array that is not empty.
    Any other table is returned unchanged.
    """
    indices = range(_FIRST_NAME_COLUMN, _FIRST_NAME_COLUMN + len(columns))
    names = list(takewhile(lambda name: name in columns and columns[name].dtype == object, map(str, indices)))
    if len(names) < 2:
        return columns
    arrays = read_columns(columns)
    joints = np.column_stack([arrays[name] for name in names]).astype(str)  # (rows, joints)
    if (joints == joints[0]).all() or not (np.sort(joints) == np.sort(joints[0])).all():
        return columns
    order = np.argsort(joints)[:, np.argsort(np.argsort(joints[0]))]
    value_names = [name for name in arrays if name.isdecimal() and int(name) > int(names[-1])]
    for start in range(0, len(value_names) - len(names) + 1, len(names)):
        block = value_names[start : start + len(names)]
        values = np.take_along_axis(np.column_stack([arrays[name] for name in block]), order, axis=1)
        arrays.update(zip(block, values.T, strict=True))
    return dict(arrays)
