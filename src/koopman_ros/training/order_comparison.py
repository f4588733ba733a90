"""Comparing the validation loss of models of different order."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from koopman_ros.data.dataset import Dataset, check_dataset
from koopman_ros.data.screening.pipeline import screen_dataset
from koopman_ros.errors import KoopmanError
from koopman_ros.numerics.indexing import select_evenly_spaced
from koopman_ros.training.core.normalization import fit_normalizer
from koopman_ros.training.core.settings import TrainSettings
from koopman_ros.training.core.splitting import split_dataset
from koopman_ros.training.engine.settings_loading import load_train_settings
from koopman_ros.training.train import train

DEFAULT_ORDERS = (2, 4, 6, 8, 10, 12, 16, 24, 32, 48, 64)


@dataclass(frozen=True)
class OrderTrial:
    """The result for one order.

    Attributes:
        order: The size of the latent state.
        energy_lost: The fraction of the normalized states' variance outside `order` principal components.
        loss: The mean squared validation error, in normalized units.
    """

    order: int
    energy_lost: float
    loss: float


def compare_orders(
    data: Dataset,
    orders: Sequence[int] | None = None,
    kind: str = "neural",
    budget: float = 10.0,
    *,
    report: Callable[[OrderTrial], None] | None = None,
    **options: Any,
) -> list[OrderTrial]:
    """Train a model of each order, and return their validation losses.

    Args:
        data: The episodes.
        orders: The orders to try. By default they increase until two in a row each gain under 10 %.
        kind: The model kind.
        budget: The training time [s] for each order.
        report: Receives each trial when it ends.
        **options: Further settings of `train`.
    """
    check_dataset(data)
    data = screen_dataset(data)
    if orders is not None and not all(isinstance(order, int | np.integer) and order > 0 for order in orders):
        raise KoopmanError(f"orders is {orders!r}; give positive integers")
    settings = load_train_settings(options.pop("config", None), kind=kind, budget=budget, **options)
    energies = _compute_component_energies(data, settings)

    trials: list[OrderTrial] = []
    for order in map(int, orders or DEFAULT_ORDERS):
        loss = train(data, order=order, config=settings, refit=False).scores["loss"]
        trials.append(OrderTrial(order, float(energies[order:].sum() / energies.sum()), loss))
        if report:
            report(trials[-1])
        losses = [trial.loss for trial in trials]
        if not orders and len(losses) > 2 and min(losses[-2:]) > 0.9 * min(losses[:-2]):
            break
    return trials


def select_smallest_order(trials: Sequence[OrderTrial]) -> int:
    """Return the smallest order whose validation loss is within 10 % of the best."""
    best_loss = min(trial.loss for trial in trials)
    return min(trial.order for trial in trials if trial.loss <= 1.1 * best_loss + 1e-12)


def _compute_component_energies(data: Dataset, settings: TrainSettings) -> np.ndarray:
    """Return the squared singular values of the normalized training states."""
    rows = split_dataset(data, settings.validation, settings.horizon, settings.history).training
    normalizer = fit_normalizer(data, rows, settings.weighting).normalizer
    samples = (
        rows.states[select_evenly_spaced(len(rows), 5000)] - normalizer.mean
    ) * normalizer.inverse_scale
    return np.linalg.svd(samples, compute_uv=False) ** 2
