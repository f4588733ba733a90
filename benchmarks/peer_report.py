"""Print the result tables of `peers.py`. Each training metric is a median over the seeds."""

import math
from typing import NamedTuple

import numpy as np
from entrants import ENTRANTS

from koopman_ros.cli.output import print_table

OWN_ENTRANT_BY_KIND = {
    entrant.kind: name for name, entrant in ENTRANTS.items() if entrant.module_name == "ours"
}
KIND_BY_PEER = {name: entrant.kind for name, entrant in ENTRANTS.items() if entrant.module_name != "ours"}
NODE_NAMES = ("predictor", "republisher")


class Goal(NamedTuple):
    metric: str
    peer_name: str
    own_value: float
    peer_value: float
    max_ratio: float


def compute_learning_curve(runs, name):
    """Return an entrant's metrics at each budget, in ascending order. A NaN NMSE counts as infinity."""
    entrant_runs = [run for run in runs if run["name"] == name]
    points = []
    for budget in sorted({run["budget"] for run in entrant_runs}):
        budget_runs = [run for run in entrant_runs if run["budget"] == budget]
        errors = [math.inf if math.isnan(run["nmse"]) else run["nmse"] for run in budget_runs]
        point = {
            key: float(np.median([run[key] for run in budget_runs])) for key in ("cpu", "wall", "memory")
        }
        points.append(point | {"budget": budget, "nmse": float(np.median(errors)), "worst": max(errors)})
    return points


def generate_goals(curves, serving_metrics, node_metrics):
    final_points = {name: points[-1] for name, points in curves.items()}
    final_nmse = {name: point["nmse"] for name, point in final_points.items()}
    best_peer_by_kind = {}
    for kind in OWN_ENTRANT_BY_KIND:
        peer_names = [name for name, peer_kind in KIND_BY_PEER.items() if peer_kind == kind]
        best_peer_by_kind[kind] = min(peer_names, key=lambda name: final_nmse[name])
    for kind, peer in best_peer_by_kind.items():
        yield Goal(f"{kind} NMSE", peer, final_nmse[OWN_ENTRANT_BY_KIND[kind]], final_nmse[peer], 0.5)
    for peer, kind in KIND_BY_PEER.items():
        # An upper bound, since the curve has only the budgets that were run.
        own_curve = curves[OWN_ENTRANT_BY_KIND[kind]]
        sufficient_seconds = [point["cpu"] for point in own_curve if point["nmse"] <= final_nmse[peer]]
        own_seconds = min(sufficient_seconds, default=math.inf)
        yield Goal("CPU s to reach its NMSE", peer, own_seconds, final_points[peer]["cpu"], 0.2)
    median_us = {name: 1e6 * metrics["cpu"][0] for name, metrics in serving_metrics.items()}
    for kind, peer in best_peer_by_kind.items():
        yield Goal(f"{kind} forecast, us", peer, median_us[OWN_ENTRANT_BY_KIND[kind]], median_us[peer], 0.1)
    own_latency = node_metrics["predictor"]["median_latency_us"]
    baseline_latency = node_metrics["republisher"]["median_latency_us"]
    yield Goal("sample to forecast, us", "republisher", own_latency, baseline_latency, 1.5)


def print_training_table(curves):
    rows = []
    for name, points in curves.items():
        for point in points:
            rows.append([name, point["cpu"], point["wall"], point["nmse"], point["worst"], point["memory"]])
    print_table(["training", "CPU s", "wall s", "NMSE", "worst seed", "peak MB"], rows)


def print_serving_table(serving_metrics):
    rows = []
    for name, metrics in serving_metrics.items():
        latencies_us = [round(1e6 * seconds) for seconds in metrics["cpu"] + metrics["wall"]]
        rows.append([name, *latencies_us, metrics["start_cpu"], metrics["start_wall"], metrics["memory"]])
    latency_titles = ["median CPU us", "99% CPU us", "median wall us", "99% wall us"]
    print_table(["forecasting", *latency_titles, "start CPU s", "start wall s", "peak MB"], rows)


def print_node_table(node_metrics):
    rows = [[key, *(node_metrics[name][key] for name in NODE_NAMES)] for key in node_metrics["predictor"]]
    print_table(["node", *NODE_NAMES], rows)


def print_goal_table(goals):
    rows = []
    for goal in goals:
        ratio = goal.own_value / goal.peer_value
        status = "met" if ratio <= goal.max_ratio else "NOT MET"
        rows.append(
            [goal.metric, goal.peer_name, goal.own_value, goal.peer_value, ratio, goal.max_ratio, status]
        )
    print_table(["goal", "against", "ours", "theirs", "ratio", "at most", ""], rows)


def print_report(results):
    curves = {name: compute_learning_curve(results["runs"], name) for name in ENTRANTS}
    print()
    print_training_table(curves)
    print()
    print_serving_table(results["serving"])
    print()
    print_node_table(results["node"])
    print()
    print_goal_table(generate_goals(curves, results["serving"], results["node"]))
