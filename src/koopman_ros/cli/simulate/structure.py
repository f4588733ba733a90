"""`koopman simulate structure`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from koopman_ros.cli import options
from koopman_ros.cli.output import print_json, print_table, print_to_stderr
from koopman_ros.errors import KoopmanError
from koopman_ros.type_aliases import JsonObject

if TYPE_CHECKING:
    from koopman_ros.control.base import Controller

DEVICE_BY_BASELINE = {"bare": "bare", "tmd": "tmd", "lqr": "active"}  # the `device` setting of each baseline


def simulate_structure(
    controller_name: Annotated[
        str | None,
        typer.Option(
            "--controller",
            help="bare, tmd, lqr or a controller file; by default the configured device, with LQR if active.",
        ),
    ] = None,
    record_path: Annotated[
        Path | None,
        typer.Option(
            "--record", help="Ground acceleration as AT2, text or CSV; by default a synthetic motion."
        ),
    ] = None,
    column: Annotated[
        str | None,
        typer.Option(help="The record's acceleration column: its header, or else its zero-based index."),
    ] = None,
    units: Annotated[
        str | None, typer.Option(help="g, m/s2 or gal, if the record does not specify its units.")
    ] = None,
    dt: Annotated[
        float | None, typer.Option(help="Time step in seconds, if the record does not specify it.")
    ] = None,
    peak: Annotated[
        float | None, typer.Option(help="Scale the motion to this peak acceleration, in g.")
    ] = None,
    linear: Annotated[
        bool, typer.Option("--linear", help="Use elastic storeys, without hysteresis.")
    ] = False,
    duration: Annotated[
        float | None, typer.Option(help="Duration in seconds; by default the motion's.")
    ] = None,
    report_directory: Annotated[
        Path | None,
        typer.Option(
            "--report", help="A new directory for a comparison with the bare, TMD and LQR baselines."
        ),
    ] = None,
    seed: options.Seed = 0,
    config_path: options.ConfigPath = None,
    as_json: options.AsJson = False,
) -> None:
    """Simulate the building's response to an earthquake."""
    from koopman_ros.plants import load_config
    from koopman_ros.plants.structure import simulate, synthetic_motion
    from koopman_ros.plants.structure.lqr import BaselineLqr
    from koopman_ros.plants.structure.simulation import FIGURE_UNITS

    overrides: JsonObject = {"linear": True} if linear else {}
    trained_controller = None
    if controller_name is not None:
        trained_controller = _load_trained_controller(controller_name)
        overrides["device"] = DEVICE_BY_BASELINE.get(controller_name, "active")
    config = load_config("structure", config_path, overrides)

    if record_path is not None:
        from koopman_ros.plants.structure.records import read_record

        motion = read_record(record_path, units, dt, peak, column)
    elif units is not None or dt is not None or column is not None:
        raise KoopmanError("--column, --units and --dt apply to a record; add --record, or omit them")
    else:
        motion = synthetic_motion(config.motions, seed, config.sweep.duration)
        if peak is not None:
            motion = motion.scale_to_peak(peak)

    if report_directory is not None:
        from koopman_ros.report.structure.comparison import write_comparison

        write_comparison(report_directory, config, motion, trained_controller, duration, seed)
        print_to_stderr(f"Wrote the comparison to {report_directory}")
    controller = trained_controller or (BaselineLqr(config) if config.device == "active" else None)
    figures = simulate(config, motion, controller, duration, seed).figures
    if as_json:
        print_json(figures)
        return
    case_name = controller_name or ("lqr" if controller else config.device)
    motion_name = record_path.name if record_path else f"synthetic motion {seed}"
    print_to_stderr(f"{motion_name}: {motion.duration:g} s, peak {motion.peak:.3g} g; {case_name}")
    rows = [(name, figures[name], unit) for name, unit in FIGURE_UNITS.items()]
    print_table(["figure", "value", "unit"], rows)


def _load_trained_controller(name: str) -> "Controller | None":
    """Load the controller file `name`, or return None if `name` is a baseline."""
    if name in DEVICE_BY_BASELINE:
        if Path(name).is_file():
            raise KoopmanError(
                f"--controller '{name}' is ambiguous: it names a baseline and a file in the working "
                f"directory; give ./{name} for the file, or run in another directory for the baseline"
            )
        return None
    if not Path(name).expanduser().exists():
        raise KoopmanError(f"--controller '{name}' does not exist; give a controller file, bare, tmd or lqr")

    from koopman_ros.control.loading import load_controller

    return load_controller(name)
