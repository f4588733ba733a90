"""Invalidation of the Numba cache by a change in another file."""

import subprocess
import sys

CALLER_SCRIPT = """
import callee
from callee import get_value
from koopman_ros.numerics.numba_cache import compile_with_dependencies

@compile_with_dependencies(callee)
def double_value():
    return 2 * get_value()

print(double_value(), sum(double_value.stats.cache_hits.values()))
"""


def test_cached_caller_is_recompiled_when_its_dependency_changes(tmp_path):
    (tmp_path / "caller.py").write_text(CALLER_SCRIPT)

    def run_caller(value):
        """Return the result and the number of cache hits."""
        (tmp_path / "callee.py").write_text(f"import numba\nget_value = numba.njit(lambda: {value})\n")
        return subprocess.check_output([sys.executable, "-B", tmp_path / "caller.py"], text=True).split()

    assert run_caller(1) == ["2", "0"]
    assert run_caller(1) == ["2", "1"]
    assert run_caller(3) == ["6", "0"]
