"""Train one peer on one log of a real machine, under the peers' interpreter, and print its metrics as JSON.

Each peer is tuned on 50-step forecasts of the last fifth of each training episode, within the CPU budget.
"""

import argparse
import json
import sys
import time
from contextlib import redirect_stdout
from itertools import product
from typing import NamedTuple

import deepSI
import numpy as np
import pykoop
import torch
from entrants import deepsi, torch_peer
from real_logs import (
    HISTORY,
    STEPS,
    Episodes,
    extract_forecast_task,
    hold_out_tails,
    read_log,
    score_forecast,
)

VALIDATION_FRACTION = 0.2
MAX_VALIDATION_WINDOW_COUNT = 200
SUBNET_SIZES = deepsi.Sizes(order=32, history=10, width=64)
SUBNET_LEARNING_RATE = 4e-3
SUBNET_VALIDATION_INTERVAL = 40  # batches
EDMD_HISTORIES = (1, 2, 5, 10, 20, 50)
EDMD_FOURIER_COUNTS = (0, 100)
EDMD_RIDGES = (1e-6, 1e-2, 1.0, 100.0)
MAX_EDMD_STATE_SIZE = 600


class EdmdConfig(NamedTuple):
    history: int
    fourier_count: int
    ridge: float


def split_for_tuning(episodes):
    """Return the training episodes, and the histories, inputs and targets of the validation windows."""
    training, held_out = hold_out_tails(episodes, VALIDATION_FRACTION)
    task = extract_forecast_task(held_out)
    stride = -(-len(task[0]) // MAX_VALIDATION_WINDOW_COUNT)
    return training, [array[::stride] for array in task]


def train_subnet(episodes, budget, seed):
    """Train deepSI's SUBNET on windows of `STEPS`, and keep the checkpoint with the best validation error."""
    torch.manual_seed(seed)
    training, (histories, inputs, targets) = split_for_tuning(episodes)
    history = SUBNET_SIZES.history
    state_count = histories.shape[-1]
    input_count = inputs.shape[-1]
    unit_moments = [torch.zeros(input_count), torch.ones(input_count)]
    unit_moments += [torch.zeros(state_count), torch.ones(state_count)]
    model = deepsi.build_model(torch_peer.Moments(*unit_moments), SUBNET_SIZES)
    # SUBNET requires an input at the last output's row too, which has no effect.
    window_inputs = np.concatenate([inputs, inputs[:, -1:]], axis=1)[:, HISTORY - history :]
    window_states = np.concatenate([histories[:, -history:], targets], axis=1)
    result = deepSI.fit(
        model,
        [
            deepSI.Input_output_data(episode_inputs, episode_states)
            for episode_states, episode_inputs in zip(*training, strict=True)
            if len(episode_states) >= history + STEPS
        ],
        list(map(deepSI.Input_output_data, window_inputs, window_states)),
        10**9,
        T=STEPS,
        batch_size=deepsi.BATCH_SIZE,
        val_freq=SUBNET_VALIDATION_INTERVAL,
        optimizer=torch_peer.create_timed_adam(model, SUBNET_LEARNING_RATE, budget),
    )
    return deepsi.wrap_model(result["best_model"].eval(), history), str(SUBNET_SIZES)


def embed_delays(states, inputs):
    """Flatten `states` (batch, history, n) and `inputs` (batch, history, m); the current input is last."""
    return np.hstack([states.reshape(len(states), -1), inputs.reshape(len(inputs), -1)])


def fit_edmd(episodes, config, seed):
    """Fit pykoop's EDMD to a delay embedding, and return a forecast function that re-lifts at each step.

    pykoop's own delays and rollouts loop over episodes in Python, which is too slow for tuning.
    """
    history = config.history
    indexed_rows = []
    for index, (states, inputs) in enumerate(zip(*episodes, strict=True)):
        windows = np.arange(len(states) - history + 1)[:, None] + np.arange(history)
        indexed_rows.append((index, embed_delays(states[windows], inputs[windows])))
    lifting_functions = []
    if config.fourier_count:
        kernel = pykoop.RandomFourierKernelApprox(
            n_components=config.fourier_count, shape=0.5 / indexed_rows[0][1].shape[1], random_state=seed
        )
        lifting_functions = [("fourier", pykoop.KernelApproxLiftingFn(kernel))]
    pipeline = pykoop.KoopmanPipeline(lifting_functions, pykoop.Edmd(alpha=config.ridge))
    input_count = episodes.inputs[0].shape[1]
    pipeline.fit(pykoop.combine_episodes(indexed_rows, True), n_inputs=input_count, episode_feature=True)

    def compute_forecast(states, inputs, steps):
        state_count = states.shape[-1]
        newest_columns = slice(1 + (history - 1) * state_count, 1 + history * state_count)
        trajectory = np.pad(states[:, -history:], ((0, 0), (0, steps), (0, 0)))
        inputs = inputs[:, 1 - history - steps :]
        for step in range(steps):
            rows = embed_delays(trajectory[:, step : step + history], inputs[:, step : step + history])
            prediction = pipeline.predict(np.pad(rows, ((0, 0), (1, 0))))  # all as episode 0
            trajectory[:, step + history] = prediction[:, newest_columns].clip(-1e6, 1e6)
        return trajectory[:, history:]

    return compute_forecast


def train_edmd(episodes, budget, seed):
    """Search the grid, shortest history first, while the budget allows, and refit the best on all rows."""
    deadline = time.process_time() + budget
    training, (histories, inputs, targets) = split_for_tuning(episodes)
    max_history = MAX_EDMD_STATE_SIZE // (histories.shape[-1] + inputs.shape[-1])
    losses = {}
    for config in map(EdmdConfig._make, product(EDMD_HISTORIES, EDMD_FOURIER_COUNTS, EDMD_RIDGES)):
        if losses and (config.history > max_history or time.process_time() > deadline):
            break
        losses[config] = np.mean((fit_edmd(training, config, seed)(histories, inputs, STEPS) - targets) ** 2)
    best_config = min(losses, key=losses.get)
    return fit_edmd(episodes, best_config, seed), f"{best_config}, the best of {len(losses)}"


def main():
    trainers = {"deepSI": train_subnet, "pykoop": train_edmd}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=trainers)
    parser.add_argument("log_path")
    parser.add_argument("budget", type=float)
    parser.add_argument("seed", type=int)
    parser.add_argument("--development", action="store_true")
    options = parser.parse_args()
    pykoop.set_config(skip_validation=True)
    torch_peer.import_dependencies()

    log = read_log(options.log_path, options.development)
    state_mean, input_mean = (np.concatenate(part).mean(axis=0) for part in log.training)
    state_std, input_std = (np.concatenate(part).std(axis=0) + 1e-30 for part in log.training)
    standardized = Episodes(  # deepSI requires row-major arrays
        [np.ascontiguousarray((states - state_mean) / state_std) for states in log.training.states],
        [np.ascontiguousarray((inputs - input_mean) / input_std) for inputs in log.training.inputs],
    )
    with redirect_stdout(sys.stderr):
        forecast, description = trainers[options.name](standardized, options.budget, options.seed)

    def forecast_in_data_units(states, inputs, steps):
        padding = ((0, 0), (HISTORY - states.shape[1], 0), (0, 0))  # a short history repeats its first row
        states = np.pad((states - state_mean) / state_std, padding, "edge")
        inputs = np.pad((inputs - input_mean) / input_std, padding, "edge")
        return forecast(states, inputs, steps) * state_std + state_mean

    print(json.dumps(score_forecast(forecast_in_data_units, log) | {"description": description}))


if __name__ == "__main__":
    main()
