"""The entry point. It registers the commands, and reports a user error as one line with exit status 2."""

import sys
from collections.abc import Sequence

import typer

from koopman_ros.cli import simulate
from koopman_ros.cli.collect import collect_training_set
from koopman_ros.cli.demo import run_demo
from koopman_ros.cli.doctor import check_setup
from koopman_ros.cli.evaluate import evaluate_model
from koopman_ros.cli.excite import write_excitation
from koopman_ros.cli.export import export_model
from koopman_ros.cli.inspect import inspect_logs
from koopman_ros.cli.orders import compare_model_orders
from koopman_ros.cli.output import USER_ERROR_STATUS, print_to_stderr
from koopman_ros.cli.predict import write_predictions
from koopman_ros.cli.report import write_report
from koopman_ros.cli.train import train_model
from koopman_ros.cli.train_controller import design_controller
from koopman_ros.errors import KoopmanError

app = typer.Typer(
    help="From a robot's logs to a live multi-step forecast.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("demo")(run_demo)
app.command("collect")(collect_training_set)
app.command("excite")(write_excitation)
app.command("inspect")(inspect_logs)
app.command("train")(train_model)
app.command("train-controller")(design_controller)
app.command("evaluate")(evaluate_model)
app.command("predict")(write_predictions)
app.command("report")(write_report)
app.command("export")(export_model)
app.command("orders")(compare_model_orders)
app.command("doctor")(check_setup)
app.add_typer(simulate.app, name="simulate")


def run_cli(arguments: Sequence[str] | None = None) -> int:
    """Run a `koopman` command in this process, where it sees the extensions registered at run time.

    Args:
        arguments: The command line without the program name. By default it is `sys.argv[1:]`.

    Returns:
        The exit status: 0 on success, and 2 after a user error, which is printed to stderr.
    """
    try:
        return app(arguments, prog_name="koopman", standalone_mode=False) or 0
    except KoopmanError as error:
        message = str(error)
    except typer.TyperException as error:
        message = error.format_message()
        if message.startswith("Usage:"):  # no command was given, so the message is the help text
            print_to_stderr(message)
            return USER_ERROR_STATUS
        context = getattr(error, "ctx", None)
        message += f" (see '{context.command_path if context else 'koopman'} --help')"
    print_to_stderr(" ".join(["error:", *message.splitlines()]))
    return USER_ERROR_STATUS


def main() -> None:
    """Run the command in `sys.argv`, and exit with its status."""
    sys.exit(run_cli())
