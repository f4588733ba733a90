"""The interface of latent dynamics, its registry, and its tagged serialization."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar, NamedTuple, Self

import numpy as np

from koopman_ros.errors import KoopmanError
from koopman_ros.io.container import Arrays, StoredObject
from koopman_ros.models.network_structure import BilinearTerm, NetworkStructure
from koopman_ros.models.normalizer import flatten_rows, stack_input_windows
from koopman_ros.models.residual_mlp import ResidualMlp
from koopman_ros.registry import Registry
from koopman_ros.type_aliases import JsonObject

# The tag is stored as an array of UTF-8 bytes. Version 0.2.0 ignores an unknown array whose key has a dot,
# but rejects an unknown key in the description.
TYPE_TAG_KEY = "dynamics.type_tag"


class StepJacobians(NamedTuple):
    """The derivatives of z[k+1]."""

    state: np.ndarray  # with respect to z[k], (..., order, order)
    inputs: np.ndarray  # with respect to the flattened input window, oldest first, (..., order, L m)


class Eigendecomposition(NamedTuple):
    """The eigenvalues of A with Im λ >= 0, and their eigenvectors as columns."""

    values: np.ndarray  # (modes,)
    left: np.ndarray  # (order, modes); the eigenfunctions are z @ left
    right: np.ndarray  # (order, modes)


class Dynamics(ABC):
    """An immutable latent state-space model in normalized coordinates, with n states and m inputs.

        z[0] = encode(history),    z[k+1] = f(z[k], u[k-L+1..k]),    y[k] = decode(z[k])

    To add a type, subclass this (usually as a frozen dataclass), set `type_tag` and `history`, implement the
    abstract members in NumPy, and call `DYNAMICS_TYPES.register(type_tag, cls)`. That is sufficient to train,
    forecast, linearise, save, load, evaluate and report. The other members are optional.

    Attributes:
        type_tag: The name under which the class is registered, and which model files store.
        history: H, the number of rows of states that `encode` reads.
        input_window: L <= H, the number of rows of inputs that one step reads.
    """

    type_tag: ClassVar[str]
    history: int
    input_window: int = 1

    @property
    @abstractmethod
    def order(self) -> int:
        """The dimension of the latent state z."""

    @abstractmethod
    def encode(self, history: np.ndarray) -> np.ndarray:
        """Return z[0], shape (..., order).

        Args:
            history: H rows of states, oldest first, and then the H - 1 rows of inputs between them,
                flattened to (..., H n + (H - 1) m).
        """

    @abstractmethod
    def rollout(self, z: np.ndarray, inputs: np.ndarray) -> np.ndarray:
        """Return z[1..steps], shape (batch, steps, order).

        Args:
            z: z[0], shape (batch, order).
            inputs: Shape (batch, H - 1 + steps, m). Row H - 1 is u[0].
        """

    @abstractmethod
    def decode(self, z: np.ndarray) -> np.ndarray:
        """Return the normalized states, shape (..., n), for z of shape (..., order)."""

    @abstractmethod
    def to_arrays(self) -> StoredObject:
        """Return a JSON description, and numeric arrays of one or more dimensions, that define the object."""

    @classmethod
    @abstractmethod
    def from_arrays(cls, description: JsonObject, arrays: Arrays) -> Self:
        """Create an instance from the result of `to_arrays`."""

    @property
    def dtype(self) -> np.dtype:
        """The floating-point type in which forecasts are computed."""
        return np.dtype(np.float64)

    @property
    def encoder_history(self) -> int:
        """The number of recent rows that the encoder reads. Earlier rows serve only to estimate a context."""
        return self.history

    @property
    def transition_matrix(self) -> np.ndarray | None:
        """A, shape (order, order), if z' = A z + g(inputs) with constant A; otherwise None."""
        return None

    @property
    def bilinear_term(self) -> BilinearTerm | None:
        """A further term of the step A z + g(inputs), if there is one."""
        return None

    @property
    def input_map(self) -> ResidualMlp | None:
        """The network g, which reads `stack_input_windows`, if z' = A z + g(inputs); otherwise None."""
        return None

    @property
    def networks(self) -> NetworkStructure | None:
        """An equivalent description by networks, or None if there is none.

        It enables the compiled kernel, export and, with `replace_decoder`, online adaptation.
        """
        return None

    def replace_decoder(self, decoder: ResidualMlp) -> Self:
        """Return a copy whose `networks.decoder` is `decoder`. Required only if `networks` is not None."""
        raise NotImplementedError(f"{type(self).__name__} does not implement replace_decoder")

    def get_eigendecomposition(self) -> Eigendecomposition | None:
        """Return the eigendecomposition of A if the parameters give it directly, and otherwise None."""
        return None

    def stack_input_windows(self, inputs: np.ndarray) -> np.ndarray:
        """Return u[k-L+1..k] for each step k, shape (..., steps, L m), from (..., H - 1 + steps, m)."""
        return stack_input_windows(inputs, self.history, self.input_window)

    def compute_jacobians(self, z: np.ndarray, inputs: np.ndarray) -> StepJacobians:
        """Return the derivatives of one step at each point, by default from central differences.

        Args:
            z: Shape (..., order).
            inputs: Shape (..., H, m). The last row acts during the step.
        """
        first_row = self.history - self.input_window
        order = self.order

        def advance_points(points: np.ndarray) -> np.ndarray:
            batch_inputs = np.repeat(inputs[..., None, :, :].astype(float), points.shape[-2], axis=-3)
            windows = batch_inputs[..., first_row:, :]
            windows[:] = points[..., order:].reshape(windows.shape)
            return self.advance_batch(points[..., :order], batch_inputs)

        point = np.concatenate([z, flatten_rows(inputs[..., first_row:, :])], axis=-1)
        jacobian = differentiate_numerically(advance_points, point, self.dtype)
        return StepJacobians(jacobian[..., :order], jacobian[..., order:])

    def advance_batch(self, z: np.ndarray, inputs: np.ndarray) -> np.ndarray:
        """Return z after one step, for the arguments of `compute_jacobians`."""
        rows = z.reshape(-1, self.order)
        return self.rollout(rows, inputs.reshape(len(rows), *inputs.shape[-2:])).reshape(z.shape)

    def compute_decoder_jacobian(self, z: np.ndarray) -> np.ndarray:
        """Return d decode / dz, shape (..., n, order), by default from central differences."""
        return differentiate_numerically(self.decode, z, self.dtype)


DYNAMICS_TYPES: Registry[type[Dynamics]] = Registry(
    "dynamics type",
    "koopman_ros.dynamics_types",
    {
        "lifted": "koopman_ros.models.lifted_dynamics:LiftedDynamics",
        "state_space": "koopman_ros.models.state_space_dynamics:StateSpaceDynamics",
        "bilinear": "koopman_ros.models.bilinear_dynamics:BilinearDynamics",
        "transformed": "koopman_ros.models.transformed_dynamics:TransformedDynamics",
        "sparse": "koopman_ros.models.sparse_dynamics:SparseDynamics",
        "rigid_body": "koopman_ros.models.rigid_body_dynamics:RigidBodyDynamics",
    },
)


def serialize_dynamics(dynamics: Dynamics) -> StoredObject:
    """Return `dynamics.to_arrays()` with the type tag added. No array is copied."""
    description, arrays = dynamics.to_arrays()
    return StoredObject(description, arrays | {TYPE_TAG_KEY: encode_type_tag(dynamics.type_tag)})


def deserialize_dynamics(description: JsonObject, arrays: Arrays) -> Dynamics:
    """Create dynamics of any registered type from the result of `serialize_dynamics`.

    Raises:
        KoopmanError: If the type is not registered.
    """
    arrays = dict(arrays)
    type_tag = arrays.pop(TYPE_TAG_KEY).tobytes().decode()
    if type_tag not in DYNAMICS_TYPES:
        raise KoopmanError(
            f"the dynamics type '{type_tag}' is not registered; install the package that defines it, "
            "or call DYNAMICS_TYPES.register first"
        )
    return DYNAMICS_TYPES[type_tag].from_arrays(description, arrays)


def encode_type_tag(type_tag: str) -> np.ndarray:
    """Return the array that stores `type_tag` under `TYPE_TAG_KEY`."""
    return np.array(list(type_tag.encode()), np.uint8)


def differentiate_numerically(
    function: Callable[[np.ndarray], np.ndarray], points: np.ndarray, dtype: np.dtype
) -> np.ndarray:
    """Return the Jacobians (..., outputs, inputs) of a batched `function` at `points` (..., inputs)."""
    # This step balances truncation error against rounding error.
    step_sizes = float(np.finfo(dtype).eps) ** (1 / 3) * np.maximum(np.abs(points), 1.0)
    perturbations = step_sizes[..., None] * np.eye(points.shape[-1])
    centers = points[..., None, :]
    differences = function(centers + perturbations) - function(centers - perturbations)
    return (differences / (2 * step_sizes[..., None])).swapaxes(-1, -2)
