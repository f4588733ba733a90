"""Patterns that select channels.

`*` and `?` are wildcards, `[2:5]` is a range of indices, and other brackets are literal. A pattern also
selects the subfields of what it matches, and may omit the topic's namespace. In a list of patterns, one that
starts with `!` excludes channels.
"""

import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from functools import lru_cache

_MAX_RANGE_LENGTH = 20_000  # bounds the size of the regular expression for an index range


def match_channels(pattern: str, names: Iterable[str]) -> list[str]:
    """Return the `names` that `pattern` selects, in the order of `names`.

    The interpretations of `pattern` are tried from the strictest to the loosest, until one has a match.
    """
    names = list(names)
    if pattern in names:
        return [pattern]
    expression = _compile_pattern(pattern)
    matches = [name for name in names if expression.fullmatch(name)]
    if not matches and not pattern.startswith("/"):
        matches = [name for name in names if expression.fullmatch(name[1:])]
    if not matches:
        matches = _match_in_any_namespace(pattern, names)
    if not matches and "[" in pattern:  # a shell character class, as in q[0-5]
        matches = [name for name in names if fnmatchcase(name, pattern)]
    if not matches:
        matches = _match_column_range(pattern, names)
    if not matches and "," in pattern:
        matches = _match_comma_separated_patterns(pattern, names)
    return matches


def match_topics(patterns: Iterable[str], topics: Sequence[str]) -> list[str]:
    """Return the `topics` in which `patterns` can select channels. The others need not be decoded."""
    matches: set[str] = set()
    for pattern in patterns:
        for part in pattern.split(","):
            # A wildcard can span the dot after the topic, so the text that follows it may be a field.
            topic_pattern = re.sub(r"\*.*", "*", part.strip().partition(".")[0])
            absolute_topic = "/" + topic_pattern.lstrip("/")
            if absolute_topic in topics:
                matches.add(absolute_topic)
            else:
                matches.update(_match_in_any_namespace(topic_pattern, topics))
    return [topic for topic in topics if topic in matches]


def compress_to_patterns(
    selected: Sequence[str], names: Sequence[str], allow_exclusions: bool = False
) -> list[str]:
    """Return a short list of patterns that selects exactly `selected`, in that order.

    Args:
        selected: A subset of `names`.
        names: All channel names.
        allow_exclusions: Whether the result may contain patterns that start with `!`.
    """
    selected_set = set(selected)
    patterns = []
    start = 0
    while start < len(selected):
        best_patterns = [selected[start]]
        best_count = 1  # of the names that `best_patterns` selects
        element = re.fullmatch(r"(.*)\[(\d+)\](.*)", selected[start])
        if element:
            prefix, first_index, suffix = element.groups()
            run_length = _count_consecutive_elements(selected[start:], prefix, int(first_index), suffix)
            if run_length > 2:
                best_patterns = [f"{prefix}[{int(first_index)}:{int(first_index) + run_length}]{suffix}"]
                best_count = run_length
        for pattern in _list_generalizations(selected[start]):
            matches = list(filter(_compile_pattern(pattern).fullmatch, names))
            candidate = [pattern]
            if allow_exclusions:
                candidate += [f"!{name}" for name in matches if name not in selected_set]
                matches = [name for name in matches if name in selected_set]
            saving = len(matches) - len(candidate)
            if "[*]" in pattern and len(candidate) == 1 and len(matches) > 1:
                saving += 1  # prefer [*] to an equivalent index range
            is_prefix = matches == list(selected[start : start + len(matches)])
            if is_prefix and saving > best_count - len(best_patterns):
                best_patterns = candidate
                best_count = len(matches)
        patterns += best_patterns
        start += best_count
    return patterns


def _match_in_any_namespace(pattern: str, names: Sequence[str]) -> list[str]:
    expression = _compile_pattern(pattern.lstrip("/"))
    return [name for name in names if any(map(expression.fullmatch, _list_relative_names(name)))]


def _match_column_range(pattern: str, names: Sequence[str]) -> list[str]:
    """Match a pattern such as "1:3" against the numbered columns of a table without a header."""
    bounds = re.fullmatch(r"(\d+):(\d+)", pattern)
    if not bounds:
        return []
    return [name for name in names if name.isdecimal() and int(bounds[1]) <= int(name) < int(bounds[2])]


def _match_comma_separated_patterns(pattern: str, names: Sequence[str]) -> list[str]:
    """Return the matches of all comma-separated parts of `pattern`, or nothing if a part has no match."""
    matches_by_part = [match_channels(part.strip(), names) for part in pattern.split(",")]
    if not all(matches_by_part):
        return []
    return list(dict.fromkeys(name for matches in matches_by_part for name in matches))


def _count_consecutive_elements(names: Sequence[str], prefix: str, first_index: int, suffix: str) -> int:
    """Count the leading `names` of the form PREFIX[i]SUFFIX, with i increasing from `first_index`."""
    count = 1
    while count < len(names) and names[count] == f"{prefix}[{first_index + count}]{suffix}":
        count += 1
    return count


def _list_generalizations(name: str) -> list[str]:
    """Return wildcard patterns that match `name`, from the most to the least specific."""
    prefix_lengths = [separator.end() for separator in re.finditer(r"[._]|(?<=[^\d\[])(?=\d+$)", name)]
    prefix_patterns = [name[:length] + "*" for length in reversed(prefix_lengths)]
    return [re.sub(r"\[\d+\]", "[*]", name), *prefix_patterns, "*"]


@lru_cache(maxsize=1024)
def _compile_pattern(pattern: str) -> re.Pattern[str]:
    expression = re.sub(r"\[(\d+):(\d+)\]|\*+|.", _translate_token, pattern)
    optional_subfield = r"(?:[.\[].*)?"
    return re.compile(expression + optional_subfield, re.DOTALL)


def _translate_token(token: re.Match[str]) -> str:
    """Return the regular expression for an index range, a wildcard or a literal character."""
    if token[1]:
        start = int(token[1])
        stop = min(int(token[2]), start + _MAX_RANGE_LENGTH)
        alternatives = "|".join(map(str, range(start, stop)))
        return rf"\[(?:{alternatives})\]"
    if token[0].startswith("*"):
        return ".*"
    return "." if token[0] == "?" else re.escape(token[0])


def _list_relative_names(name: str) -> list[str]:
    """Return `name` relative to each namespace of its topic: a/b.x and b.x for /a/b.x."""
    topic = name.partition(".")[0] if name.startswith("/") else ""
    return [name[index + 1 :] for index, character in enumerate(topic) if character == "/"]
