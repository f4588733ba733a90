"""Several tensors as one vector, on which a single operation serves all of them."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor


def flatten_tensors(tensors: Iterable[Tensor]) -> Tensor:
    """Concatenate the values of `tensors` into a new vector."""
    return torch.cat([tensor.flatten() for tensor in tensors])


def unflatten_tensors(values: Tensor, templates: Sequence[Tensor]) -> list[Tensor]:
    """Invert `flatten_tensors`: return views of `values` in the shapes of `templates`."""
    parts = values.split([template.numel() for template in templates])
    return [part.view_as(template) for part, template in zip(parts, templates, strict=True)]
