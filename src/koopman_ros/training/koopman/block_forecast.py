"""The latent state of a lifted-linear model at every s-th step, without the steps between.

Over a block of s steps, z[k+s] = λ^s z[k] + Σ_j λ^(s-1-j) d[k+j]. The input network's output d is affine in
its argument and its last hidden layer, so the powers of λ are multiplied into those weights. One matrix
product then gives each block's sum, and the scan and its adjoint are s times shorter.
"""

import torch
from torch import Tensor

from koopman_ros.training.koopman.scan import DiagonalScan, to_complex
from koopman_ros.training.networks.trainable_mlp import TrainableMlp


def forecast_block_ends(
    input_network: TrainableMlp,
    log_eigenvalues: Tensor,
    initial_latents: Tensor,
    input_windows: Tensor,
    delays: Tensor,
) -> Tensor:
    """Return z at the end of each block, (blocks, batch, order).

    Args:
        input_network: Maps a window of inputs to d.
        log_eigenvalues: log λ, (order / 2,), complex.
        initial_latents: z at the start of each forecast, (batch, order).
        input_windows: The arguments of `input_network`, (blocks, batch, s, features).
        delays: The steps of the first block that precede each forecast and are ignored, (batch,), below s.
    """
    block_count, _, stride, _ = input_windows.shape
    steps = torch.arange(block_count * stride, device=delays.device).view(block_count, 1, stride)
    mask = (steps >= delays[:, None]).to(input_windows.dtype)[..., None]
    powers = ((stride - 1 - steps[0].T) * log_eigenvalues).exp()

    def sum_blocks(features: Tensor, weight: Tensor) -> Tensor:
        block_weight = torch.view_as_real(to_complex(weight) * powers[:, None]).flatten(2).flatten(0, 1)
        return features.flatten(2) @ block_weight.to(features.dtype)

    network = input_network.fuse_layers()
    affine_weight = torch.cat([network.weight, network.bias[None]])
    terms = sum_blocks(torch.cat([input_windows * mask, mask], 3), affine_weight)
    if network.readout is not None:
        features = input_network.compute_features(input_windows.flatten(0, 2))
        features = features.unflatten(0, mask.shape[:3]) * mask.to(features.dtype)
        terms = terms + sum_blocks(features, network.readout)
    initial_powers = ((stride - delays[:, None]) * log_eigenvalues).exp()
    terms[0] += torch.view_as_real(initial_powers * to_complex(initial_latents)).flatten(1)
    return DiagonalScan.apply((stride * log_eigenvalues).exp(), terms)
