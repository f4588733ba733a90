"""The process group under torchrun. Ranks exchange arrays and JSON over gloo; nothing is pickled."""

import atexit
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cached_property
from itertools import chain
from typing import cast

import numpy as np
import torch
from safetensors.numpy import load, save
from torch import Tensor, distributed

from koopman_ros.errors import KoopmanError
from koopman_ros.training.core.process_group import ProcessGroup
from koopman_ros.training.core.serialization import deserialize_tree, serialize_tree
from koopman_ros.training.engine.flat_tensors import flatten_tensors, unflatten_tensors

COLLECTIVE_TIMEOUT = timedelta(days=1)  # another rank may read for hours; one that exits is detected at once
MAX_REDUCED_VALUE_COUNT = 3


class PropagatedError(KoopmanError):
    """An error that all ranks raise."""


class DistributedProcessGroup(ProcessGroup):
    """Every collective operation begins with an all-reduce, which also carries any rank's error flag."""

    def __init__(self) -> None:
        if not distributed.is_initialized():
            distributed.init_process_group("gloo")
            atexit.register(_destroy_default_group)
        self.rank = distributed.get_rank()
        self.size = distributed.get_world_size()
        self._gloo_group = _create_group("gloo", COLLECTIVE_TIMEOUT)

    def all_reduce_max(self, *values: float) -> list[float]:
        """See `ProcessGroup.all_reduce_max`."""
        return self._reduce_with_error(values, None)

    def all_gather[T](self, value: T) -> list[T]:
        """See `ProcessGroup.all_gather`."""
        self.barrier()
        return self._exchange_values(value, should_decode=True)

    def gather_on_rank_zero[T](self, value: T) -> list[T]:
        """See `ProcessGroup.gather_on_rank_zero`."""
        self.barrier()
        return self._exchange_values(value, should_decode=not self.rank)

    @contextmanager
    def propagate_errors(self) -> Iterator[None]:
        """See `ProcessGroup.propagate_errors`."""
        try:
            yield
        except PropagatedError:
            raise
        except KoopmanError as error:
            self._reduce_with_error((), str(error))
        self.barrier()

    def resolve_device(self, name: str) -> str:
        """Return this rank's torch device. Plain "cuda" means one GPU for each local rank."""
        return f"cuda:{os.environ['LOCAL_RANK']}" if name == "cuda" else name

    def broadcast_tensors(self, tensors: list[Tensor]) -> None:
        """Overwrite `tensors`, which are on one device, with those of rank 0."""
        self.barrier()
        for tensor in tensors:
            distributed.broadcast(tensor, 0, self._select_group(tensor))

    def average_own_share(self, shares: list[list[Tensor]]) -> None:
        """Overwrite `shares[rank]` with its mean over the ranks (a reduce-scatter).

        Args:
            shares: For each rank, the float32 tensors that it owns. All are on one device.
        """
        self.barrier()
        sizes = _count_values(shares)
        sent = flatten_tensors(chain(*shares))
        received = self._exchange_parts(sent, sizes, [sizes[self.rank]] * self.size)
        _copy_from_flat(shares[self.rank], received.view(self.size, sizes[self.rank]).mean(0))

    @torch.no_grad()
    def gather_shares(self, shares: list[list[Tensor]]) -> None:
        """Overwrite each of `shares` with its owner's values. It must directly follow `average_own_share`."""
        sizes = _count_values(shares)
        flat = flatten_tensors(chain(*shares))
        sent = flat.split(sizes)[self.rank].repeat(self.size)
        _copy_from_flat(
            list(chain(*shares)), self._exchange_parts(sent, [sizes[self.rank]] * self.size, sizes)
        )

    def _exchange_parts(self, values: Tensor, sent_sizes: list[int], received_sizes: list[int]) -> Tensor:
        """Send part i of the vector `values` to rank i, and return the parts received, in order of rank.

        The reductions of each step are built on this, since gloo's all-reduce takes four times as long.
        """
        received = values.new_empty(sum(received_sizes))
        distributed.all_to_all_single(
            received, values, received_sizes, sent_sizes, self._select_group(values)
        )
        return received

    def _select_group(self, tensor: Tensor) -> distributed.ProcessGroup:
        return self._nccl_group if tensor.is_cuda else self._gloo_group

    @cached_property
    def _nccl_group(self) -> distributed.ProcessGroup:
        return _create_group("nccl", None)

    def _reduce_with_error(self, values: tuple[float, ...], error_message: str | None) -> list[float]:
        """Return the maxima of `values`, or raise the first error message of any rank."""
        padding = [0.0] * (MAX_REDUCED_VALUE_COUNT - len(values))
        row = torch.tensor([error_message is not None, *values, *padding], dtype=torch.float64)
        sizes = [len(row)] * self.size
        try:
            rows = self._exchange_parts(row.repeat(self.size), sizes, sizes)
        except RuntimeError:
            raise PropagatedError(
                "another rank has exited; see its output, then repeat the command"
            ) from None
        has_error, *results = rows.view(self.size, -1).amax(0).tolist()
        if has_error:
            raise PropagatedError(
                next(filter(None, self._exchange_values(error_message, should_decode=True)))
            )
        return results[: len(values)]

    def _exchange_values[T](self, value: T, should_decode: bool) -> list[T]:
        """Broadcast each rank's `value` in turn. Without `should_decode`, discard what is received."""
        description, arrays = serialize_tree(value)
        description_bytes = np.frombuffer(json.dumps(description).encode(), np.uint8)
        local_message = bytearray(save(arrays | {"description": description_bytes}))
        sizes = torch.zeros(self.size, dtype=torch.int64)
        sizes[self.rank] = len(local_message)
        distributed.all_reduce(sizes, group=self._gloo_group)
        values = []
        for source_rank, size in enumerate(sizes.tolist()):
            message = local_message if source_rank == self.rank else bytearray(size)
            distributed.broadcast(torch.frombuffer(message, dtype=torch.uint8), source_rank, self._gloo_group)
            if should_decode:
                arrays = load(bytes(message))
                values.append(cast(T, deserialize_tree(json.loads(arrays["description"].tobytes()), arrays)))
        return values


def _count_values(shares: list[list[Tensor]]) -> list[int]:
    return [sum(tensor.numel() for tensor in share) for share in shares]


def _copy_from_flat(tensors: list[Tensor], values: Tensor) -> None:
    for tensor, part in zip(tensors, unflatten_tensors(values, tensors), strict=True):
        tensor.copy_(part)


def _create_group(backend: str, timeout: timedelta | None) -> distributed.ProcessGroup:
    """Create a group of all ranks. `new_group` returns an integer only on a rank that is no member."""
    return cast(distributed.ProcessGroup, distributed.new_group(backend=backend, timeout=timeout))


def _destroy_default_group() -> None:
    if distributed.is_initialized():
        distributed.destroy_process_group()
