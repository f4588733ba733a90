"""Finding the process group that this process belongs to."""

import os
from functools import cache

from koopman_ros.training.core.process_group import SINGLE_PROCESS, ProcessGroup


@cache
def get_process_group() -> ProcessGroup:
    """Return the ranks that torchrun started with this process, or the single-process group."""
    if "TORCHELASTIC_RUN_ID" not in os.environ or os.environ.get("WORLD_SIZE", "1") == "1":
        return SINGLE_PROCESS
    from koopman_ros.training.engine.distributed import DistributedProcessGroup  # imports torch

    return DistributedProcessGroup()
