"""`koopman orders`."""

from typing import Annotated

import typer

from koopman_ros.cli import options
from koopman_ros.cli.data_loading import DataOptions, add_data_options, read_dataset
from koopman_ros.cli.output import print_json, print_table, print_to_stderr


@add_data_options("states", "inputs", "dt")
def compare_model_orders(
    log_paths: options.LogPaths,
    orders: Annotated[
        list[int] | None, typer.Option("--order", help="An order to evaluate; repeat it for several.")
    ] = None,
    kind: Annotated[str, typer.Option(help=f"{options.MODEL_KIND_HELP}.")] = "neural",
    budget: Annotated[float, typer.Option(help="Training time limit per order, in seconds.")] = 10.0,
    weighting: options.Weighting = None,
    *,
    data_options: DataOptions,
    config_path: options.ConfigPath = None,
    as_json: options.AsJson = False,
) -> None:
    """Show the retained energy and the validation loss as functions of the model order."""
    from koopman_ros.training.order_comparison import compare_orders, select_smallest_order

    dataset = read_dataset(log_paths, data_options, config_path)
    trials = compare_orders(
        dataset,
        orders,
        kind,
        budget,
        report=lambda trial: print_to_stderr(f"Evaluated order {trial.order}."),
        weighting=weighting,
        config=config_path,
    )
    suggested_order = select_smallest_order(trials)
    if as_json:
        results = [
            {"order": trial.order, "energy_lost": trial.energy_lost, "loss": trial.loss} for trial in trials
        ]
        print_json({"orders": results, "suggested": suggested_order})
        return
    rows = [[trial.order, f"{100 * (1 - trial.energy_lost):.6f} %", trial.loss] for trial in trials]
    print_table(["order", "retained energy", "validation loss"], rows)
    print(f"Order {suggested_order} is the smallest whose loss is within 10 % of the minimum.")
