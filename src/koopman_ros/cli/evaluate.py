"""`koopman evaluate`."""

from typing import Annotated

import typer

from koopman_ros.cli import options
from koopman_ros.cli.data_loading import MODEL_DATA_OPTIONS, DataOptions, add_data_options, read_dataset
from koopman_ros.cli.output import print_json, print_nmse_table, print_table
from koopman_ros.type_aliases import JsonObject

MAX_PRINTED_WARNINGS = 5
MAX_PRINTED_CHANNELS = 24


@add_data_options(*MODEL_DATA_OPTIONS)
def evaluate_model(
    model_path: options.ModelPath,
    log_paths: options.LogPaths,
    steps: options.Horizon = None,
    stride: Annotated[int | None, typer.Option(help=options.STRIDE_HELP)] = None,
    *,
    data_options: DataOptions,
    as_json: options.AsJson = False,
) -> None:
    """Compare a model's forecast error with baselines, and detect out-of-distribution data.

    --states and --inputs select channels to substitute for the model's, such as a table's test columns.
    """
    from koopman_ros.models.model import load
    from koopman_ros.report.channel_errors import tabulate_channel_errors
    from koopman_ros.report.metrics import evaluate

    model = load(model_path)
    dataset = read_dataset(log_paths, data_options, like=model)
    evaluation = evaluate(model, dataset, steps, stride)
    result = evaluation.to_dict()
    if as_json:
        print_json(result)
        return
    print_table(*tabulate_channel_errors(evaluation, MAX_PRINTED_CHANNELS))
    print()
    _print_accuracy(model.kind, result)
    _print_health(result["health"])


def _print_accuracy(model_kind: str, result: JsonObject) -> None:
    print_nmse_table(model_kind, result, f"NMSE of {result['forecasts']} forecasts")
    if result["nmse_by_gait"]:
        rows = [[gait, *scores.values()] for gait, scores in result["nmse_by_gait"].items()]
        print()
        print_table(["gait", model_kind, "linear", "hold"], rows)
    if result["verdict"]:
        print(result["verdict"])
    coverage = result["coverage_by_step"]
    if coverage:
        print(
            f"\nCoverage of the 90% prediction interval: {coverage[0]:.1%} at the first step, "
            f"{coverage[-1]:.1%} at the last"
        )


def _print_health(health: JsonObject) -> None:
    print(f"{'OK' if health['ok'] else 'WARNING'}: {health['message']}")
    if health["warnings"]:
        print(
            f"{health['share_outside']:.1%} of the log is out of distribution; --json lists every interval."
        )
        # Converted to text here, so that `print_table` does not round the times.
        rows = [list(map(str, warning.values())) for warning in health["warnings"][:MAX_PRINTED_WARNINGS]]
        print_table(["episode", "start [s]", "end [s]", ""], rows)
