"""Compare the CPU time of the hand-written adjoint of policy training with that of torch autograd.

    python benchmarks/adjoint.py [--repeats N]

Both compute the gradient of one policy update, at the building's default sizes, in float32 on one thread.
They run alternately in one process, and their results are checked against each other.
"""

import argparse
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import torch
from threadpoolctl import threadpool_limits

import koopman_ros as kr
from koopman_ros.control.neural import POWER_FLOOR, Policy
from koopman_ros.plants import load_config
from koopman_ros.plants.collect import collect_episodes
from koopman_ros.plants.structure import get_control_defaults
from koopman_ros.synthesis.cost import build_cost
from koopman_ros.synthesis.neural.designer import EMULATOR_DEFAULTS
from koopman_ros.synthesis.neural.disturbances import DisturbanceBatch, extract_disturbance_segments
from koopman_ros.synthesis.neural.learner import PolicyLearner
from koopman_ros.synthesis.neural.rollout import ColumnMlp, EmulatedLoop, PolicyGradient
from koopman_ros.synthesis.neural.settings import NeuralSettings, PolicySettings
from koopman_ros.synthesis.wiring import create_wiring

# The amount of training does not affect the sizes of the arrays.
EPISODE_COUNT = 8
EMULATOR_STEP_COUNT = 600
POLICY_UPDATE_COUNT = 5  # makes the gains nonzero
ACTIVATIONS = {"silu": torch.nn.functional.silu, "tanh": torch.tanh}


class Workload(NamedTuple):
    loop: EmulatedLoop
    policy: Policy
    settings: PolicySettings
    disturbances: np.ndarray  # (steps, disturbances, batch)
    sensor_noise: np.ndarray  # (steps, sensors, batch)
    cost_weights: np.ndarray  # (batch,)


def create_workload() -> Workload:
    settings = NeuralSettings.load(get_control_defaults(load_config("structure"), "neural"))
    with TemporaryDirectory() as directory:
        collect_episodes("structure", Path(directory, "bags"), EPISODE_COUNT, jobs=1)
        data = kr.read(Path(directory, "bags"))
    emulator = kr.train(data, config=EMULATOR_DEFAULTS | settings.model | {"steps": EMULATOR_STEP_COUNT})
    wiring = create_wiring(data, settings)
    loop = EmulatedLoop(emulator, wiring, build_cost(settings.weights, data.state_names, wiring.input_names))
    if not loop.step_network.hidden:
        raise SystemExit("training selected the linear baseline; increase EMULATOR_STEP_COUNT")

    rng = np.random.default_rng(0)
    learner = PolicyLearner(loop, data, wiring, settings.policy, rng)
    batch = DisturbanceBatch.from_segments(extract_disturbance_segments(data), loop, learner.export_policy())
    learner.set_training_batch(batch)
    for _ in range(POLICY_UPDATE_COUNT):
        learner.update_policy(0.0)

    batch_size = settings.policy.runs
    step_count = settings.policy.window + settings.policy.lookahead
    indices = rng.integers(len(batch.lengths), size=batch_size)
    disturbances = batch.get_windows(indices, rng.integers(batch.lengths[indices]), step_count)
    noise = settings.policy.sensor_noise * rng.normal(size=(step_count, loop.sensor_count, batch_size))
    noise = (noise * batch.sensor_rms[:, indices]).astype(np.float32)
    cost_weights = (1 / batch.costs[indices]).astype(np.float32)
    return Workload(loop, learner.export_policy(), settings.policy, disturbances, noise, cost_weights)


def compute_adjoint_gradient(workload: Workload) -> PolicyGradient:
    loop, policy, settings, disturbances, noise, cost_weights = workload
    window = settings.window
    initial_state = loop.create_initial_state(policy, settings.runs)
    rollout = loop.simulate(policy, initial_state, disturbances[:window], noise[:window])
    loop.simulate(policy, rollout.final_state, disturbances[window:], noise[window:], window)
    return loop.compute_gradient(policy, cost_weights, len(disturbances), window)


def convert_network(network: ColumnMlp) -> Callable[[torch.Tensor], torch.Tensor]:
    weight = torch.from_numpy(network.weight)
    bias = torch.from_numpy(network.bias)
    readout = torch.from_numpy(network.readout)
    hidden = [(torch.from_numpy(layer.weight), torch.from_numpy(layer.bias)) for layer in network.hidden]

    def evaluate_network(x: torch.Tensor) -> torch.Tensor:
        linear_term = torch.addmm(bias, weight, x)
        for layer_weight, layer_bias in hidden:
            x = ACTIVATIONS[network.activation](torch.addmm(layer_bias, layer_weight, x))
        return torch.addmm(linear_term, readout, x) if hidden else linear_term

    return evaluate_network


def compute_autograd_gradient(workload: Workload) -> PolicyGradient:
    """Evaluate the equations of `EmulatedLoop.simulate` with fused torch operations, and differentiate."""
    loop, policy, settings = workload[:3]
    disturbances = torch.from_numpy(workload.disturbances)
    noise = torch.from_numpy(workload.sensor_noise)
    filter_transition, rates, mixing, gating = (torch.tensor(array) for array in policy)
    mixing.requires_grad_()
    gating.requires_grad_()
    step_network = convert_network(loop.step_network)
    decoder = convert_network(loop.decoder)
    low = torch.from_numpy(loop.low)
    high = torch.from_numpy(loop.high)
    input_mean = torch.from_numpy(loop.input_mean)
    inverse_input_scale = torch.from_numpy(loop.inverse_input_scale)
    state_origin = torch.from_numpy(loop.state_origin)
    state_scale = torch.from_numpy(loop.state_scale)
    initial_state = loop.create_initial_state(policy, settings.runs)
    latent, states, command, features, power = map(torch.from_numpy, initial_state)

    rates = rates[:, None]
    projection_sizes = [len(rates), len(command), len(gating) * len(command)]
    step_mixing = mixing
    gate_weights = gating[:, :-1].contiguous()
    gate_bias = gating[:, -1:]
    state_history = []
    command_history = []
    for k, disturbance in enumerate(disturbances):
        if k == settings.window:
            step_mixing = step_mixing.detach()
            gate_weights = gate_weights.detach()
            gate_bias = gate_bias.detach()
        measurement = torch.cat([states, disturbance]) + noise[k]  # by default every channel is a sensor
        features = torch.cat([measurement, command, filter_transition @ features])
        mixtures, base_term, gated_terms = (step_mixing @ features).split(projection_sizes)
        power = torch.lerp(power, mixtures * mixtures, rates)
        gates = torch.tanh(torch.addmm(gate_bias, gate_weights, torch.log(power + POWER_FLOOR)))
        command = base_term + (gates[:, None] * gated_terms.view(-1, *command.shape)).sum(0)
        command = command.clamp(low, high)
        inputs = (torch.cat([command, disturbance]) - input_mean) * inverse_input_scale
        latent = step_network(torch.cat([latent, inputs]))
        states = torch.addcmul(state_origin, decoder(latent), state_scale)
        state_history.append(states)
        command_history.append(command)

    y = torch.stack(state_history)
    u = torch.stack(command_history)
    state_costs = (y * (torch.from_numpy(loop.state_cost_matrix) @ y)).sum((0, 1))
    input_costs = (torch.from_numpy(loop.input_weights) * u * u).sum((0, 1))
    total_cost = loop.dt * torch.from_numpy(workload.cost_weights) @ (state_costs + input_costs)
    return PolicyGradient(
        *(gradient.numpy() for gradient in torch.autograd.grad(total_cost, [mixing, gating]))
    )


def measure_cpu_time(compute_gradient: Callable[[Workload], PolicyGradient], workload: Workload) -> float:
    start_time = time.process_time()
    compute_gradient(workload)
    return time.process_time() - start_time


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--repeats", type=int, default=30, help="timed gradients of each implementation")
    repeat_count = parser.parse_args().repeats
    workload = create_workload()
    torch.set_num_threads(1)
    with threadpool_limits(1):
        gradient_pairs = zip(
            compute_adjoint_gradient(workload), compute_autograd_gradient(workload), strict=True
        )
        relative_error = max(
            np.linalg.norm(actual - expected) / np.linalg.norm(expected)
            for actual, expected in gradient_pairs
        )
        if not relative_error < 1e-3:
            raise SystemExit(f"the relative gradient error is {relative_error:.1e}; expected < 1e-3")
        adjoint_times = []
        autograd_times = []
        for _ in range(repeat_count):
            adjoint_times.append(measure_cpu_time(compute_adjoint_gradient, workload))
            autograd_times.append(measure_cpu_time(compute_autograd_gradient, workload))

    step_count, _, batch_size = workload.disturbances.shape
    widths = [len(layer.bias) for layer in workload.loop.step_network.hidden]
    print(
        f"{step_count} steps, batch {batch_size}, {workload.policy.mixing.shape[1]} features, layers {widths}"
    )
    print(f"Relative difference of the gradients: {relative_error:.1e}")
    update_count = workload.settings.updates
    for name, times in (("Adjoint", adjoint_times), ("Autograd", autograd_times)):
        update_time = np.median(times)
        total_time = update_count * update_time
        print(f"{name}: {1e3 * update_time:.0f} ms of CPU per update, {total_time:.0f} s for {update_count}")
    low, median, high = np.percentile(np.divide(autograd_times, adjoint_times), [25, 50, 75])
    print(f"Autograd / adjoint: {median:.2f} (interquartile range {low:.2f} to {high:.2f})")


if __name__ == "__main__":
    main()
