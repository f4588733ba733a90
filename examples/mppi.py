"""Steer a differential drive to a goal with pytorch-mppi, on a model that is learned from its logs.

pip install pytorch-mppi
python examples/mppi.py
"""

import numpy as np
import torch
from pytorch_mppi import MPPI

import koopman_ros as kr
from koopman_ros.plants.textbook import TextbookPlant, simulate_dataset

GOAL = torch.tensor([1.5, 1.0], dtype=torch.float64)  # [m]
STEP_COUNT = 80


def drive_to_goal(model):
    """Return the distance [m] from `GOAL` after `STEP_COUNT` samples."""
    module = model.to_torch()
    state_count = len(model.state_names)

    def compute_cost(memory, commands):
        position = memory[:, -state_count:][:, :2]  # the memory ends with the states
        return (position - GOAL).norm(dim=1) + 0.01 * commands.square().sum(dim=1)

    plant = TextbookPlant("differential_drive", np.zeros(state_count))
    states = torch.tensor(plant.measure()).repeat(1, model.history, 1)
    inputs = torch.zeros(1, model.history - 1, 2, dtype=torch.float64)
    torch.manual_seed(0)
    planner = MPPI(
        module.step,
        compute_cost,
        nx=module.initialize(states, inputs).shape[1],
        noise_sigma=torch.diag(torch.tensor([0.1, 0.5], dtype=torch.float64)),
        num_samples=200,
        horizon=20,
        lambda_=0.02,
        u_min=torch.tensor([-0.3, -1.5], dtype=torch.float64),
        u_max=torch.tensor([1.0, 1.5], dtype=torch.float64),
    )
    for _ in range(STEP_COUNT):
        command = planner.command(module.initialize(states, inputs)[0])
        plant.step(command.numpy())
        states = torch.cat([states, torch.tensor(plant.measure())[None, None]], dim=1)[:, 1:]
        inputs = torch.cat([inputs, command[None, None]], dim=1)[:, 1:]
    return float((states[0, -1, :2] - GOAL).norm())


if __name__ == "__main__":
    learned_model = kr.train(simulate_dataset("differential_drive"), budget=10)
    print(f"{learned_model} stops {drive_to_goal(learned_model):.3f} m from the goal")
