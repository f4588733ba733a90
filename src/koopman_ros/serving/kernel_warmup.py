"""Filling Numba's cache with the forecast kernels before the model that needs them exists."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from koopman_ros.data.loading.reading import read
from koopman_ros.models.lifted_dynamics import LiftedDynamics
from koopman_ros.serving.forecaster import Forecaster
from koopman_ros.training.train import train

WARMUP_BUDGET = 1.0  # [s] of training


def compile_forecast_kernels(bag_path: Path, channel_patterns: Mapping[str, list[str]]) -> None:
    """Train a throwaway model on one bag, and compile the kernels that serve it.

    It is a Koopman model, so that the input-lifting kernel is compiled too.

    Args:
        bag_path: The bag to train on.
        channel_patterns: The patterns for "states", "inputs" and "disturbances".
    """
    dataset = read(
        bag_path,
        states=channel_patterns["states"],
        inputs=channel_patterns["inputs"],
        disturbances=channel_patterns["disturbances"],
    )
    model = train(dataset, budget=WARMUP_BUDGET, threads=1)
    dynamics = model.dynamics
    assert isinstance(dynamics, LiftedDynamics)
    for dtype in (np.float32, np.float64):  # of networks, and of the linear baseline
        encoder = dynamics.encoder.astype(dtype)  # its dtype selects the kernel
        Forecaster(replace(model, dynamics=replace(dynamics, encoder=encoder)))
