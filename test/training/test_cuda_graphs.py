"""A step must give the same weights when it is replayed as a graph.

On the CPU the graph is a recording of the operators. Like a CUDA graph, it fixes their scalar arguments and
their input tensors, and it refuses transfers to and from the host. With a GPU, real graphs are tested too.
"""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from toy_problems import create_problem, take_steps
from toy_systems import create_dataset, simulate_duffing, simulate_varied_springs

from koopman_ros.training.koopman import learner as koopman_learner
from koopman_ros.training.koopman.attractors import Attractor
from koopman_ros.training.koopman.bilinear_learner import BilinearLearner
from koopman_ros.training.koopman.fixed_pole_learner import FixedPoleLearner
from koopman_ros.training.koopman.learner import KoopmanLearner
from koopman_ros.training.linear.symmetry import Reflection
from koopman_ros.training.networks import cuda_graphs, distillation
from koopman_ros.training.networks.distillation import DistillationSampler
from koopman_ros.training.neural import context
from koopman_ros.training.neural.learner import NeuralLearner

HOST_TRANSFER_OPERATORS = {"_local_scalar_dense", "nonzero", "masked_select", "lift_fresh", "equal"}
STEP_COUNT = 45  # includes an update of the eigenbases, and two replays with the long horizon


class OperatorRecording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert operator.overloadpacket.__name__ not in HOST_TRANSFER_OPERATORS
        result = operator(*args, **(kwargs or {}))
        self.calls.append((operator, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    def replay_calls(self, outputs):
        replacements = {}

        def replace_tensors(values):
            return tree_map_only(torch.Tensor, lambda tensor: replacements.get(id(tensor), tensor), values)

        for operator, args, kwargs, recorded_result in self.calls:
            result = operator(*replace_tensors(args), **replace_tensors(kwargs))
            replacements.update(zip(map(id, tree_leaves(recorded_result)), tree_leaves(result), strict=True))
        return replace_tensors(outputs)


class OperatorRecorder:
    def copy_argument(self, destination, source):
        destination.copy_(source)

    def run_and_capture(self, function):
        with OperatorRecording() as recording:
            result = function()
        return cuda_graphs.Capture(result, lambda: recording.replay_calls(result))


def create_student(learner_class, device, **config_fields):
    problem, config = create_problem(order=9, device=device)
    sampler = DistillationSampler(problem, config.arx_model.realize(None, True))
    return learner_class(problem, replace(config, noise=0.1, weight_decay=0.1, **config_fields), sampler)


def create_fixed_pole_learner(device):
    problem, config = create_problem(order=9, device=device, history=1)
    attractor = Attractor(**dict.fromkeys(Attractor._fields) | {"exponents": np.array([-0.05 + 0.2j])})
    return FixedPoleLearner(problem, config, DistillationSampler(problem), [attractor])


def create_context_learner(device):
    data = create_dataset(*simulate_varied_springs())
    problem, config = create_problem(data=data, max_history=20, kind="neural", device=device)
    return NeuralLearner(problem, config)


def create_symmetric_learner(device):
    data = create_dataset(*simulate_duffing(episodes=3, steps=100))
    problem, config = create_problem(data=data, kind="neural", continuous=True, window=2, device=device)
    normalizer = replace(problem.normalizer, drifting_indices=np.array([0]))
    symmetry = Reflection(np.arange(3), -np.ones(3))
    return NeuralLearner(replace(problem, normalizer=normalizer, symmetry=symmetry), config)


LEARNER_FACTORIES = {
    "koopman": lambda device: create_student(KoopmanLearner, device),
    "koopman in blocks": lambda device: create_student(KoopmanLearner, device, is_compute_limited=True),
    "bilinear": lambda device: create_student(BilinearLearner, device),
    "fixed poles": create_fixed_pole_learner,
    "context": create_context_learner,
    "symmetry": create_symmetric_learner,
}
REQUIRES_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="requires a CUDA device")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=REQUIRES_GPU)])
@pytest.mark.parametrize("learner_name", LEARNER_FACTORIES)
def test_replayed_steps_give_the_weights_of_eager_steps(monkeypatch, learner_name, device):
    monkeypatch.setattr(distillation, "MAX_CHUNK_ROW_COUNT", 800)  # so that the pool is replaced
    monkeypatch.setattr(koopman_learner, "SPARSE_TARGET_COUNT", 3)
    monkeypatch.setattr(context, "TRIAL_STEP_COUNT", 40)
    monkeypatch.setattr(context, "MIN_ERROR_RATIO", 0.0)

    def train_weights(create_recorder):
        monkeypatch.setattr(cuda_graphs, "create_recorder", create_recorder)
        learner = LEARNER_FACTORIES[learner_name](device)
        take_steps(learner, STEP_COUNT)
        return torch.nn.utils.parameters_to_vector(learner.module.parameters()).detach().cpu()

    replayed = train_weights(
        cuda_graphs.create_recorder if device == "cuda" else lambda _: OperatorRecorder()
    )
    eager = train_weights(lambda _: None)
    # A GPU sums some gradients in an arbitrary order, and training amplifies the rounding.
    assert (replayed - eager).norm() <= (0.05 * eager.norm() if device == "cuda" else 0)


def test_recording_refuses_a_function_that_reads_a_tensor_on_the_host():
    with pytest.raises(AssertionError):
        OperatorRecorder().run_and_capture(lambda: bool(torch.ones(1).isfinite()))
