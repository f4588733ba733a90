"""Cache invalidation for Numba functions that depend on other source files."""

import zlib
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from numba import njit
from numba.core.dispatcher import Dispatcher


def compile_with_dependencies(
    *modules: ModuleType, **options: Any
) -> Callable[[Callable[..., object]], Dispatcher]:
    """Return an `njit(cache=True)` decorator whose cache key includes the source of `modules`.

    Numba checks only a function's own file, so it would otherwise load stale code after a change to a callee.

    Args:
        *modules: Every module whose functions or constants the function uses, directly or indirectly.
        **options: Further options of `njit`.
    """
    checksum = zlib.crc32(b"".join(Path(module.__file__ or "").read_bytes() for module in modules))

    def compile_function(function: Callable[..., object]) -> Dispatcher:
        function.__qualname__ += f"_{checksum:08x}"  # Numba names the cache files after it
        return njit(cache=True, **options)(function)

    return compile_function
