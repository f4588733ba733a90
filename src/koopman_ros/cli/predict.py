"""`koopman predict`."""

from pathlib import Path
from typing import Annotated

import typer

from koopman_ros.cli import options
from koopman_ros.cli.data_loading import MODEL_DATA_OPTIONS, DataOptions, add_data_options, read_dataset
from koopman_ros.cli.output import print_json


@add_data_options(*MODEL_DATA_OPTIONS)
def write_predictions(
    model_path: options.ModelPath,
    log_paths: options.LogPaths,
    output_path: Annotated[Path, typer.Option("--out", help="The .npz or .csv file to write.")],
    steps: Annotated[int, typer.Option(help="Forecast horizon in steps.")] = 50,
    stride: Annotated[int, typer.Option(help=options.STRIDE_HELP)] = 1,
    *,
    data_options: DataOptions,
    as_json: options.AsJson = False,
) -> None:
    """Write the forecast from every row of a log, with the logged inputs as the plan."""
    from koopman_ros.models.model import load
    from koopman_ros.report.predictions import check_prediction_path, save_predictions

    check_prediction_path(output_path)
    model = load(model_path)
    dataset = read_dataset(log_paths, data_options, like=model)
    forecast_count = save_predictions(model, dataset, output_path, steps, stride)
    if as_json:
        print_json({"out": str(output_path), "forecasts": forecast_count, "steps": steps})
    else:
        print(f"Wrote {forecast_count} forecasts of {steps} steps to {output_path}")
