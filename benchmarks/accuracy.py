"""Train with default settings on the reference datasets, and score on their test sets.

taskset -c 0 python benchmarks/accuracy.py --data DIR [CASE ...]

Budgets count CPU time.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import reference
from stopwatch import import_training_modules, use_cpu_clock

import koopman_ros as kr


class Case(NamedTuple):
    task_loaders: list[Callable[[Path], reference.Task]]
    train_settings: dict


def create_chain_loaders(realization_count=10, **options):
    return [partial(reference.load_chain, realization=index, **options) for index in range(realization_count)]


CASES = {
    "quadruped-koopman": Case([reference.load_quadruped], {"budget": 60}),
    "quadruped-bilinear": Case([reference.load_quadruped], {"kind": "bilinear", "budget": 60}),
    "quadruped-neural": Case([reference.load_quadruped], {"kind": "neural", "budget": 60}),
    "go2": Case([reference.load_go2], {}),
    "chain-neural": Case(create_chain_loaders(), {"kind": "neural", "order": 10, "budget": 10}),
    "chain-noisy": Case(create_chain_loaders(noise=0.01), {"kind": "neural", "order": 10, "budget": 10}),
    "chain-koopman": Case(create_chain_loaders(), {"order": 64, "budget": 15}),
    "chain-preset": Case(create_chain_loaders(3), {"config": "chain_autoencoder"}),
    "chain-by-mass": Case(
        create_chain_loaders(1, by_mass=True),
        {"kind": "neural", "order": 24, "weighting": "equal", "budget": 40},
    ),
    "emps": Case([reference.load_emps], {"kind": "neural", "budget": 600}),
    "tanks": Case([reference.load_tanks], {"kind": "neural", "budget": 600}),
    "silverbox": Case([reference.load_silverbox], {"kind": "neural", "budget": 600}),
}


def run_case(name, options):
    case = CASES[name]
    settings = case.train_settings | ({"budget": options.budget} if options.budget else {})
    model_scores = []
    baseline_scores = []
    training_seconds = []
    for load_task in case.task_loaders:
        task = load_task(options.data)
        start_time = time.process_time()
        with use_cpu_clock():
            model = kr.train(task.data, seed=options.seed, **settings)
        training_seconds.append(time.process_time() - start_time)
        model_scores.append(task.score_forecast(model.forecast))
        baseline_scores.append(task.score_forecast(model.baseline.forecast))
    print(f"{name}: {model}, trained in {max(training_seconds):.1f} s at most")
    for metric in model_scores[0]:
        values = [scores[metric] for scores in model_scores]
        baseline_median = np.median([scores[metric] for scores in baseline_scores])
        suffix = f" (median of {len(values)}; worst {max(values):.3g})" if len(values) > 1 else ""
        print(f"  {metric}: {np.median(values):.3g}{suffix}; linear {baseline_median:.3g}", flush=True)
    if options.save:
        model.save(options.save / f"{name}.safetensors", overwrite=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--budget", type=float, help="seconds; overrides the budget of each case")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--save", type=Path, help="output directory for the last model of each case")
    options = parser.parse_args()
    import_training_modules()
    for name in options.cases or CASES:
        run_case(name, options)


if __name__ == "__main__":
    main()
