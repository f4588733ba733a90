"""NeuroMANCER's deep Koopman and neural state-space models, as `Node` graphs trained with its `Trainer`."""

from functools import partial

import torch
from neuromancer.callbacks import Callback
from neuromancer.constraint import variable
from neuromancer.loss import PenaltyLoss
from neuromancer.modules.blocks import MLP
from neuromancer.problem import Problem
from neuromancer.system import Node, System
from neuromancer.trainer import Trainer
from torch import nn

from entrants import torch_peer

ORDER = 64
HISTORY = 3
WIDTH = 128
BATCH_SIZE = 64
BATCHES_PER_EPOCH = 100
LEARNING_RATE = 5e-3
HORIZONS = {"koopman": 25, "neural": 12}


class ResidualNetwork(nn.Module):
    """The sum of a linear map and an MLP."""

    def __init__(self, input_size, output_size):
        super().__init__()
        self.linear = nn.Linear(input_size, output_size)
        self.mlp = MLP(input_size, output_size, linear_map=nn.Linear, nonlin=nn.SiLU, hsizes=[WIDTH, WIDTH])

    def forward(self, features):
        return self.linear(features) + self.mlp(features)


class LinearStep(nn.Module):
    """z' = A z + v, for the latent state z and the lifted input v."""

    def __init__(self):
        super().__init__()
        self.transition = nn.Linear(ORDER, ORDER, bias=False)
        self.transition.weight.data = 0.9 * torch.eye(ORDER)

    def forward(self, z, v):
        return self.transition(z) + v


class NeuralStep(nn.Module):
    """z' = z + 0.3 MLP(z, u), for the latent state z and the input u."""

    def __init__(self, input_count):
        super().__init__()
        self.mlp = MLP(
            ORDER + input_count, ORDER, linear_map=nn.Linear, nonlin=nn.SiLU, hsizes=[WIDTH, WIDTH]
        )

    def forward(self, z, u):
        return z + 0.3 * self.mlp(z, u)


class WindowSampler:
    """Yields an epoch of random batches, each by one gather. A DataLoader would use much of the budget."""

    def __init__(self, data, moments, horizon):
        states = torch.stack([torch_peer.to_tensor(episode.states) for episode in data.episodes])
        inputs = torch.stack([torch_peer.to_tensor(episode.inputs) for episode in data.episodes])
        self.states = (states - moments.state_mean) / moments.state_std
        self.inputs = (inputs - moments.input_mean) / moments.input_std
        self.offsets = torch.arange(HISTORY + horizon)

    def __iter__(self):
        episode_count, row_count, _ = self.states.shape
        for _ in range(BATCHES_PER_EPOCH):
            episode_indices = torch.randint(episode_count, (BATCH_SIZE, 1))
            row_indices = torch.randint(row_count - len(self.offsets) + 1, (BATCH_SIZE, 1)) + self.offsets
            states = self.states[episode_indices, row_indices]
            inputs = self.inputs[episode_indices, row_indices[:, :-1]]
            yield create_batch(states, inputs) | {"y": states[:, HISTORY - 1 :], "name": "train"}


class FinalModelCallback(Callback):
    """Keeps the final model, so validation takes no rows and no time from training."""

    def end_train(self, trainer, output):
        trainer.best_model = trainer.model.state_dict()


def build_problem(kind, moments):
    input_count = len(moments.input_mean)
    state_count = len(moments.state_mean)
    history_size = HISTORY * (state_count + input_count) - input_count
    nodes = [Node(ResidualNetwork(history_size, ORDER), ["past"], ["z"], name="encoder")]
    if kind == "koopman":
        nodes.append(Node(ResidualNetwork(input_count, ORDER), ["u"], ["v"], name="input_encoder"))
        step = Node(LinearStep(), ["z", "v"], ["z"], name="step")
    else:
        step = Node(NeuralStep(input_count), ["z", "u"], ["z"], name="step")
    nodes.append(System([step], name="dynamics", nstep_key="u"))
    nodes.append(Node(ResidualNetwork(ORDER, state_count), ["z"], ["forecast"], name="decoder"))
    squared_error = (variable("forecast") == variable("y")) ^ 2
    return Problem(nodes, PenaltyLoss([squared_error], []))


def create_batch(states, inputs):
    history = torch.cat([states[:, :HISTORY].flatten(1), inputs[:, : HISTORY - 1].flatten(1)], 1)
    return {"past": history[:, None], "u": inputs[:, HISTORY - 1 :]}


def import_dependencies():
    torch_peer.import_dependencies()


def train_model(kind, data, budget, seed, model_path):
    torch.manual_seed(seed)
    moments = torch_peer.compute_moments(data)
    problem = build_problem(kind, moments)
    Trainer(
        problem,
        WindowSampler(data, moments, HORIZONS[kind]),
        optimizer=torch_peer.create_timed_adam(problem, LEARNING_RATE, budget),
        callback=FinalModelCallback(),
        epochs=10**9,
        patience=10**9,
        eval_metric="mean_train_loss",
        clip=1.0,
    ).train()
    torch_peer.save_checkpoint(problem, moments, model_path)


def load_forecast(kind, model_path):
    problem, moments = torch_peer.load_checkpoint(partial(build_problem, kind), model_path)

    def forecast_batch(states, inputs):
        normalized_states = (states - moments.state_mean) / moments.state_std
        normalized_inputs = (inputs - moments.input_mean) / moments.input_std
        outputs = problem.step(create_batch(normalized_states, normalized_inputs))
        return outputs["forecast"][:, 1:] * moments.state_std + moments.state_mean

    return torch_peer.wrap_numpy_forecast(forecast_batch, HISTORY)
