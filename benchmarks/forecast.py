"""Compare the latency of a 50-step `model.forecast` with a step-by-step torch loop over the same networks.

taskset -c 0 python benchmarks/forecast.py MODEL...
"""

import argparse

import numpy as np
import torch
from stopwatch import measure_latencies

import koopman_ros as kr
from koopman_ros.training.networks.trainable_mlp import TensorLayer, TensorMlp

STEP_COUNT = 50


def to_tensor(array):
    return None if array is None else torch.tensor(array, dtype=torch.float32)


def to_tensor_mlp(mlp):
    hidden = [TensorLayer(to_tensor(layer.weight), to_tensor(layer.bias)) for layer in mlp.hidden]
    return TensorMlp(
        to_tensor(mlp.weight), to_tensor(mlp.bias), hidden, to_tensor(mlp.readout), mlp.activation
    )


def create_torch_forecast(model):
    """Return a torch implementation of `model.forecast`, which requires a full history."""
    dynamics = model.dynamics
    normalizer = model.normalizer
    encoder = to_tensor_mlp(dynamics.networks.encoder)
    step_network = to_tensor_mlp(dynamics.networks.step)
    decoder = to_tensor_mlp(dynamics.networks.decoder)
    is_lifted = dynamics.type_tag == "lifted"
    transposed_transition = to_tensor(dynamics.transition_matrix.T) if is_lifted else None

    @torch.inference_mode()
    def compute_forecast(states, inputs):
        history = normalizer.normalize_history(states, inputs[: model.history - 1])
        latent = encoder(to_tensor(history[None]))
        normalized_inputs = to_tensor(normalizer.normalize_inputs(inputs))
        outputs = []
        for row in range(model.history, len(inputs) + 1):
            if is_lifted:
                input_window = normalized_inputs[row - dynamics.input_window : row].reshape(1, -1)
                latent = latent @ transposed_transition + step_network(input_window)
            else:
                latent = step_network(torch.cat([latent, normalized_inputs[row - 1 : row]], 1))
            outputs.append(decoder(latent))
        return normalizer.denormalize_states(torch.cat(outputs).numpy(), states[-1])

    return compute_forecast


def compare_latencies(model_path):
    model = kr.load(model_path)
    states = np.tile(model.normalizer.mean, (model.history, 1))
    inputs = np.tile(model.normalizer.input_mean, (model.history - 1 + STEP_COUNT, 1))
    compute_torch_forecast = create_torch_forecast(model)
    difference = compute_torch_forecast(states, inputs) - model.forecast(states, inputs, STEP_COUNT)
    max_difference = (np.abs(difference) * model.normalizer.inverse_scale).max()
    functions = [
        lambda: model.forecast(states, inputs, STEP_COUNT),
        lambda: compute_torch_forecast(states, inputs),
    ]
    latencies_us = 1e6 * measure_latencies(functions)
    kernel_median, torch_median = np.median(latencies_us, axis=1)
    kernel_p99 = np.percentile(latencies_us[0], 99)
    print(f"{model}; the forecasts differ by {max_difference:.1g} of a channel's scale")
    print(f"  model.forecast {kernel_median:.0f} µs (99th percentile {kernel_p99:.0f} µs)")
    print(f"  torch loop {torch_median:.0f} µs: {torch_median / kernel_median:.0f} times as long")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    torch.set_num_threads(1)
    for model_path in parser.parse_args().models:
        compare_latencies(model_path)


if __name__ == "__main__":
    main()
