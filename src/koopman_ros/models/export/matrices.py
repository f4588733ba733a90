"""A model as state-space matrices in the data's units."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from koopman_ros.errors import KoopmanError, format_names, require_module
from koopman_ros.io.container import Arrays
from koopman_ros.models.linearisation import linearise_model
from koopman_ros.models.network_structure import BilinearTerm, Recurrence
from koopman_ros.models.parts import ModelParts
from koopman_ros.models.residual_mlp import ResidualMlp
from koopman_ros.models.transformed_dynamics import get_inner_dynamics, require_networks

if TYPE_CHECKING:
    import control

FORMAT_VERSION = 1
EQUATIONS = (
    "x[k+1] = A x[k] + B (u[k] - input_mean) + drift; y[k] = y0 + C x[k]; "
    "x[0] = E h, where h holds `history` rows of y - state_mean, oldest first, and then the rows of "
    "u - input_mean between them; u and y are in the data's units"
)
BILINEAR_EQUATION = "; to first order in u, A becomes A + sum of N[i] (u[k] - input_mean)[i]"


class _Nonlinearity(NamedTuple):
    """A part of a model that A, B and C only approximate."""

    cause: str
    consequence: str = ""


def compute_matrices(model: ModelParts) -> Arrays:
    """Return the contents of a `.mat` or `.npz` export: the arrays of `EQUATIONS`, the scaling and the names.

    The array `leaves_out` has a sentence for each part of the model that the equations omit.

    Raises:
        KoopmanError: If the model is neural.
    """
    if model.kind == "neural":
        raise KoopmanError(
            "a neural model has no constant A and B; export it as .onnx, or use model.linearise at a point"
        )
    normalizer = model.normalizer
    networks = require_networks(model.dynamics)
    system = linearise_model(model, normalizer.mean, normalizer.input_mean if model.input_names else None)
    arrays = {
        "A": system.A,
        "B": system.B,
        "C": system.C,
        "drift": system.drift,
        "y0": system.y0,
        "dt": np.array(system.dt),
        "state_mean": normalizer.mean,
        "state_scale": normalizer.scale,
        "history": np.array(float(model.history)),
        "input_mean": normalizer.input_mean,
        "input_scale": normalizer.input_scale,
    }
    omissions = [cause + consequence for cause, consequence in _find_nonlinearities(model)]
    if networks.encoder.hidden:
        omissions.append("the encoder is a network, so there is no E to find x[0] from a history")
    elif model.dynamics.networks is None:
        omissions.append("the encoder reads observables of the states, so there is no E")
    else:
        arrays["E"] = _compute_encoder_matrix(model, networks.encoder, len(system.A))
    if networks.bilinear_term and model.dynamics.bilinear_term:
        arrays["N"] = _compute_bilinear_matrices(model, networks.bilinear_term, system.B.shape)
    anchored_names = [model.state_names[i] for i in normalizer.anchored_indices if normalizer.scale[i]]
    if anchored_names:
        omissions.append(
            f"the origin or sign of {format_names(anchored_names)} follows the newest sample; "
            "here it is fixed"
        )
    if model.relift_steps:
        omissions.append(f"the model lifts its own forecast again every {model.relift_steps} steps")
    return arrays | {
        "state_names": np.array(model.state_names, str),
        "input_names": np.array(model.input_names, str),
        "leaves_out": np.array(omissions, str),
        "equations": np.array(EQUATIONS + BILINEAR_EQUATION * ("N" in arrays)),
        "format": np.array(FORMAT_VERSION),
    }


def create_state_space(
    model: ModelParts, states: ArrayLike | None, inputs: ArrayLike | None
) -> "control.StateSpace":
    """Return `model` as a python-control system. See `Model.state_space`."""
    require_module("control", "export")
    import control

    if not model.input_names:
        raise KoopmanError("python-control needs a system with inputs; export this model as .npz or .mat")
    if states is None:
        nonlinearities = _find_nonlinearities(model)
        if nonlinearities:
            raise KoopmanError(
                f"{nonlinearities[0].cause}, so A, B and C are valid only near an operating point; "
                "pass its states and inputs, or train with for_control=True"
            )
        states = model.normalizer.mean
        inputs = model.normalizer.input_mean
    system = linearise_model(model, states, inputs)
    # python-control reserves the dot for the names of subsystems.
    input_labels = [name.replace(".", "_") for name in model.input_names]
    output_labels = [name.replace(".", "_") for name in model.state_names]
    return control.ss(system.A, system.B, system.C, 0, model.dt, inputs=input_labels, outputs=output_labels)


def _compute_encoder_matrix(model: ModelParts, encoder: ResidualMlp, state_size: int) -> np.ndarray:
    """Return E for an affine `encoder`, where x has `state_size` entries."""
    history_size = len(encoder.weight)
    register_size = state_size - model.order  # x ends with the earlier inputs that an input lifting reads
    register_rows = np.eye(register_size, history_size, history_size - register_size)
    state_gains = np.tile(model.normalizer.inverse_scale, model.history)
    input_gains = np.tile(model.normalizer.inverse_input_scale, model.history - 1)
    return np.vstack([encoder.weight.T, register_rows]) * np.concatenate([state_gains, input_gains])


def _compute_bilinear_matrices(model: ModelParts, term: BilinearTerm, shape: tuple[int, ...]) -> np.ndarray:
    """Return dA/du at the mean inputs, (inputs, len(x), len(x)), where B has the given `shape`."""
    state_size, input_count = shape
    gate_jacobian = term.gate.compute_jacobian(np.zeros(len(term.gate.weight)))
    gate_gains = (
        gate_jacobian[:, gate_jacobian.shape[1] - input_count :] * model.normalizer.inverse_input_scale
    )
    matrices = np.zeros((input_count, state_size, state_size))
    matrices[:, : model.order, : model.order] = np.einsum(
        "rm,ri,jr->mij", gate_gains, term.injection, term.projection
    )
    return matrices


def _find_nonlinearities(model: ModelParts) -> list[_Nonlinearity]:
    """Return the reasons why A, B and C do not give the exact response from a lifted state."""
    inner = get_inner_dynamics(model.dynamics)
    networks = inner.networks
    if networks is None:
        return [_Nonlinearity(f"the dynamics type '{model.dynamics.type_tag}' may be nonlinear")]
    is_modal = networks.recurrence == Recurrence.MODAL
    nonlinearities = []
    if inner.order < model.order:
        nonlinearities.append(
            _Nonlinearity("a pose or an angle is integrated", ", which A only linearises at the mean")
        )
    if networks.bilinear_term:
        nonlinearities.append(
            _Nonlinearity("the transition matrix depends on the inputs", ", and A is its value at their mean")
        )
    if networks.step.hidden and not is_modal:
        nonlinearities.append(_Nonlinearity("the dynamics are a network"))
    if networks.decoder.hidden:
        nonlinearities.append(
            _Nonlinearity("the decoder is a network", ", and C is only its Jacobian at the training mean")
        )
    if networks.step.hidden and is_modal and model.input_names:
        nonlinearities.append(
            _Nonlinearity("the inputs pass through a network", ", and B is only its Jacobian at their mean")
        )
    return nonlinearities
