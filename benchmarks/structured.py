"""Forecasts of textbook plants with an angle, an unstable equilibrium and a pose, with default settings.

    OMP_NUM_THREADS=1 python benchmarks/structured.py [--budget 30] [--seeds 0 1 2]

Budgets count CPU time. Errors are on fresh episodes.
"""

import argparse

import numpy as np
from stopwatch import import_training_modules, use_cpu_clock

import koopman_ros as kr
from koopman_ros.plants.textbook import TextbookPlant, simulate_dataset

TEST_SEED = 1000
STEPS = 50
RELEASE_STEPS = 5  # 0.1 s


def measure_release(model):
    """Return the error of the velocity [rad/s] 0.1 s after a release from rest at 1 rad."""
    plant = TextbookPlant("pendulum", [1.0, 0.0])
    torques = np.zeros((RELEASE_STEPS, 1))
    forecast = model.forecast([plant.measure()], torques, RELEASE_STEPS)
    for torque in torques:
        plant.step(torque)
    return abs(forecast[-1, 1] - plant.measure()[1])


def measure_cart_pole(model):
    return kr.evaluate(model, simulate_dataset("cart_pole", TEST_SEED, 10)).nmse


def measure_drive(model):
    """Return the mean position error [m] after 2.5 s, with the episodes moved 100 m and turned."""
    errors = []
    for episode in simulate_dataset("differential_drive", TEST_SEED, 4).episodes:
        states = episode.states.copy()
        positions = (states[:, :2] @ [1, 1j]) * np.exp(2j) + 100
        states[:, :3] = np.column_stack([positions.real, positions.imag, states[:, 2] + 2])
        for end in range(STEPS, len(states) - STEPS, 10):
            forecast = model.forecast(states[:end], episode.inputs[: end - 1 + STEPS], STEPS)
            errors.append(np.linalg.norm((forecast[-1] - states[end - 1 + STEPS])[:2]))
    print(f"  largest position error {max(errors):.2g} m")
    return np.mean(errors)


CASES = [
    ("pendulum", "koopman", measure_release, "velocity error 0.1 s after a release [rad/s]"),
    ("cart_pole", "linear", measure_cart_pole, "NMSE"),
    ("differential_drive", "koopman", measure_drive, "mean position error after 2.5 s [m]"),
]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--budget", type=float, default=30.0)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    options = parser.parse_args()
    import_training_modules()
    for name, kind, measure_model, description in CASES:
        results = []
        for seed in options.seeds:
            data = simulate_dataset(name, seed)
            with use_cpu_clock():
                model = kr.train(data, kind, budget=options.budget, seed=seed)
            results.append(measure_model(model))
        values = ", ".join(f"{result:.2g}" for result in results)
        print(f"{name}, {kind}, {description}: median {np.median(results):.2g} of {values}", flush=True)


if __name__ == "__main__":
    main()
