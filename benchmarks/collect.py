"""Compare the CPU time of `koopman collect`, bag writing included, with that of PyBullet's physics alone.

python benchmarks/collect.py [--episodes 30]
"""

import argparse
import tempfile
import time
from contextlib import closing
from unittest.mock import patch

from koopman_ros.plants import load_config, quadruped
from koopman_ros.plants.collect import collect_episodes


def measure_physics_seconds(episode_count: int) -> float:
    """Return the CPU time that the first `episode_count` episodes spend in `stepSimulation`."""
    import pybullet

    step_simulation = pybullet.stepSimulation
    total_seconds = 0.0

    def time_step(client_id: int) -> None:
        nonlocal total_seconds
        start_time = time.process_time()
        step_simulation(client_id)
        total_seconds += time.process_time() - start_time

    with patch.object(pybullet, "stepSimulation", time_step):
        for episode_index in range(episode_count):
            scenario = quadruped.scenario(load_config("quadruped"), 0, episode_index)
            with closing(scenario.plant) as robot:
                for _ in range(scenario.steps):
                    robot.step(scenario.driver.advance())
                    if robot.fault:
                        break
    return total_seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=30)
    episode_count = parser.parse_args().episodes
    with tempfile.TemporaryDirectory() as directory:
        start_time = time.process_time()
        summary = collect_episodes("quadruped", directory, episode_count, jobs=1)
        collect_seconds = time.process_time() - start_time
    physics_seconds = measure_physics_seconds(episode_count)
    physics_fraction = physics_seconds / collect_seconds
    simulated_seconds = summary.simulated_seconds
    print(
        f"{summary.written_count} episodes, {simulated_seconds:.0f} s simulated, {len(summary.faults)} fell"
    )
    print(f"collect:       {simulated_seconds / collect_seconds:.0f} times real time")
    print(
        f"physics alone: {simulated_seconds / physics_seconds:.0f} times ({physics_fraction:.0%} of collect)"
    )


if __name__ == "__main__":
    main()
