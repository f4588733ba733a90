"""Train and score one model for `scaling.py`, and print the result as JSON. Only the public API is used."""

import argparse
import json
import os
import sys
import tempfile
import time
from contextlib import nullcontext
from importlib import import_module
from pathlib import Path

import numpy as np
import reference
from scaling import PEER_NAMES
from stopwatch import use_cpu_clock

import koopman_ros as kr

TIMED_FORECAST_COUNT = 200


def train_forecast(data, options):
    """Return the `forecast` function of the trained model."""
    if options.model not in PEER_NAMES:
        model = kr.train(data, options.model, None, options.budget, options.seed, device=options.device)
        print(f"{model}: validation loss {model.scores['loss']:.4g}", file=sys.stderr)
        return model.forecast
    with tempfile.TemporaryDirectory() as directory:
        # deepSI writes checkpoints to the home directory, and NeuroMANCER imports wandb.
        os.environ |= {"HOME": directory, "WANDB_MODE": "disabled"}
        peer = import_module(f"entrants.{options.model}")
        peer.import_dependencies()
        model_path = Path(directory) / "model"
        if options.model == "neuromancer":
            peer.train_model("koopman", data, options.budget, options.seed, model_path)
            return peer.load_forecast("koopman", model_path)
        peer.train_model(
            "neural", data, options.budget, options.seed, model_path, options.device, time.monotonic
        )
        return peer.load_forecast("neural", model_path)


def measure_latency(forecast, episode):
    """Return the median CPU time [s] of a 50-step forecast."""
    times = [time.process_time()]
    for _ in range(TIMED_FORECAST_COUNT):
        forecast(episode.states[:100], episode.inputs[:149], 50)
        times.append(time.process_time())
    return float(np.median(np.diff(times)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("model")
    parser.add_argument("budget", type=float)
    parser.add_argument("seed", type=int)
    parser.add_argument("device")
    parser.add_argument("--cpu-time", action="store_true")
    options = parser.parse_args()
    task = reference.load_quadruped(options.data)
    with use_cpu_clock() if options.cpu_time else nullcontext():
        forecast = train_forecast(task.data, options)
    if os.environ.get("RANK", "0") == "0":
        nmse = task.score_forecast(forecast)["NMSE"]
        print(json.dumps({"nmse": nmse, "latency": measure_latency(forecast, task.data.episodes[0])}))


if __name__ == "__main__":
    main()
