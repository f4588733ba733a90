"""Sparse regression on products of factors, by orthogonal forward selection and backward elimination.

A candidate is a selected product, or a single factor, times one more factor. Products of a high degree are
thus reached without enumerating them, as in multivariate adaptive regression splines.
"""

from typing import NamedTuple

import numpy as np

MAX_TERM_COUNT = 64
MAX_DEGREE = 7
# The squared t statistic that a term must reach. The best of thousands of irrelevant candidates reaches 16.
MIN_SIGNIFICANCE = 30.0
MIN_RELATIVE_RESIDUAL = 1e-12  # of the target's energy
COLLINEARITY_TOLERANCE = 1e-9  # the fraction of a candidate's energy that must be new

type Product = tuple[int, ...]  # sorted indices of factors; empty for the constant


class SparseFit(NamedTuple):
    """The selected products, their coefficients (products,), and the residual (rows,)."""

    products: list[Product]
    coefficients: np.ndarray
    residual: np.ndarray


def select_terms(
    factor_values: np.ndarray,
    is_unbounded: np.ndarray,
    target: np.ndarray,
    max_polynomial_degree: int,
    pass_count: int = 1,
) -> SparseFit:
    """Fit `target` (rows,) by few products of factors.

    Args:
        factor_values: (factors, rows). Factor 0 is the constant 1.
        is_unbounded: Whether each factor is linear in the variables, (factors,). False for factor 0.
        target: The values to fit.
        max_polynomial_degree: The most unbounded factors in a product. It limits an extrapolation's growth.
        pass_count: How often a selection that reaches `MAX_TERM_COUNT` may run. Each further pass starts from
            the more useful half of the terms, which removes the early approximations of later terms.
    """
    products: list[Product] = []
    for remaining_count in reversed(range(pass_count)):
        products = _select_forward(factor_values, is_unbounded, target, max_polynomial_degree, products)
        if len(products) < MAX_TERM_COUNT or not remaining_count:
            break
        products = _eliminate_backward(factor_values, target, products, MAX_TERM_COUNT // 2).products
    return _eliminate_backward(factor_values, target, products, MAX_TERM_COUNT)


def _eliminate_backward(
    factor_values: np.ndarray, target: np.ndarray, products: list[Product], max_count: int
) -> SparseFit:
    """Remove the least useful product, until all are significant and at most `max_count` remain."""
    columns = np.array([factor_values[list(product)].prod(axis=0) for product in products])
    triangle = np.linalg.qr(np.vstack([columns, target]).T, mode="r")
    kept = list(range(len(products)))
    coefficients = np.empty(0)
    while kept:
        pseudoinverse = np.linalg.pinv(triangle[:, kept])
        coefficients = pseudoinverse @ triangle[:, -1]
        residual_energy = np.sum((triangle[:, -1] - triangle[:, kept] @ coefficients) ** 2)
        losses = coefficients**2 / (pseudoinverse**2).sum(axis=1)  # the energy that each removal adds
        if len(kept) <= max_count and losses.min() > _compute_min_gain(residual_energy, target):
            break
        del kept[losses.argmin()]
    coefficients = coefficients[: len(kept)]
    return SparseFit([products[index] for index in kept], coefficients, target - coefficients @ columns[kept])


def _compute_min_gain(residual_energy: float, target: np.ndarray) -> float:
    """Return the reduction of the squared residual that justifies a term."""
    return max(MIN_SIGNIFICANCE * residual_energy / len(target), MIN_RELATIVE_RESIDUAL * (target @ target))


def _select_forward(
    factor_values: np.ndarray,
    is_unbounded: np.ndarray,
    target: np.ndarray,
    max_polynomial_degree: int,
    initial_products: list[Product],
) -> list[Product]:
    """Add the candidate that reduces the squared residual most, until none is significant."""
    parents: list[Product] = [(), *((int(index),) for index in np.flatnonzero(is_unbounded))]
    capacity = len(parents) + MAX_TERM_COUNT
    parent_values = np.empty((capacity, len(target)))
    # Entry (p, f) describes the candidate parents[p] × factor f. The last two exclude the selected terms.
    energies, new_energies, correlations = np.zeros((3, capacity, len(factor_values)))
    squared_factors = factor_values**2
    basis = np.empty((MAX_TERM_COUNT, len(target)))  # orthonormal, and spans the selected products
    basis[0] = len(target) ** -0.5
    residual = target - target.mean()
    products: list[Product] = [()]
    initialized_count = 0
    pending_products = [product for product in initial_products if product]

    while len(products) < MAX_TERM_COUNT:
        selected_basis = basis[: len(products)]
        for index in range(initialized_count, len(parents)):
            parent = list(parents[index])
            values = parent_values[index] = factor_values[parent].prod(axis=0)
            is_allowed = is_unbounded[parent].sum() + is_unbounded <= max_polynomial_degree
            energies[index] = np.where(is_allowed, squared_factors @ values**2, np.inf)
            projections = (selected_basis * values) @ factor_values.T
            new_energies[index] = energies[index] - (projections**2).sum(axis=0)
            correlations[index] = factor_values @ (values * residual)
        initialized_count = len(parents)

        is_new = new_energies > COLLINEARITY_TOLERANCE * energies
        gains = np.divide(correlations**2, new_energies, out=np.zeros(energies.shape), where=is_new)
        min_gain = _compute_min_gain(residual @ residual, target)
        if pending_products:
            product = pending_products.pop(0)
        elif gains.max() > min_gain:
            # Among candidates that the data cannot distinguish, the first is the simplest.
            parent_index, factor_index = np.argwhere(gains >= max(gains.max() - min_gain / 2, min_gain))[0]
            product = tuple(sorted(int(index) for index in (*parents[parent_index], factor_index) if index))
        else:
            break
        direction = factor_values[list(product)].prod(axis=0)
        for _ in range(2):  # the second pass restores orthogonality to rounding error
            direction -= (selected_basis @ direction) @ selected_basis
        direction /= np.linalg.norm(direction)

        projections = (parent_values[: len(parents)] * direction) @ factor_values.T
        new_energies[: len(parents)] -= projections**2
        correlations[: len(parents)] -= (direction @ residual) * projections
        residual = residual - (direction @ residual) * direction
        basis[len(products)] = direction
        products.append(product)
        if len(product) < MAX_DEGREE and product not in parents:
            parents.append(product)
    return products
