"""The result of `koopman inspect`: the contents of a set of logs, and a command that trains on them."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from koopman_ros.data.loading.channel_matching import group_channels
from koopman_ros.data.loading.channel_scan import ChannelStatistics, TopicStatistics
from koopman_ros.data.loading.channel_selection import ChannelSelection, select_channels
from koopman_ros.data.loading.default_states import COMMAND_TOPIC
from koopman_ros.data.loading.held_values import describe_held_values
from koopman_ros.data.loading.log_source import LogSource, ReadOptions
from koopman_ros.data.loading.opening import open_logs
from koopman_ros.data.loading.proposal import propose_channels
from koopman_ros.data.loading.reading import Paths, TimeOptions, read_selection
from koopman_ros.data.loading.settings import DataSettings
from koopman_ros.data.patterns import compress_to_patterns
from koopman_ros.errors import KoopmanError
from koopman_ros.messages.definitions import normalize_paths, read_msg_files
from koopman_ros.type_aliases import JsonObject


def summarize_logs(paths: Paths, settings: DataSettings | None = None) -> JsonObject:
    """Scan all channels of the logs in `paths`, and read them with `settings`.

    Returns:
        The log count in "logs", statistics in "topics" and "channels", and "notes". If the logs can be read,
        "selection" describes the data set and "train" is a shell command. Otherwise "problem" is the reason.
        Unless `settings` select channels, they are proposed for the "reasons". If there are inputs,
        "train_without_inputs" is the command for a robot that has no plan.

    Raises:
        KoopmanError: If a log cannot be opened, or `settings` select channels that cannot be read.
    """
    settings = settings or DataSettings()
    times = TimeOptions(settings.dt, settings.start, settings.end)
    options = ReadOptions(
        settings.time,
        settings.dt,
        read_msg_files(settings.msg or ()),
        encoding=settings.encoding,
        join=settings.join,
    )
    sources, notes = open_logs(paths, options)
    topics: dict[str, list[TopicStatistics]] = {}
    for source in sources:
        source.scan_channels(["*"])
        for name, statistics in source.topics.items():
            topics.setdefault(name, []).append(statistics)
    channels = group_channels(sources)
    summary: JsonObject = {
        "logs": len(sources),
        "topics": [_summarize_topic(name, topics[name]) for name in sorted(topics)],
        "channels": [_summarize_channel(name, statistics) for name, statistics in channels.items()],
        "time_columns": list(dict.fromkeys(filter(None, (source.time_channel for source in sources)))),
        "selection": None,
        "reasons": [],
        "train": None,
        "train_without_inputs": None,
        "problem": None,
    }
    read_dataset = partial(read_selection, times=times, options=options, discovery_notes=notes)
    has_user_selection = bool(settings.states or settings.inputs or settings.disturbances)
    try:
        selection = select_channels(sources, settings.states, settings.inputs, settings.disturbances)
        data = None
        if not has_user_selection:
            proposal = propose_channels(selection, read_dataset)
            if settings.inputs == []:
                proposal = proposal._replace(input_names=[], reasons=[])
            proposed = replace(selection, state_names=proposal.state_names, input_names=proposal.input_names)
            try:
                data = read_dataset(proposed)
                selection = proposed
                summary["reasons"] = proposal.reasons
            except KoopmanError as error:
                summary["reasons"] = [f"The proposed channels cannot be read together: {error}."]
        if data is None:
            data = read_dataset(selection)
    except KoopmanError as error:
        if has_user_selection:
            raise
        notes += [note for source in sources for note in source.get_notes()]
        return summary | {"problem": str(error), "notes": list(dict.fromkeys(notes))}

    command_topics = {
        channel.topic
        for statistics in channels.values()
        for channel in statistics
        if channel.value_range > 0 and COMMAND_TOPIC.search(channel.topic)
    }
    format_command = partial(_format_train_command, normalize_paths(paths), sources, settings)
    if len(selection.input_names) > len(selection.disturbance_names):
        summary["train_without_inputs"] = format_command(replace(selection, input_names=[]))
    return summary | {
        "selection": {
            "states": data.state_names,
            "inputs": data.input_names,
            "dt": data.dt,
            "episodes": len(data.episodes),
            "rows": data.row_count,
            "possible_inputs": [] if data.input_names else sorted(command_topics),
        },
        "train": format_command(selection),
        "notes": data.notes + describe_held_values(selection.sources[0], data.state_names, data.dt),
    }


def _summarize_topic(name: str, statistics: Sequence[TopicStatistics]) -> JsonObject:
    """Combine the statistics of one topic in several logs. The rate is that of the largest log."""
    largest = max(statistics, key=lambda topic: topic.message_count)
    intervals = largest.timing.intervals if largest.timing else None
    if largest.timing is None:
        clock = None
    elif not largest.msgtype:
        clock = "time"
    else:
        clock = "stamp" if largest.timing.is_stamped else "receipt"
    return {
        "name": name,
        "type": largest.msgtype or None,
        "messages": sum(topic.message_count for topic in statistics),
        "rate": 1 / intervals.mean_interval if intervals and intervals.interval_count > 2 else None,
        "clock": clock,
        "longest_interval": max(float(topic.longest_intervals.max(initial=0)) for topic in statistics),
        "gaps": sum(topic.gap_count for topic in statistics),
        "resets": sum(topic.reset_count for topic in statistics),
        "problem": largest.error or None,
    }


def _summarize_channel(name: str, statistics: Sequence[ChannelStatistics]) -> JsonObject:
    """Combine the statistics of one channel in several logs."""
    non_empty = [channel for channel in statistics if channel.value_count]
    low = min((channel.low for channel in non_empty), default=None)
    high = max((channel.high for channel in non_empty), default=None)
    state = "empty"
    if non_empty:
        state = "constant" if low == high else "moving"
    return {
        "name": name,
        "topic": statistics[0].topic,
        "field": statistics[0].field,
        "values": sum(channel.value_count for channel in statistics),
        "min": low,
        "max": high,
        "state": state,
    }


def _format_train_command(
    paths: Sequence[Path], sources: Sequence[LogSource], settings: DataSettings, selection: ChannelSelection
) -> str:
    """Return a shell command that trains on exactly the channels of `selection`."""
    time_channels = {source.time_channel for source in sources}
    selectable_names = [
        name
        for name, statistics in group_channels(sources).items()
        if name not in time_channels and any(channel.value_count for channel in statistics)
    ]
    arguments = ["koopman", "train"]
    arguments += [f"./{path}" if str(path).startswith("-") else str(path) for path in paths]
    names_by_option = {
        "--states": selection.state_names,
        "--inputs": [name for name in selection.input_names if name not in selection.disturbance_names],
        "--disturbances": selection.disturbance_names,
    }
    for option, names in names_by_option.items():
        for pattern in compress_to_patterns(names, selectable_names, allow_exclusions=True):
            arguments += [option, pattern]
    for msg_path in settings.msg or ():
        arguments += ["--msg", str(msg_path)]
    for name in ("dt", "start", "end", "time", "encoding"):
        value = getattr(settings, name)
        if value is not None:
            arguments += [f"--{name}", str(value)]
    if settings.join is not None:
        arguments.append("--join" if settings.join else "--no-join")
    return shlex.join([*arguments, "--out", str(_find_unused_model_path(paths[0]))])


def _find_unused_model_path(log_path: Path) -> Path:
    """Return a file name in the working directory that is derived from `log_path` and does not exist."""
    stem = re.sub(r"\W+", "_", log_path.resolve().stem).strip("_") or "model"
    path = Path(f"{stem}.safetensors")
    number = 1
    while path.exists():
        number += 1
        path = Path(f"{stem}_{number}.safetensors")
    return path
