"""Matching channel patterns against a set of logs, and finding the logs that contain the matches."""

import re
from collections.abc import Iterable, Sequence

from koopman_ros.data.loading.channel_scan import ChannelStatistics, TopicStatistics
from koopman_ros.data.loading.log_source import LogSource
from koopman_ros.data.patterns import match_channels, match_topics
from koopman_ros.errors import KoopmanError, format_names, format_suggestion

_ARRAY_LAYOUT_FIELD = re.compile(r"(^|\.)layout\.(data_offset|dim)")  # of a std_msgs MultiArray
_MIN_MESSAGE_COUNT = 20  # a log with fewer messages was stopped before all of its topics had started


def group_channels(sources: Iterable[LogSource]) -> dict[str, list[ChannelStatistics]]:
    """Return the statistics of each scanned channel in every source that contains it, by name."""
    channels: dict[str, list[ChannelStatistics]] = {}
    for source in sources:
        for name, channel in source.channels.items():
            if not _ARRAY_LAYOUT_FIELD.search(channel.field):
                channels.setdefault(name, []).append(channel)
    return channels


def resolve_patterns(patterns: Iterable[str], sources: Sequence[LogSource], notes: list[str]) -> list[str]:
    """Return the scanned channels that `patterns` select and that have a finite value.

    Args:
        patterns: Channel patterns. Exclusions, which start with `!`, are applied last.
        sources: The logs.
        notes: Receives a note on the matches that have no finite value.

    Raises:
        KoopmanError: If a pattern selects no such channel, or its topic is ambiguous.
    """
    channels = group_channels(sources)
    time_channels = {source.time_channel for source in sources}
    selected: list[str] = []
    for pattern in sorted(patterns, key=lambda pattern: pattern.startswith("!")):
        if pattern.startswith("!"):
            excluded = set(match_channels(pattern[1:], channels))
            if not excluded:
                suggestion = format_suggestion(pattern[1:], channels)
                raise KoopmanError(f"no channel matches '{pattern}'; {suggestion}")
            selected = [name for name in selected if name not in excluded]
            continue
        matches = [
            name for name in match_channels(pattern, channels) if name == pattern or name not in time_channels
        ]
        if not matches:
            raise KoopmanError(_describe_missing_match(pattern, sources, list(channels)))
        topics = sorted({channels[name][0].topic for name in matches})
        allows_several_topics = "," in pattern or re.search(r"[*?]", pattern.partition(".")[0])
        if len(topics) > 1 and not allows_several_topics:
            raise KoopmanError(
                f"'{pattern}' is ambiguous: it matches {format_names(topics)}; give the topic's full name"
            )
        empty_names = [name for name in matches if not any(channel.value_count for channel in channels[name])]
        if empty_names == matches:
            raise KoopmanError(f"every value of '{pattern}' is NaN or missing; select other channels")
        if empty_names:
            notes.append(f"Excluded {format_names(empty_names)}, where every value is NaN or missing.")
        selected += [name for name in matches if name not in empty_names]
    return list(dict.fromkeys(selected))


def select_complete_sources(
    sources: Sequence[LogSource], names: Sequence[str], notes: list[str]
) -> list[LogSource]:
    """Return the `sources` that have values of all channels in `names`, and add `notes` on the others.

    Raises:
        KoopmanError: If a file lacks a channel, unless it is nearly empty or was recorded while the robot
            was not publishing.
    """
    missing_by_source = {
        source: [
            name for name in names if not (name in source.channels and source.channels[name].value_count)
        ]
        for source in sources
    }
    complete_sources = [source for source in sources if not missing_by_source[source]]
    complete_paths = {source.path for source in complete_sources}
    for source, missing_names in missing_by_source.items():
        missing = format_names(missing_names)
        if source.path in complete_paths:  # another episode, or another group of arrays, in the same file
            if missing_names and all(name in source.channels for name in names):
                notes.append(f"Skipped {source.name}, where every value of {missing} is missing.")
            continue
        source.scan_channels(["*"])
        message_count = sum(topic.message_count for topic in source.topics.values())
        lacks_all = len(missing_names) == len(names)
        if complete_sources and message_count < _MIN_MESSAGE_COUNT:
            notes.append(f"Skipped {source.name}, which contains only {message_count} messages.")
        elif lacks_all and any(_has_topic_subset(source, other) for other in complete_sources):
            notes.append(f"Skipped {source.name}, which was recorded while the robot was not publishing.")
        elif len({other.path for other in sources}) > 1:
            raise KoopmanError(
                f"{source.name} has no {missing}, so the logs may be from different robots; "
                "read them separately, or select channels that all of them have"
            )
        else:
            raise KoopmanError(
                f"{source.name} has no {missing} together with the other channels; "
                "'koopman inspect' lists its channels"
            )
    return complete_sources


def find_decoding_error(topics: Iterable[TopicStatistics]) -> str:
    """Return the error of the first topic of which no field could be decoded, or ""."""
    return next((topic.error for topic in topics if topic.error and not topic.channels), "")


def _has_topic_subset(source: LogSource, other: LogSource) -> bool:
    """Return whether `source` has only some topics of `other`, as if teleoperation started first."""
    return bool(source.topic_types) and source.topic_types.keys() < other.topic_types.keys()


def _describe_missing_match(pattern: str, sources: Sequence[LogSource], names: Sequence[str]) -> str:
    """Return the error message for a `pattern` that matches none of the channel `names`."""
    topics = list(dict.fromkeys(topic for source in sources for topic in source.topic_types))
    matched_topics = match_topics([pattern], topics)
    if topics and not matched_topics:
        return f"no topic matches '{pattern}'; {format_suggestion(pattern.partition('.')[0], topics)}"
    scanned = [
        source.topics[topic] for source in sources for topic in matched_topics if topic in source.topics
    ]
    error = find_decoding_error(scanned)
    if error:
        return error if "; " in error else f"{error}; give the matching .msg files with --msg"
    if scanned and not any(topic.channels for topic in scanned):
        content = "numeric fields" if any(topic.message_count for topic in scanned) else "messages"
        return f"{format_names(matched_topics)} has no {content}; select another topic"
    if not names:
        return f"{sources[0].name} contains no messages; record it again"
    suggestion = format_suggestion(pattern, names)
    return f"no channel matches '{pattern}'; {suggestion} ('koopman inspect' lists the channels)"
