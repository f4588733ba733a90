"""Forecast error and eigenvalues on textbook plants without inputs, with default settings.

    OMP_NUM_THREADS=1 python benchmarks/textbook.py [--budget 30] [--seeds 0 1 2] [PLANT ...]

The NMSE is over 50 steps, from every tenth row of 20 fresh runs: once from that row alone, and once from
up to 50 rows with noise of 0.1 % of each state's standard deviation. Budgets count CPU time.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
from stopwatch import import_training_modules, use_cpu_clock

import koopman_ros as kr

sys.path.append(str(Path(__file__).parents[1] / "test"))
from textbook_plants import KNOWN_EIGENVALUES, UNFORCED_PLANTS, simulate_unforced_plant

STEPS = 50
HISTORY = 50
STRIDE = 10
RELATIVE_NOISE_STD = 1e-3
TEST_EPISODE_COUNT = 20
TEST_SEED_OFFSET = 1000


def compute_nmse(model, histories, truth, std, history):
    """Return the NMSE against `truth` from up to `history` rows of `histories`, (episodes, rows, states)."""
    errors = [
        model.forecast(histories[:, max(0, end - history) : end], steps=STEPS) - truth[:, end : end + STEPS]
        for end in range(1, truth.shape[1] - STEPS + 1, STRIDE)
    ]
    return np.mean((np.array(errors) / std) ** 2)


def measure_model(model, name, seed):
    """Return the NMSE from one state, that from a noisy history, and the relative error of the eigenvalue."""
    test_data = simulate_unforced_plant(name, TEST_SEED_OFFSET + seed, TEST_EPISODE_COUNT)
    states = np.array([episode.states for episode in test_data.episodes])
    std = model.normalizer.std
    noisy_states = states + RELATIVE_NOISE_STD * std * np.random.default_rng(seed).normal(size=states.shape)
    one_state_nmse = compute_nmse(model, states, states, std, 1)
    noisy_nmse = compute_nmse(model, noisy_states, states, std, HISTORY)
    modes = model.spectrum().modes
    mode = next((mode for mode in modes if mode.frequency > 0), modes[0])
    eigenvalue = np.log(mode.eigenvalue) / model.dt
    eigenvalue_error = abs(eigenvalue / KNOWN_EIGENVALUES[name] - 1) if name in KNOWN_EIGENVALUES else np.nan
    print(
        f"{name:12} {model.kind:8} seed {seed}: history {model.history}, one state {one_state_nmse:.2g}, "
        f"noisy {noisy_nmse:.2g}, first oscillatory mode {eigenvalue:.3f}, residual {mode.residual:.2g}",
        flush=True,
    )
    return one_state_nmse, noisy_nmse, eigenvalue_error


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("plants", nargs="*", metavar="PLANT", help=f"of {', '.join(UNFORCED_PLANTS)}")
    parser.add_argument("--kinds", nargs="+", default=["koopman", "neural"])
    parser.add_argument("--budget", type=float, default=30.0)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    options = parser.parse_args()
    import_training_modules()
    for name in options.plants or UNFORCED_PLANTS:
        for kind in options.kinds:
            results = []
            for seed in options.seeds:
                data = simulate_unforced_plant(name, seed)
                with use_cpu_clock():
                    model = kr.train(data, kind, budget=options.budget, seed=seed)
                results.append(measure_model(model, name, seed))
            one_state_nmse, noisy_nmse, eigenvalue_error = np.median(results, axis=0)
            print(
                f"{name:12} {kind:8} median: one state {one_state_nmse:.2g}, noisy {noisy_nmse:.2g}, "
                f"eigenvalue error {eigenvalue_error:.2%}",
                flush=True,
            )


if __name__ == "__main__":
    main()
