"""`koopman report`."""

from pathlib import Path
from typing import Annotated

import typer

from koopman_ros.cli import options
from koopman_ros.cli.data_loading import MODEL_DATA_OPTIONS, DataOptions, add_data_options, read_dataset
from koopman_ros.cli.output import print_json


@add_data_options(*MODEL_DATA_OPTIONS)
def write_report(
    model_path: options.ModelPath,
    log_paths: options.LogPaths,
    output_path: Annotated[Path, typer.Option("--out", help="The HTML file to write.")],
    steps: options.Horizon = None,
    *,
    data_options: DataOptions,
    as_json: options.AsJson = False,
) -> None:
    """Write an HTML report of a model's forecasts, errors, spectrum and health."""
    from koopman_ros.io.files import check_output_path
    from koopman_ros.models.model import load
    from koopman_ros.report.page import save_report

    check_output_path(output_path)
    model = load(model_path)
    dataset = read_dataset(log_paths, data_options, like=model)
    evaluation = save_report(model, dataset, output_path, steps, title=model_path.name)
    if as_json:
        print_json({"out": str(output_path), **evaluation.to_dict(), "modes": model.spectrum().to_rows()})
    else:
        print(f"Wrote {output_path}")
