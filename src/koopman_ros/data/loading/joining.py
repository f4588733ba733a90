"""Deciding which tables are parts of one run, and which are separate episodes."""

import re
from collections import Counter
from collections.abc import Hashable, Sequence
from itertools import combinations

from koopman_ros.data.loading.joined_source import JoinedSource
from koopman_ros.data.loading.log_source import LogSource
from koopman_ros.data.loading.table_source import TableSource
from koopman_ros.errors import KoopmanError, format_names
from koopman_ros.tables.column_names import is_held_out_name

_MAX_SCALE_RATIO = 30.0  # between the magnitudes of one quantity in two logs
_MAX_KIND_COUNT = 100  # of tables with different columns, all pairs of which are compared

type _Run = list[TableSource]


def join_sources(sources: Sequence[LogSource], join: bool | None) -> list[LogSource]:
    """Replace the tables that cover the same time with different signals by one source.

    Args:
        sources: Logs of any format.
        join: True also joins tables that have the same columns. False joins none.

    Raises:
        KoopmanError: If `join` is True and the tables do not overlap in time.
    """
    tables = [source for source in sources if isinstance(source, TableSource)]
    kinds = _group_by_kind(tables, bool(join))
    if join is False or not 1 < len(kinds) <= _MAX_KIND_COUNT:
        return list(sources)
    families: list[list[list[TableSource]]] = []  # the kinds of each family complement each other
    for kind in kinds:
        complementary = (
            family
            for family in families
            if join or all(_are_complementary(kind[0], other[0]) for other in family)
        )
        family = next(complementary, [])
        if not family:
            families.append(family)
        family.append(kind)

    replacements: dict[LogSource, LogSource] = {}
    for family in families:
        for run in _assemble_runs(family):
            if len(run) > 1:
                replacements |= dict.fromkeys(run, _create_joined_source(run))
            elif join:
                raise KoopmanError(
                    f"{run[0].name} overlaps in time with no other table, or with several runs, so it cannot "
                    "be joined; check its time column, or put each run's files in a directory"
                )
    return list(dict.fromkeys(replacements.get(source, source) for source in sources))


def describe_unlike_episodes(sources: Sequence[LogSource], names: Sequence[str]) -> list[str]:
    """Return a note if two table files that are read as episodes appear to contain different quantities."""
    tables = list({source.path: source for source in sources if isinstance(source, TableSource)}.values())
    for other in tables[1:]:
        first = tables[0]
        unlike_names = [name for name in names if _have_unlike_scales(first, other, name)]
        reason = ""
        if 2 * len(unlike_names) >= len(names):
            reason = f"the scales of {format_names(unlike_names)} differ too much for one quantity"
        elif first.span == other.span and first.span.row_interval is None:
            reason = "they have the same irregular times"
        if reason:
            return [
                f"Read {first.name} and {other.name} as episodes, but {reason}; "
                "if they are different signals of one run, give --join."
            ]
    return []


def _have_unlike_scales(first: LogSource, second: LogSource, name: str) -> bool:
    channels = [first.channels[name], second.channels[name]]
    smaller, larger = sorted(max(abs(channel.low), abs(channel.high)) for channel in channels)
    return smaller > 0 and larger > _MAX_SCALE_RATIO * smaller


def _group_by_kind(tables: Sequence[TableSource], is_forced: bool) -> list[list[TableSource]]:
    """Group the tables that are the same part of different runs: by columns, and if forced by file name."""
    labels = {table: table.path.stem if is_forced else "" for table in tables}
    unnumbered_labels = {table: re.sub(r"\d", "", label) for table, label in labels.items()}
    if len(set(unnumbered_labels.values())) > 1:  # the numbers then count the runs
        labels = unnumbered_labels
    kinds: dict[Hashable, list[TableSource]] = {}
    for table in tables:
        kinds.setdefault((labels[table], frozenset(table.table.columns)), []).append(table)
    return list(kinds.values())


def _are_complementary(first: TableSource, second: TableSource) -> bool:
    """Return whether two tables have mostly different signals, which are not two splits or experiments."""
    signals = [set(source.table.find_signal_names()) for source in (first, second)]
    if len({all(map(is_held_out_name, names)) for names in signals}) > 1:
        return False
    has_clocks = [source.table.span is not None for source in (first, second)]
    if first.path == second.path and not first.table.shares_rows:
        if not all(has_clocks) or all(map(is_held_out_name, signals[0])):
            return False
        signals = [{re.sub(r"\d", "", name) for name in names} for names in signals]  # y1 and y2
    if not all(has_clocks) and not _have_same_duration(first, second):
        return False
    return 2 * len(signals[0] & signals[1]) < min(map(len, signals))


def _have_same_duration(first: TableSource, second: TableSource) -> bool:
    difference_ns = abs(first.span.last_ns - second.span.last_ns)
    return difference_ns <= 1.5e9 * (first.row_interval or 0.0)


def _assemble_runs(kinds: list[list[TableSource]]) -> list[_Run]:
    """Match the tables of different kinds by the varying words of their paths, or else by time alone."""
    runs = [[table] for table in kinds[0]]
    runs_by_key = dict(zip(_compute_run_keys(kinds[0]), runs, strict=True))
    for kind in kinds[1:]:
        members = set(kind)
        for table, key in zip(kind, _compute_run_keys(kind), strict=True):
            candidates = [runs_by_key[key]] if key in runs_by_key else runs
            matches = [
                run for run in candidates if run[-1] not in members and _overlap_in_time(run[0], table)
            ]
            if len(matches) == 1:
                matches[0].append(table)
            else:
                runs.append([table])
    return runs


def _compute_run_keys(kind: Sequence[TableSource]) -> list[tuple[str, ...]]:
    """Return the words of each table's name that not all tables of its kind have."""
    words = [re.findall(r"[^\W_]+", table.name) for table in kind]
    common_words = set(words[0]).intersection(*words)
    return [tuple(word for word in name if word not in common_words) for name in words]


def _overlap_in_time(first: TableSource, second: TableSource) -> bool:
    """Return whether two tables share at least half of the shorter one's duration."""
    spans = [first.span, second.span]
    shared_ns = min(span.last_ns for span in spans) - max(span.first_ns for span in spans)
    return 2 * shared_ns >= min(span.last_ns - span.first_ns for span in spans)


def _create_joined_source(run: _Run) -> JoinedSource:
    """Join `run`. A table that shares a signal's name with another gets its file name as a prefix."""
    signal_counts = Counter(name for part in run for name in part.table.find_signal_names())
    words = [re.findall(r"[^\W_]+", str(part.path.absolute().with_suffix(""))) for part in run]
    common_words = set(words[0]).intersection(*words)
    for part, path_words in zip(run, words, strict=True):
        if any(signal_counts[name] > 1 for name in part.table.find_signal_names()):
            part.topic = "_".join(word for word in path_words if word not in common_words) or part.path.stem
    for first, second in combinations(run, 2):
        if first.topic and first.topic == second.topic:
            raise KoopmanError(f"{first.name} and {second.name} have the same columns and names; rename one")
    file_names = format_names(dict.fromkeys(part.path.name for part in run))
    note = f"Joined {len(run)} tables on their time, from {file_names}."
    return JoinedSource(" + ".join(dict.fromkeys(part.name for part in run)), run, [note])
