"""`koopman simulate msd`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from koopman_ros.cli import options
from koopman_ros.cli.output import print_figures_of_merit
from koopman_ros.errors import KoopmanError
from koopman_ros.type_aliases import JsonObject

if TYPE_CHECKING:
    from koopman_ros.plants.msd import MsdConfig

MAX_TARGET = 1000  # [m]


def simulate_msd(
    mass_count: Annotated[int | None, typer.Option("--masses", help="Number of masses.")] = None,
    signal: Annotated[
        str | None, typer.Option(help="The excitation signal: staircase, multisine or chirp.")
    ] = None,
    duration: Annotated[float | None, typer.Option(help="Duration in seconds.")] = None,
    disturbance: Annotated[
        float | None, typer.Option(help="An unmeasured force on the last mass, in N.")
    ] = None,
    controller_path: Annotated[
        Path | None, typer.Option("--controller", help="A controller file, which replaces the signal.")
    ] = None,
    target: Annotated[
        float | None, typer.Option(help="Position reference of the last mass, in m; by default random steps.")
    ] = None,
    seed: options.Seed = 0,
    config_path: options.ConfigPath = None,
    as_json: options.AsJson = False,
) -> None:
    """Simulate the mass-spring-damper chain. Omitted options take their values from the settings."""
    from koopman_ros.plants import load_config, msd

    if target is not None and not abs(target) <= MAX_TARGET:
        raise KoopmanError(f"--target is {target:g}; it must be finite and within {MAX_TARGET} m of zero")
    overrides: JsonObject = {"sweep": {}}
    if mass_count is not None:
        overrides["masses"] = mass_count
    if disturbance is not None:
        overrides["disturbance"] = disturbance
    if signal is not None:
        overrides["sweep"]["signals"] = [signal]
    if duration is not None:
        overrides["sweep"]["duration"] = duration
    config = load_config("msd", config_path, overrides)

    if controller_path is None:
        if target is not None:
            raise KoopmanError(
                "--target requires --controller; create one with `koopman train-controller msd`"
            )
        figures = msd.simulate(config, seed).figures
    else:
        if signal is not None:
            raise KoopmanError("--controller and --signal are mutually exclusive; give only one of them")
        figures = _simulate_closed_loop(config, controller_path, target, seed)
    print_figures_of_merit(figures, as_json)


def _simulate_closed_loop(
    config: "MsdConfig", controller_path: Path, target: float | None, seed: int
) -> dict[str, float]:
    import numpy as np

    from koopman_ros.control.closed_loop import ControllerDriver
    from koopman_ros.control.loading import load_controller
    from koopman_ros.control.tracking import TrackingController
    from koopman_ros.plants import msd

    controller = load_controller(controller_path)
    chain = msd.Chain(config, np.random.default_rng(seed))
    driver = ControllerDriver(controller, chain)
    reference = msd.sample_step_reference(config, seed, target)
    if isinstance(controller, TrackingController):
        controller.track({chain.channels[config.masses - 1]: reference})
    elif reference.any():
        raise KoopmanError(f"a {controller.kind} controller cannot track a reference; give --target 0")
    return msd.simulate_tracking(chain, driver, reference)
