"""`koopman inspect`."""

import textwrap

from koopman_ros.cli import options
from koopman_ros.cli.data_loading import ALL_DATA_OPTIONS, DataOptions, add_data_options
from koopman_ros.cli.output import print_json, print_table
from koopman_ros.errors import format_names
from koopman_ros.type_aliases import JsonObject

LINE_WIDTH = 110
_HEADER_BY_TOPIC_KEY = {
    "type": "type",
    "messages": "messages",
    "rate": "rate [Hz]",
    "clock": "clock",
    "longest_interval": "max interval [s]",
    "gaps": "gaps",
    "resets": "resets",
}
_LABEL_BY_CHANNEL_STATE = {"moving": "varying", "constant": "constant", "empty": "always NaN"}


@add_data_options(*ALL_DATA_OPTIONS)
def inspect_logs(
    log_paths: options.LogPaths,
    *,
    data_options: DataOptions,
    config_path: options.ConfigPath = None,
    as_json: options.AsJson = False,
) -> None:
    """Show the topics, channels, rates and gaps of logs, and the matching train command."""
    from koopman_ros.data.loading.settings import DataSettings
    from koopman_ros.data.loading.summary import summarize_logs

    settings = DataSettings.from_config(config_path, **data_options)
    summary = summarize_logs(log_paths, settings)
    if as_json:
        print_json(summary)
        return
    _print_topic_table(summary["topics"])
    _print_channels(summary)
    print("", *summary["notes"], sep="\n")
    _print_selection(summary)


def _print_topic_table(topics: list[JsonObject]) -> None:
    rows = []
    empty_topic_names = []
    for topic in topics:
        if topic["messages"]:
            cells = ["-" if topic[key] is None else topic[key] for key in _HEADER_BY_TOPIC_KEY]
            rows.append([topic["name"] or "(table)", *cells])
        else:
            empty_topic_names.append(topic["name"])
    print_table(["topic", *_HEADER_BY_TOPIC_KEY.values()], rows)
    if empty_topic_names:
        _print_wrapped_line(f"No messages on: {', '.join(empty_topic_names)}", indent="")


def _print_channels(summary: JsonObject) -> None:
    for topic in summary["topics"]:
        if not topic["messages"]:
            continue
        channels = [channel for channel in summary["channels"] if channel["topic"] == topic["name"]]
        lines = [topic["problem"]] if topic["problem"] else []
        lines += _format_channel_groups(channels)
        if lines:
            print(f"\n{topic['name'] or 'Columns'}")
        for line in lines:
            _print_wrapped_line(line, indent="  ")


def _format_channel_groups(channels: list[JsonObject]) -> list[str]:
    """Return one line each for the varying, the constant and the all-NaN channels of a topic."""
    from koopman_ros.data.patterns import compress_to_patterns

    all_fields = [channel["field"] for channel in channels]
    lines = []
    for state, label in _LABEL_BY_CHANNEL_STATE.items():
        fields = [channel["field"] for channel in channels if channel["state"] == state]
        scalar_fields = [field for field in fields if "[" not in field]
        # Sorting makes motor[0].q, motor[1].q, ... adjacent, so that they compress to one pattern.
        indexed_fields = sorted(
            (field for field in fields if "[" in field),
            key=lambda field: (field.partition("[")[0], field.rpartition("]")[2]),
        )
        patterns = scalar_fields + compress_to_patterns(indexed_fields, all_fields)
        if patterns:
            lines.append(f"{label}: {format_names(patterns, 60)}")
    return lines


def _print_selection(summary: JsonObject) -> None:
    selection = summary["selection"]
    if not selection:
        print(f"Nothing to train on: {summary['problem']}.")
        return
    if summary["reasons"]:
        print("", *summary["reasons"], sep="\n")
    if summary["train_without_inputs"]:
        print(f"For a robot that has no plan of its inputs: {summary['train_without_inputs']}\n")
    if selection["possible_inputs"]:
        print(f"Commands that could be added with --inputs: {format_names(selection['possible_inputs'])}.")
    counts = {
        "state": len(selection["states"]),
        "input": len(selection["inputs"]),
        "episode": selection["episodes"],
        "row": selection["rows"],
    }
    sizes = ", ".join(f"{count} {noun}{'' if count == 1 else 's'}" for noun, count in counts.items())
    print(f"The training data would have {sizes}, at dt = {selection['dt']:g} s:\n\n{summary['train']}")


def _print_wrapped_line(line: str, indent: str) -> None:
    wrapper = textwrap.TextWrapper(
        LINE_WIDTH, initial_indent=indent, subsequent_indent=indent + "  ", break_long_words=False
    )
    print(wrapper.fill(line))
