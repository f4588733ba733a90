"""A record of results, which lets a resumed run repeat its decisions and skip its finished work."""

from collections.abc import Callable
from typing import cast


class Journal:
    """Results in the order in which a run computed them.

    A resumed run executes the same code from the beginning. Whatever was slow or depended on the clock is
    replayed from here, so the run arrives in the round that was interrupted.

    Args:
        is_enabled: False records nothing.
    """

    def __init__(self, is_enabled: bool) -> None:
        self.entries: list[object] = []
        self._is_enabled = is_enabled
        self._position = 0

    @property
    def is_replaying(self) -> bool:
        """Whether the next result comes from an earlier process."""
        return self._position < len(self.entries)

    def replay_or_compute[T](self, compute: Callable[[], T]) -> T:
        """Return the next recorded result, or call `compute` and record that. Calls must not be nested."""
        if not self._is_enabled:
            return compute()
        if not self.is_replaying:
            self.entries.append(compute())
        self._position += 1
        return cast(T, self.entries[self._position - 1])
