"""Named implementations of an interface, to which code outside the package can add."""

from collections.abc import Iterator, Mapping
from pkgutil import resolve_name

from koopman_ros.errors import KoopmanError, format_suggestion


class Registry[T]:
    """Maps names to implementations, and imports each on first use.

    Another package adds an implementation with `register`, or with an entry point in `entry_point_group`.
    Only an entry point reaches the command line, the nodes and worker processes.

    Args:
        description: What the implementations are, for error messages, such as "plant".
        entry_point_group: The entry point group to search, such as "koopman_ros.plants".
        built_in: The "module:attribute" reference of each implementation in this package.
    """

    def __init__(self, description: str, entry_point_group: str, built_in: Mapping[str, str]) -> None:
        self._description = description
        self._entry_point_group = entry_point_group
        self._references = dict(built_in)
        self._implementations: dict[str, T] = {}
        self._has_scanned_entry_points = False

    def register(self, name: str, implementation: T) -> None:
        """Add `implementation` under `name`.

        Raises:
            KoopmanError: If `name` is already registered.
        """
        if name in self._references or name in self._implementations:
            raise KoopmanError(f"the {self._description} '{name}' is already registered; choose another name")
        self._implementations[name] = implementation

    def check_name(self, name: str) -> None:
        """Raise a `KoopmanError` that lists the valid names unless `name` is one. Imports nothing."""
        if name not in self:
            raise KoopmanError(f"unknown {self._description} '{name}'; {format_suggestion(name, self)}")

    def __getitem__(self, name: str) -> T:
        """Return the implementation registered under `name`, importing it if necessary."""
        self.check_name(name)
        if name not in self._implementations:
            self._implementations[name] = resolve_name(self._references[name])
        return self._implementations[name]

    def __contains__(self, name: object) -> bool:
        """Return whether `name` is registered."""
        return name in self._references or name in self._implementations or name in list(self)

    def __iter__(self) -> Iterator[str]:
        """Iterate over the names, the built-in ones first."""
        if not self._has_scanned_entry_points:
            from importlib.metadata import entry_points  # the scan is slow, and built-in names need none

            for entry_point in entry_points(group=self._entry_point_group):
                self._references.setdefault(entry_point.name, entry_point.value)
            self._has_scanned_entry_points = True
        return iter(dict.fromkeys([*self._references, *self._implementations]))
