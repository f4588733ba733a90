"""`koopman doctor`."""

from pathlib import Path
from typing import Annotated

import typer

from koopman_ros.cli import options
from koopman_ros.cli.output import print_json, print_table

PROBLEM_STATUS = 1


def check_setup(
    path: Annotated[
        Path | None, typer.Argument(metavar="[FILE]", help="A model or a controller whose topics to check.")
    ] = None,
    namespace: Annotated[str, typer.Option(help="The namespace in which its node would run.")] = "/",
    mapping: Annotated[
        list[str] | None, typer.Option(help="COLUMN=TOPIC.FIELD, as in the node's parameter. Repeatable.")
    ] = None,
    duration: Annotated[
        float, typer.Option(min=0.1, max=600, help="Seconds to wait for discovery, and then for messages.")
    ] = 2.0,
    as_json: options.AsJson = False,
) -> None:
    """Check ROS, the middleware, and a file's topics, types and rates against the running graph.

    The exit status is 1 if a check fails. No command is published.
    """
    from koopman_ros.serving.graph_checks import Finding, list_requirements
    from koopman_ros.serving.node_parameters import parse_assignments

    assignments = parse_assignments(mapping or (), "--mapping", "COLUMN=TOPIC.FIELD")
    requirements = list_requirements(path, assignments) if path else {}
    try:
        from koopman_ros.nodes.doctor import examine_graph
    except ImportError as error:
        hint = "source /opt/ros/DISTRO/setup.bash and use its Python, or install koopman_ros[ros]"
        findings = [Finding("error", "ROS", f"{str(error).splitlines()[0]}; {hint}")]
    else:
        findings = examine_graph(requirements, namespace, duration)
    is_ok = all(finding.level != "error" for finding in findings)
    if as_json:
        print_json({"ok": is_ok, "findings": [finding._asdict() for finding in findings]})
    else:
        print_table(["result", "check", ""], findings)
    if not is_ok:
        raise typer.Exit(PROBLEM_STATUS)
