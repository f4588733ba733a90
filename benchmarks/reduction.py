"""Reduce a long chain to a low-order model, and compare its run time with that of the full simulation.

taskset -c 0 python benchmarks/reduction.py
"""

import argparse
import time

import numpy as np
from stopwatch import import_training_modules, measure_latencies

import koopman_ros as kr
from koopman_ros.plants import load_config, msd


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--masses", type=int, default=500)
    parser.add_argument("--order", type=int, default=10)
    options = parser.parse_args()
    import_training_modules()

    config = load_config("msd", {"masses": options.masses})
    training = msd.simulate(config, seed=0)
    test = msd.simulate(config, seed=1)
    start_time = time.monotonic()
    model = kr.train(
        kr.Dataset.from_arrays(training.states, training.inputs, dt=0.1), "neural", options.order
    )
    print(f"{model}, trained in {time.monotonic() - start_time:.1f} s")

    def simulate_reduced_model():
        return model.forecast(test.states[:1], test.inputs[:-1], len(test.states) - 1)

    def simulate_full_chain():
        return msd.Chain(config).run(test.inputs)

    errors = simulate_reduced_model() - test.states[1:]
    print(f"MSE of a free run on test inputs: {(errors**2).sum(axis=1).mean():.2g}")
    latencies = measure_latencies(
        [simulate_reduced_model, simulate_full_chain], round_count=5, repeat_count=5
    )
    reduced_ms, full_ms = 1e3 * np.median(latencies, axis=1)
    print(
        f"{len(test.states)} samples: reduced {reduced_ms:.2f} ms, full {full_ms:.2f} ms, "
        f"{full_ms / reduced_ms:.0f} times as long"
    )


if __name__ == "__main__":
    main()
