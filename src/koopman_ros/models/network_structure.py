"""A declarative description of dynamics that consist of `ResidualMlp` networks.

The compiled kernel, the exporters and online adaptation read this description, not the class of the dynamics.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from koopman_ros.io.container import Arrays, StoredObject, add_key_prefix, select_key_prefix
from koopman_ros.models.residual_mlp import ResidualMlp
from koopman_ros.type_aliases import JsonObject


class Recurrence(IntEnum):
    """How the `step` network advances the latent state z."""

    MODAL = 0  # z' = A z + step(window of inputs), with A in real modal form
    DISCRETE = 1  # z' = step([z, u])
    CONTINUOUS = 2  # dz/dt = step([z, u]), integrated by one RK4 step per sample


class BilinearTerm(NamedTuple):
    """The term (h * (z P)) Q of a step, where h = gate(window of inputs).

    It equals Σ h_i N_i z, with N_i the outer product of row i of Q and column i of P.
    """

    gate: ResidualMlp
    projection: np.ndarray  # P, (order, rank)
    injection: np.ndarray  # Q, (rank, order)


@dataclass(frozen=True)
class NetworkStructure:
    """The networks of a model, and the recurrence that connects them.

    Attributes:
        recurrence: The role of `step`.
        encoder: Maps the last `Dynamics.encoder_history` rows of the history to z.
        step: See `Recurrence`.
        decoder: Maps z to the normalized states.
        context_encoder: Estimates the context that is added to the last coordinates of z; see `context`.
        complex_poles: For a modal recurrence, as in `LiftedDynamics`; otherwise empty.
        real_poles: Likewise.
        bilinear_term: Added to the step of a modal recurrence.
    """

    recurrence: Recurrence
    encoder: ResidualMlp
    step: ResidualMlp
    decoder: ResidualMlp
    context_encoder: ResidualMlp | None = None
    complex_poles: np.ndarray = field(default_factory=lambda: np.empty((0, 2)))
    real_poles: np.ndarray = field(default_factory=lambda: np.empty(0))
    bilinear_term: BilinearTerm | None = None

    @property
    def has_hidden_layers(self) -> bool:
        """Whether the encoder, the step or the decoder is nonlinear."""
        networks = (self.encoder, self.step, self.decoder)
        return self.bilinear_term is not None or any(network.hidden for network in networks)

    @property
    def context_size(self) -> int:
        """The dimension of the context; 0 without a context encoder."""
        return 0 if self.context_encoder is None else len(self.context_encoder.bias) // 2


def serialize_networks(networks: Mapping[str, ResidualMlp]) -> StoredObject:
    """Serialize `networks`, each under its key."""
    description: JsonObject = {}
    arrays: Arrays = {}
    for key, network in networks.items():
        description[key] = {"activation": network.activation}
        arrays |= add_key_prefix(key, network.to_arrays())
    return StoredObject(description, arrays)


def deserialize_network(key: str, description: JsonObject, arrays: Arrays) -> ResidualMlp:
    """Return the network that `serialize_networks` stored under `key`."""
    return ResidualMlp.from_arrays(select_key_prefix(key, arrays), description[key]["activation"])
