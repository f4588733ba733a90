"""The base class of the learners that use stochastic gradient descent, in one process or in several."""

import os
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from itertools import chain

import numpy as np
import torch
from torch import Tensor, nn

from koopman_ros.numerics.thread_pool import count_usable_cores
from koopman_ros.training.core.serialization import StateDict
from koopman_ros.training.engine.distributed import DistributedProcessGroup
from koopman_ros.training.engine.learner import Learner
from koopman_ros.training.engine.problem import TrainingProblem
from koopman_ros.training.linear.candidate_config import CandidateConfig
from koopman_ros.training.networks.compute_plan import plan_compute
from koopman_ros.training.networks.soap import Soap
from koopman_ros.training.networks.tensors import divide_by_size, load_tensor, to_array

WARM_UP_STEP_COUNT = 30
# At the reference batch size, a thread needs this many parameters to outweigh its synchronization cost.
PARAMETERS_PER_THREAD = 500_000
REFERENCE_BATCH_SIZE = 128
# Where it is supported, bfloat16 triples the speed of wide layers. It makes small models less accurate.
MIN_BFLOAT16_WIDTH = 96

type Gradients = list[Tensor | None]  # for each trained parameter; None if the loss does not depend on it


class GradientLearner(Learner):
    """Minimizes `compute_loss` on random batches, with a learning rate that decays to zero in each round.

    A subclass registers its networks with `add_module`, `add_parameter` and `add_buffer`, and extends
    `state_dict` with anything else that a step changes. There is no refit, because a wide network needs
    validation rows for early stopping.

    Attributes:
        module: Holds all registered parameters and buffers.
        rng: The source of all random numbers, for initialization and for batches.
        compute_dtype: The dtype of the hidden layers' products. Parameters are always float32.
        step_count: The number of steps started.
        learning_rate_factor: Multiplies the setting `learning_rate`.
    """

    learning_rate_factor = 1.0

    def __init__(self, problem: TrainingProblem, config: CandidateConfig) -> None:
        self.problem = problem
        self.config = config
        self.selection_penalty = config.selection_penalty
        self.module = nn.Module()
        self.rng = np.random.default_rng(problem.settings.seed)
        self.compute_plan = plan_compute(problem)
        self.device = self.compute_plan.device
        use_bfloat16 = config.width >= MIN_BFLOAT16_WIDTH and _supports_bfloat16(self.device)
        self.compute_dtype = torch.bfloat16 if use_bfloat16 else torch.float32
        self.step_count = 0

    @abstractmethod
    def compute_loss(self, progress: float) -> Tensor:
        """Compute the loss on a new batch. `progress` increases from 0 to 1 in each round."""

    def compute_gradients(self, progress: float) -> Gradients:
        """Return this rank's gradients on a new batch."""
        return self.differentiate_loss(self.compute_loss(progress))

    def differentiate_loss(self, loss: Tensor) -> Gradients:
        """Return the gradients of `loss`, or zeros if it is not finite. The host does not read it."""
        gradients = torch.autograd.grad(loss, self._trained_parameters, allow_unused=True)
        is_finite = loss.isfinite()
        zero = loss.new_zeros(())
        return [None if gradient is None else gradient.where(is_finite, zero) for gradient in gradients]

    @cached_property
    def optimizer(self) -> Soap:
        """The optimizer, which is created on first use, after the subclass has registered its parameters."""
        use_eigenbases = self.problem.settings.optimiser != "adam"
        return Soap(
            self.module.parameters(),
            self.config.weight_decay,
            use_eigenbases,
            self.compute_dtype,
            self.config.is_compute_limited,
            self.compute_plan.worker_count,
        )

    def step(self, progress: float) -> None:
        """Take one optimizer step, with the mean gradient of the ranks."""
        settings = self.problem.settings
        process_group = self.problem.process_group
        if torch.get_num_threads() != self._thread_count:
            torch.set_num_threads(self._thread_count)
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)  # graphs and nccl use the current device
        if isinstance(process_group, DistributedProcessGroup) and not self.step_count:
            process_group.broadcast_tensors(list(self.module.state_dict().values()))
            if process_group.rank:  # ranks share the initial weights, but not the batches
                self.rng = np.random.default_rng([settings.seed, process_group.rank])
        self.step_count += 1
        gradients = self.compute_gradients(progress)
        for parameter, gradient in zip(self._trained_parameters, gradients, strict=True):
            parameter.grad = gradient
        warm_up_factor = (self.optimizer.step_count + 1) / WARM_UP_STEP_COUNT
        decay_factor = 1.5 * (1 - progress)
        learning_rate = (
            self.learning_rate_factor * settings.learning_rate * min(warm_up_factor, 1, decay_factor)
        )
        if not isinstance(process_group, DistributedProcessGroup):
            self.optimizer.step(learning_rate)
            return
        # Each rank optimizes its own share of the parameters, and then receives the others.
        shares = self._rank_shares
        process_group.average_own_share(
            [[parameter.grad for parameter in share if parameter.grad is not None] for share in shares]
        )
        for parameter in chain(*shares[: process_group.rank], *shares[process_group.rank + 1 :]):
            parameter.grad = None
        self.optimizer.step(learning_rate)
        process_group.gather_shares(shares)

    def get_hyperparameters(self) -> dict[str, float | str]:
        """Return the hyperparameters in `config`."""
        return self.config.to_hyperparameters()

    def state_dict(self) -> StateDict:
        """Return a copy of the parameters, the buffers, the optimizer state and the random state."""
        return {
            "module": {name: to_array(tensor) for name, tensor in self.module.state_dict().items()},
            "optimizer": self.optimizer.state_dict(),
            "rng": self.rng.bit_generator.state,
            "step_count": self.step_count,
        }

    def load_state_dict(self, state: StateDict) -> None:
        """Restore the result of `state_dict`. The learner keeps its own device and `compute_dtype`."""
        for name, tensor in self.module.state_dict().items():
            load_tensor(tensor, state["module"][name])
        self.optimizer.load_state_dict(state["optimizer"])
        self.rng.bit_generator.state = state["rng"]
        self.step_count = state["step_count"]

    def add_module[ModuleT: nn.Module](self, name: str, module: ModuleT) -> ModuleT:
        """Register `module` for training and checkpointing, and return it."""
        self.module.add_module(name, module)
        return module

    def add_parameter(self, name: str, initial_values: np.ndarray) -> nn.Parameter:
        """Create a parameter, and register it for training and checkpointing."""
        parameter = nn.Parameter(self.to_tensor(initial_values))
        self.module.register_parameter(name, parameter)
        return parameter

    def add_buffer(self, name: str, values: np.ndarray) -> Tensor:
        """Create a constant tensor that is checkpointed, and that all ranks receive from rank 0."""
        buffer = self.to_tensor(values)
        self.module.register_buffer(name, buffer)
        return buffer

    def to_tensor(self, values: np.ndarray) -> Tensor:
        """Copy `values` to a contiguous float32 tensor on the learner's device."""
        return torch.from_numpy(np.array(values, np.float32, order="C")).to(self.device)

    @cached_property
    def _trained_parameters(self) -> list[Tensor]:
        return [parameter for parameter in self.module.parameters() if parameter.requires_grad]

    @cached_property
    def _rank_shares(self) -> list[list[Tensor]]:
        return divide_by_size(self._trained_parameters, self.problem.process_group.size)

    @cached_property
    def _thread_count(self) -> int:
        """The number of torch threads. It affects rounding, so it depends on sizes and never on timing."""
        settings = self.problem.settings
        parameter_count = sum(parameter.numel() for parameter in self.module.parameters())
        workload = parameter_count * (settings.batch or REFERENCE_BATCH_SIZE) // REFERENCE_BATCH_SIZE
        # `koopman_ros.training` sets this variable if it can limit OpenMP's spin-waiting.
        core_count = count_usable_cores() if "GOMP_SPINCOUNT" in os.environ else 1
        return settings.threads or max(1, min(core_count, workload // PARAMETERS_PER_THREAD))


@contextmanager
def isolate_torch_threads() -> Iterator[None]:
    """Set torch to one thread on entry, and restore the caller's thread count on exit."""
    previous_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)


def _supports_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))
