"""SOAP (Vyas et al., 2024): Adam in the eigenbases of each weight matrix's gradient covariances."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial

import torch
from torch import Tensor

from koopman_ros.numerics.thread_pool import map_in_parallel
from koopman_ros.training.core.serialization import StateDict
from koopman_ros.training.networks.cuda_graphs import GraphedFunction
from koopman_ros.training.networks.tensors import divide_by_size, load_tensor, to_array

BETA1 = 0.9  # the decay rate of the first moment
BETA2 = 0.99  # the decay rate of the second moment
COVARIANCE_UPDATE_INTERVAL = 4  # steps
COVARIANCE_UPDATE_WEIGHT = 0.06
EIGENBASIS_UPDATE_INTERVAL = 40  # steps
MAX_PRECONDITIONER_SIZE = 1024  # a matrix with a longer side gets plain AdamW
# The largest (first moment)² / (second moment) of any gradient sequence, by the Cauchy-Schwarz inequality.
MAX_MOMENT_RATIO = (1 - BETA1) ** 2 / ((1 - BETA2) * (1 - BETA1**2 / BETA2))

type _Share = dict[_ParameterState, Tensor]  # some of the parameters, with their gradients


class Soap:
    """The SOAP optimizer, with decoupled weight decay.

    Its state is updated in place, so that on a GPU a step is replayed as a graph.

    Args:
        parameters: The float32 tensors to optimize, on one device. One of three dimensions is a batch of
            matrices.
        weight_decay: The decay per unit of learning rate. It applies only to matrices.
        use_eigenbases: If False, the optimizer is AdamW.
        dtype: The dtype of the eigenbases and of the products with them.
        use_nesterov: Whether to look one step ahead with the first moment, as NAdam does.
        worker_count: The number of threads that share the parameters. It does not change the result.
    """

    def __init__(
        self,
        parameters: Iterable[Tensor],
        weight_decay: float,
        use_eigenbases: bool,
        dtype: torch.dtype,
        use_nesterov: bool = False,
        worker_count: int = 1,
    ) -> None:
        self._use_nesterov = use_nesterov
        self.weight_decay = weight_decay
        self.step_count = 0
        self._parameter_states = [
            _ParameterState(parameter, use_eigenbases, dtype) for parameter in parameters
        ]
        states = {state.parameter: state for state in self._parameter_states}
        self._worker_states = [
            [states[parameter] for parameter in share] for share in divide_by_size(states, worker_count)
        ]
        device = self._parameter_states[0].parameter.device
        self._graphed_covariance_update = GraphedFunction(self._update_covariances, device)
        self._graphed_parameter_update = GraphedFunction(self._update_parameters, device)

    @torch.no_grad()
    def step(self, learning_rate: float) -> None:
        """Update the parameters that have a gradient, and clear those gradients."""
        self.step_count += 1
        gradients = [state.parameter.grad for state in self._parameter_states]
        if self.step_count % COVARIANCE_UPDATE_INTERVAL == 1:
            self._graphed_covariance_update(*gradients)
        if self.step_count % EIGENBASIS_UPDATE_INTERVAL == 1:
            self._map_over_shares(_update_eigenbases, gradients)
        step_size = learning_rate * math.sqrt(1 - BETA2**self.step_count) / (1 - BETA1**self.step_count)
        factors = torch.tensor([step_size, 1 - learning_rate * self.weight_decay], dtype=torch.float32)
        self._graphed_parameter_update(factors, *gradients)
        for state in self._parameter_states:
            state.parameter.grad = None

    def state_dict(self) -> StateDict:
        """Return a copy of the step count, the moments and the preconditioners."""
        return {
            "step_count": self.step_count,
            "parameter_states": [parameter_state.state_dict() for parameter_state in self._parameter_states],
        }

    def load_state_dict(self, state: StateDict) -> None:
        """Restore the result of `state_dict`, which may come from an optimizer with another `dtype`."""
        self.step_count = state["step_count"]
        for parameter_state, saved in zip(self._parameter_states, state["parameter_states"], strict=True):
            parameter_state.load_state_dict(saved)

    def _map_over_shares(
        self, function: Callable[[_Share], None], gradients: Sequence[Tensor | None]
    ) -> None:
        """Divide the parameters that have a gradient among the workers, and call `function` on each share."""
        pairs = zip(self._parameter_states, gradients, strict=True)
        active = {state: gradient for state, gradient in pairs if gradient is not None and gradient.numel()}
        shares = [
            {state: active[state] for state in states if state in active} for states in self._worker_states
        ]
        list(map_in_parallel(torch.no_grad()(function), [share for share in shares if share]))

    def _update_covariances(self, *gradients: Tensor | None) -> None:
        def update_share(share: _Share) -> None:
            for state, gradient in share.items():
                state.update_covariances(gradient)

        self._map_over_shares(update_share, gradients)

    def _update_parameters(self, factors: Tensor, *gradients: Tensor | None) -> None:
        self._map_over_shares(partial(self._update_share, factors), gradients)

    def _update_share(self, factors: Tensor, active: _Share) -> None:
        """Apply Adam in the eigenbases. `factors` holds the step size and the weight decay's factor."""
        step_size, decay_factor = factors
        first_moments = [state.first_moment for state in active]
        second_moments = [state.second_moment for state in active]
        rotated_gradients = [state.rotate_to_eigenbases(gradient) for state, gradient in active.items()]
        # The operations that torch's own optimizers use, which take one kernel for a list of tensors.
        torch._foreach_lerp_(first_moments, rotated_gradients, 1 - BETA1)
        torch._foreach_mul_(second_moments, BETA2)
        torch._foreach_addcmul_(second_moments, rotated_gradients, rotated_gradients, 1 - BETA2)
        directions = torch._foreach_add(second_moments, 1e-24)
        torch._foreach_rsqrt_(directions)
        momenta = (
            torch._foreach_lerp(first_moments, rotated_gradients, 1 - BETA1)
            if self._use_nesterov
            else first_moments
        )
        torch._foreach_mul_(directions, momenta)
        updates = [
            state.rotate_from_eigenbases(direction)
            for state, direction in zip(active, directions, strict=True)
        ]
        torch._foreach_mul_(updates, step_size)
        matrices = [state.parameter for state in active if state.parameter.ndim >= 2]
        if matrices and self.weight_decay:
            torch._foreach_mul_(matrices, decay_factor)
        torch._foreach_sub_([state.parameter for state in active], updates)


def _update_eigenbases(share: _Share) -> None:
    for state in share:
        state.update_eigenbases()


class _ParameterState:
    """The Adam moments of one parameter; for a matrix, in the eigenbases of its two covariances."""

    def __init__(self, parameter: Tensor, use_eigenbases: bool, dtype: torch.dtype) -> None:
        self.parameter = parameter
        self._dtype = dtype
        self.first_moment = torch.zeros_like(parameter)
        self.second_moment = torch.zeros_like(parameter)
        is_preconditioned = (
            use_eigenbases and parameter.ndim >= 2 and max(parameter.shape[-2:]) <= MAX_PRECONDITIONER_SIZE
        )
        sizes = parameter.shape[-2:] if is_preconditioned else ()
        batch_shape = parameter.shape[:-2]
        self._covariances = [parameter.new_zeros(*batch_shape, size, size) for size in sizes]
        self._bases = [
            torch.eye(size, dtype=dtype, device=parameter.device).repeat(*batch_shape, 1, 1) for size in sizes
        ]

    def update_covariances(self, gradient: Tensor) -> None:
        if self._bases:
            gradient = gradient.to(self._dtype)
            self._covariances[0].lerp_((gradient @ gradient.mT).float(), COVARIANCE_UPDATE_WEIGHT)
            self._covariances[1].lerp_((gradient.mT @ gradient).float(), COVARIANCE_UPDATE_WEIGHT)

    def rotate_to_eigenbases(self, values: Tensor) -> Tensor:
        bases = self._bases
        return (bases[0].mT @ values.to(self._dtype) @ bases[1]).float() if bases else values

    def rotate_from_eigenbases(self, values: Tensor) -> Tensor:
        bases = self._bases
        return (bases[0] @ values.to(self._dtype) @ bases[1].mT).float() if bases else values

    def state_dict(self) -> StateDict:
        return {
            "first_moment": to_array(self.first_moment),
            "second_moment": to_array(self.second_moment),
            "covariances": [to_array(covariance) for covariance in self._covariances],
            "bases": [to_array(basis) for basis in self._bases],
        }

    def load_state_dict(self, state: StateDict) -> None:
        load_tensor(self.first_moment, state["first_moment"])
        load_tensor(self.second_moment, state["second_moment"])
        for covariance, values in zip(self._covariances, state["covariances"], strict=True):
            load_tensor(covariance, values)
        for basis, values in zip(self._bases, state["bases"], strict=True):
            load_tensor(basis, values)

    def update_eigenbases(self) -> None:
        """Apply one power iteration to each eigenbasis, and transform the moments to the new bases."""
        bases = self._bases
        if not bases:
            return
        unrotated_moment = bases[0].float() @ self.first_moment @ bases[1].float().mT
        for axis, covariance in enumerate(self._covariances):
            basis = bases[axis].float()
            trace = covariance.diagonal(dim1=-2, dim2=-1).sum(-1)[..., None, None]
            iterate = covariance / (trace + 1e-30) @ basis + 1e-8 * basis
            ranking = (basis * iterate).sum(-2).argsort(descending=True, stable=True)
            self.second_moment.copy_(
                self.second_moment.take_along_dim(ranking.unsqueeze(-1 - axis), axis - 2)
            )
            iterate = iterate.take_along_dim(ranking.unsqueeze(-2), -1)
            bases[axis].copy_(torch.linalg.qr(iterate)[0])
        self.first_moment.copy_(bases[0].float().mT @ unrotated_moment @ bases[1].float())
        # The second moments are only permuted, so a coordinate that had no gradient can receive a large first
        # moment. Restoring Adam's bound prevents its step from growing by orders of magnitude.
        self.second_moment.clamp_(min=self.first_moment.square() / MAX_MOMENT_RATIO)
