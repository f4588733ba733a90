"""`koopman export`."""

from pathlib import Path
from typing import Annotated

import typer

from koopman_ros.cli import options
from koopman_ros.cli.output import print_json
from koopman_ros.errors import require_module


def export_model(
    model_path: options.ModelPath,
    output_path: Annotated[
        Path, typer.Option("--out", help="The .onnx, .casadi, .c, .mat or .npz file to write.")
    ],
    steps: Annotated[int, typer.Option(help="Forecast horizon of an ONNX or CasADi file, in steps.")] = 50,
    continuous: Annotated[bool, typer.Option("--continuous", help="Write continuous-time matrices.")] = False,
    as_json: options.AsJson = False,
) -> None:
    """Export the complete forecast for ONNX, CasADi or C, or A, B and C for MATLAB or NumPy.

    MODEL may also be an LQR controller, which is written as C.
    """
    from koopman_ros.io.container import read_content_type
    from koopman_ros.models.model import load

    omissions = []
    if read_content_type(model_path) == "controller":
        require_module("casadi", "export")
        from koopman_ros.control.c_export import export_controller
        from koopman_ros.control.loading import load_controller

        export_controller(load_controller(model_path), output_path)
    else:
        omissions = load(model_path).export(output_path, steps, continuous)
    if as_json:
        print_json({"out": str(output_path), "leaves_out": omissions})
        return
    print(f"Wrote {output_path}")
    if omissions:
        print("These matrices do not represent the complete model:")
        for omission in omissions:
            print(f"- {omission}")
        print("An .onnx file is complete; a model trained with --for-control has exact A, B and C.")
