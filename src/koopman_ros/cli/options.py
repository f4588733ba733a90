"""The arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

PLANT_HELP = "quadruped, msd, structure, or another registered plant."
MODEL_KIND_HELP = "koopman, bilinear, neural, linear, or another registered model kind"
STRIDE_HELP = "Rows between the starts of consecutive forecasts."

AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
ConfigPath = Annotated[
    Path | None, typer.Option("--config", help="A YAML file of settings, or the name of one in config/.")
]
ModelPath = Annotated[Path, typer.Argument(metavar="MODEL", help="A model file.")]
Horizon = Annotated[int | None, typer.Option("--steps", help="Forecast horizon in steps; 50 by default.")]
Seed = Annotated[int, typer.Option("--seed", min=0, help="Random seed.")]
OptionalSeed = Annotated[int | None, typer.Option("--seed", help="Random seed; 0 by default.")]
Weighting = Annotated[
    str | None, typer.Option("--weighting", help="Channel weighting in the loss: equal, energy or auto.")
]
LogPaths = Annotated[
    list[Path], typer.Argument(metavar="DATA...", help="Bags, tables, or directories that contain them.")
]
