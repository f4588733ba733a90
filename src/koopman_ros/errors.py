"""The exception for invalid input, and helpers for its messages."""

from collections.abc import Iterable
from difflib import get_close_matches
from importlib.util import find_spec


class KoopmanError(ValueError):
    """Invalid input. The message is one line that names the cause and how to correct it."""


def format_suggestion(name: str, valid_names: Iterable[str], max_count: int = 12) -> str:
    """Return the end of a message about an unknown `name`: its closest match, or the valid names."""
    choices = list(valid_names)
    if closest := get_close_matches(name, choices, n=1):
        return f"did you mean '{closest[0]}'?"
    return f"choose from {format_names(choices, max_count)}"


def format_names(names: Iterable[str], max_count: int = 4) -> str:
    """Join names for a one-line message, truncated after `max_count` of them."""
    names = list(names)
    suffix = f" and {len(names) - max_count} more" if len(names) > max_count else ""
    return ", ".join(names[:max_count]) + suffix


def require_module(module: str, extra: str) -> None:
    """Raise a `KoopmanError` unless the optional `module`, from the pip extra `extra`, is installed."""
    if find_spec(module) is None:
        raise KoopmanError(f"{module} is not installed; in the checkout, run: pip install '.[{extra}]'")
