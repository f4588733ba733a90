"""The recurrences of diagonal and of bilinear dynamics, as differentiable scans.

z holds the real and imaginary parts of each mode in turn, and λ multiplies the complex modes. Unlike
automatic differentiation, the explicit adjoints compute each weight's gradient for all steps in one product.
"""

from itertools import pairwise

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx


class DiagonalScan(torch.autograd.Function):
    """The recurrence z[k] = λ z[k-1] + d[k], from z[0] = d[0]."""

    @staticmethod
    def forward(context: FunctionCtx, eigenvalues: Tensor, terms: Tensor) -> Tensor:
        """Return z, (steps, batch, order), for λ, (order / 2,), complex, and d in the shape of z."""
        latents = _accumulate_diagonal(terms, 1, eigenvalues)
        context.save_for_backward(eigenvalues, latents)
        return latents

    @staticmethod
    def backward(context: FunctionCtx, gradient: Tensor) -> tuple[Tensor, ...]:
        """Return the gradient for each argument, from the transposed recurrence in reverse time."""
        eigenvalues, latents = context.saved_tensors  # type: ignore[attr-defined]
        adjoint = _accumulate_diagonal(gradient, -1, eigenvalues.conj().resolve_conj())
        return _correlate_modes(adjoint[1:], latents[:-1]), adjoint


class BilinearScan(torch.autograd.Function):
    """The recurrence z[k+1] = λ z[k] + d[k] + (h[k] * z[k] P) Q."""

    @staticmethod
    def forward(
        context: FunctionCtx,
        eigenvalues: Tensor,
        initial_latents: Tensor,
        input_terms: Tensor,
        gates: Tensor,
        projection: Tensor,
        injection: Tensor,
    ) -> Tensor:
        """Return z[1..steps], (steps, batch, order).

        Args:
            context: Saves the tensors for `backward`.
            eigenvalues: λ, (order / 2,), complex.
            initial_latents: z[0], (batch, order).
            input_terms: d, (steps, batch, order).
            gates: h, (steps, batch, rank).
            projection: P, (order, rank).
            injection: Q, (rank, order).
        """
        latents = torch.cat([initial_latents[None], input_terms])
        projected, products = _accumulate_bilinear(latents, 1, eigenvalues, gates, projection, injection)
        context.save_for_backward(eigenvalues, latents, gates, projected, products, projection, injection)
        return latents[1:]

    @staticmethod
    def backward(context: FunctionCtx, gradient: Tensor) -> tuple[Tensor, ...]:
        """Return the gradient for each argument, from the transposed recurrence in reverse time."""
        eigenvalues, latents, gates, projected, products, projection, injection = context.saved_tensors  # type: ignore[attr-defined]
        adjoint = torch.cat([torch.zeros_like(gradient[:1]), gradient])
        conjugates = eigenvalues.conj().resolve_conj()
        product_adjoint, projected_adjoint = _accumulate_bilinear(
            adjoint, -1, conjugates, gates, injection.T.contiguous(), projection.T.contiguous()
        )
        return (
            _correlate_modes(adjoint[1:], latents[:-1]),
            adjoint[0],
            adjoint[1:],
            product_adjoint.mul_(projected),
            latents[:-1].flatten(0, 1).T @ projected_adjoint.flatten(0, 1),
            products.flatten(0, 1).T @ adjoint[1:].flatten(0, 1),
        )


def to_complex(interleaved: Tensor) -> Tensor:
    """View alternating real and imaginary parts along the last axis as complex numbers."""
    return torch.view_as_complex(interleaved.unflatten(-1, (-1, 2)))


def _correlate_modes(adjoint: Tensor, latents: Tensor) -> Tensor:
    """Return the sum of `adjoint` conj(`latents`) over the first two axes. Real arithmetic is faster."""
    conjugation_signs = 1 - 2 * (torch.arange(latents.shape[-1], device=latents.device) % 2)
    products = latents * conjugation_signs.to(latents.dtype)
    to_complex(products).mul_(to_complex(adjoint))
    return to_complex(products.flatten(0, 1).sum(0))


def _accumulate_diagonal(rows: Tensor, direction: int, factor: Tensor) -> Tensor:
    """Return a copy of `rows` in which `factor` times each is added to the next in `direction`, 1 or -1."""
    sums = rows.clone(memory_format=torch.contiguous_format)
    for row, next_row in pairwise(to_complex(sums).unbind(0)[::direction]):
        next_row.addcmul_(row, factor)
    return sums


def _accumulate_bilinear(
    rows: Tensor, direction: int, factor: Tensor, gates: Tensor, projection: Tensor, injection: Tensor
) -> tuple[Tensor, Tensor]:
    """Add the bilinear step of each row to the next one in `direction`, which is 1 or -1.

    Returns:
        Each step's projected row, and its product with the gates, both in the shape of `gates`.
    """
    projected = gates.new_empty(gates.shape)
    products = gates.new_empty(gates.shape)
    real_rows = rows.unbind(0)[::direction]
    complex_rows = to_complex(rows).unbind(0)[::direction]
    steps = list(zip(gates, projected, products, strict=True))[::direction]
    for index, (gate, projected_row, product) in enumerate(steps):
        torch.mul(torch.mm(real_rows[index], projection, out=projected_row), gate, out=product)
        complex_rows[index + 1].addcmul_(complex_rows[index], factor)
        real_rows[index + 1].addmm_(product, injection)
    return projected, products
