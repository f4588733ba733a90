"""Score a default quadruped model on a held-out gait and a held-out ground, and score a model of one leg.

taskset -c 0 python benchmarks/generalisation.py
"""

import argparse
import tempfile
from pathlib import Path

import koopman_ros as kr
from koopman_ros.plants.collect import collect_episodes

TRAINING_SWEEP = {"gaits": ["trot", "walk", "bound", "pronk"]}
# Lower friction and stiffness than any ground in the default sweep.
HELD_OUT_GROUND = {"friction": [0.4, 0.5], "ground_stiffness": [4000, 7000], "ground_damping": [50, 90]}
TEST_SWEEPS = {
    "gaits and grounds as in training": TRAINING_SWEEP,
    "pace": {"gaits": ["pace"]},
    "new ground": TRAINING_SWEEP | HELD_OUT_GROUND,
}
LEG_STATES = ["/joint_states.position.FL_*", "/joint_states.velocity.FL_*"]


def print_scores(name, model, bag_directory):
    result = kr.evaluate(model, kr.read_like(bag_directory, model))
    print(
        f"{name}: NMSE {result.nmse:.3f}, linear {result.linear_nmse:.3f}, hold {result.hold_nmse:.2f}",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--budget", type=float, default=60)
    budget = parser.parse_args().budget
    with tempfile.TemporaryDirectory() as directory:
        training_directory = Path(directory, "training")
        collect_episodes(
            "quadruped", training_directory, 80, seed=0, jobs=1, config={"sweep": TRAINING_SWEEP}
        )
        model = kr.train(kr.read(training_directory), budget=budget)
        for seed, (name, sweep) in enumerate(TEST_SWEEPS.items(), 1):
            test_directory = Path(directory, f"test_{seed}")
            collect_episodes("quadruped", test_directory, 12, seed=seed, jobs=1, config={"sweep": sweep})
            print_scores(name, model, test_directory)
        leg_model = kr.train(kr.read(training_directory, states=LEG_STATES), budget=budget)
        print_scores("one leg, no inputs", leg_model, Path(directory, "test_1"))


if __name__ == "__main__":
    main()
