"""Copies between torch tensors and NumPy arrays, and the division of tensors among workers."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor


def to_array(tensor: Tensor) -> np.ndarray:
    """Copy `tensor` to a NumPy array. bfloat16, which NumPy lacks, is widened to float32 without loss."""
    if tensor.dtype == torch.bfloat16:
        tensor = tensor.float()
    return tensor.detach().cpu().numpy().copy()


def load_tensor(destination: Tensor, values: np.ndarray) -> None:
    """Copy `values` into `destination`, which keeps its dtype and device."""
    destination.detach().copy_(torch.tensor(values))


def divide_by_size(tensors: Iterable[Tensor], share_count: int) -> list[list[Tensor]]:
    """Divide `tensors` into `share_count` lists of about the same total size. Some may be empty."""
    shares: list[list[Tensor]] = [[] for _ in range(share_count)]
    sizes = np.zeros(share_count, int)
    for tensor in sorted(tensors, key=Tensor.numel, reverse=True):
        index = sizes.argmin()
        shares[index].append(tensor)
        sizes[index] += tensor.numel()
    return shares
