"""`koopman simulate --model MODEL --controller FILE`."""

from pathlib import Path
from typing import Annotated

import typer

from koopman_ros.cli import options
from koopman_ros.cli.output import print_figures_of_merit
from koopman_ros.errors import KoopmanError

DEFAULT_STEP_COUNT = 500


def simulate_model(
    context: typer.Context,
    model_path: Annotated[
        Path | None,
        typer.Option(
            "--model", help="A model file, which stands for the plant; or an MPC file, for its model."
        ),
    ] = None,
    controller_path: Annotated[Path | None, typer.Option("--controller", help="A controller file.")] = None,
    initial_states: Annotated[
        list[str] | None,
        typer.Option(
            "--start", metavar="PATTERN=VALUE", help="An initial state; by default its training mean."
        ),
    ] = None,
    references: Annotated[
        list[str] | None,
        typer.Option("--reference", metavar="PATTERN=VALUE", help="A reference; by default the design's."),
    ] = None,
    duration: Annotated[
        float | None, typer.Option(help=f"Duration in seconds; by default {DEFAULT_STEP_COUNT} samples.")
    ] = None,
    sensor_noise: Annotated[float, typer.Option(help="Standard deviation, in each state's unit.")] = 0.0,
    delay: Annotated[float, typer.Option(help="Delay of the commands, in seconds.")] = 0.0,
    seed: options.Seed = 0,
    as_json: options.AsJson = False,
) -> None:
    """Simulate one run of a built-in plant, or of a controller on a model, and print its figures of merit."""
    if context.invoked_subcommand:
        if any(
            getattr(context.get_parameter_source(name), "name", "") == "COMMANDLINE"
            for name in context.params
        ):
            raise KoopmanError(
                f"options before '{context.invoked_subcommand}' apply only without a plant; "
                "give the plant's options after its name"
            )
        return
    if model_path is None or controller_path is None:
        raise KoopmanError("give a plant, or both --model and --controller; see 'koopman simulate --help'")

    from koopman_ros.control.loading import load_controller, load_plant_model
    from koopman_ros.control.model_run import create_conditions, measure_run
    from koopman_ros.control.tracking import TrackingController
    from koopman_ros.data.assignments import apply_assignments

    model = load_plant_model(model_path)
    controller = load_controller(controller_path)
    if references:
        if not isinstance(controller, TrackingController) or not controller.tracked_names:
            raise KoopmanError("this controller tracks no channel; omit --reference")
        reference = apply_assignments(
            references, controller.tracked_names, controller.reference[-1], "--reference"
        )
        controller.track(reference[None])
    state = apply_assignments(initial_states or [], model.state_names, model.normalizer.mean, "--start")
    duration = DEFAULT_STEP_COUNT * model.dt if duration is None else duration
    conditions = create_conditions(model, state, duration, sensor_noise, delay, seed)
    print_figures_of_merit(measure_run(controller, model, conditions), as_json)
