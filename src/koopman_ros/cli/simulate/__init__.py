"""`koopman simulate`: a controller on a model, or a subcommand for a built-in plant with its own options."""

import typer

from koopman_ros.cli.simulate.model import simulate_model
from koopman_ros.cli.simulate.msd import simulate_msd
from koopman_ros.cli.simulate.quadruped import simulate_quadruped
from koopman_ros.cli.simulate.structure import simulate_structure

app = typer.Typer(no_args_is_help=True)
app.callback(invoke_without_command=True)(simulate_model)
app.command("msd")(simulate_msd)
app.command("structure")(simulate_structure)
app.command("quadruped")(simulate_quadruped)
