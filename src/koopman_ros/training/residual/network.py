"""The members of a residual ensemble, as one batched torch module."""

from enum import Enum, auto
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from koopman_ros.training.networks.tensors import to_array
from koopman_ros.training.networks.trainable_mlp import ACTIVATIONS

MEMBER_COUNT = 5
MODE_COUNT = 16  # of each member
WIDTH = 32
ACTIVATION = "tanh"  # bounded, so that the base model dominates far from the training data
PRODUCT_SCALE = 0.2  # the bilinear products are unbounded, so they are learned more slowly


class Coupling(Enum):
    """How the base forecast drives the members' modes. It determines the class of the model."""

    NONE = auto()  # lifted-linear
    BILINEAR = auto()
    NONLINEAR = auto()


class MemberInputs(NamedTuple):
    """The features of a batch of windows for each member."""

    history: Tensor  # (members, batch, features)
    steps: Tensor  # (members, batch, 1 + horizon, features)
    inputs: Tensor  # (members, batch, horizon, features)


class BatchedLayer(nn.Module):
    """An affine map for each member: (members, rows, inputs) to (members, rows, outputs)."""

    def __init__(
        self, rng: np.random.Generator, input_count: int, output_count: int, gain: float = 1.0
    ) -> None:
        super().__init__()
        weight = rng.normal(
            0, gain / np.sqrt(3 * max(input_count, 1)), (MEMBER_COUNT, input_count, output_count)
        )
        self.weight = nn.Parameter(torch.tensor(weight, dtype=torch.float32))
        self.bias = nn.Parameter(torch.zeros(MEMBER_COUNT * output_count))  # a vector gets plain Adam

    def forward(self, x: Tensor) -> Tensor:
        """Apply each member's map to its own rows."""
        return torch.baddbmm(self.bias.view(MEMBER_COUNT, 1, -1), x, self.weight)

    @property
    def weights(self) -> np.ndarray:
        """A copy of the matrices, (members, inputs, outputs)."""
        return to_array(self.weight).astype(float)

    @property
    def biases(self) -> np.ndarray:
        """A copy of the biases, (members, outputs)."""
        return to_array(self.bias).reshape(MEMBER_COUNT, -1).astype(float)


class ResidualNetwork(nn.Module):
    """Each member computes a correction c to the base forecast from its own real modes w.

        w[0] = encoder(history features)
        w[k+1] = λ w[k] + sqrt(1 - λ) d[k]
        c[k] = decoder(s[k], w[k]) + w[k] C

    With step features s and input features v, the drive d[k] is, by the coupling:

        NONE        f(v[k])
        BILINEAR    f(v[k]) + gate(v[k]) * (s[k] P)
        NONLINEAR   f(v[k], s[k])

    f is bounded, and C is zero where the products are not, so c is bounded for any inputs and states.
    The recurrence in w is linear and stable in each case, so all steps are one matrix product. The slowest
    time constant is `horizon` steps, so that a longer forecast keeps w in the range of the training windows.

    Args:
        rng: Gives the initial weights.
        example: Features of the shapes that the network will read.
        state_count: The size of c.
        coupling: See above.
    """

    def __init__(
        self, rng: np.random.Generator, example: MemberInputs, state_count: int, coupling: Coupling
    ) -> None:
        super().__init__()
        history_size, step_size, input_size = (features.shape[-1] for features in example)
        self.coupling = coupling
        self.min_decay = 1 / example.inputs.shape[-2]
        initial_decays = np.geomspace(0.2 * self.min_decay, 1, MODE_COUNT)
        self.log_decays = nn.Parameter(
            torch.tensor(np.log(initial_decays), dtype=torch.float32).repeat(MEMBER_COUNT)
        )
        self.encoder_hidden = BatchedLayer(rng, history_size, WIDTH)
        self.encoder_output = BatchedLayer(rng, WIDTH, MODE_COUNT)
        self.input_hidden = BatchedLayer(
            rng, input_size + step_size * (coupling == Coupling.NONLINEAR), WIDTH
        )
        self.input_output = BatchedLayer(rng, WIDTH, MODE_COUNT)
        self.decoder_first = BatchedLayer(rng, step_size + MODE_COUNT, WIDTH)
        self.decoder_second = BatchedLayer(rng, WIDTH, WIDTH)
        self.decoder_output = BatchedLayer(rng, WIDTH, state_count, gain=0.1)
        self.decoder_linear = BatchedLayer(rng, MODE_COUNT, state_count, gain=0.05)
        if coupling == Coupling.BILINEAR:
            self.decoder_linear.requires_grad_(False).weight.zero_()
            self.gate = BatchedLayer(rng, WIDTH, MODE_COUNT, gain=0.0)
            self.projection = BatchedLayer(rng, step_size, MODE_COUNT)

    def forward(self, features: MemberInputs, steps: Tensor) -> Tensor:
        """Return the corrections, (members, batch, len(`steps`), states). Step 0 is the current row."""
        activate = ACTIVATIONS[ACTIVATION]
        _, batch_size, horizon, _ = features.inputs.shape
        decays = self.compute_decays()
        initial_modes = self.encoder_output(activate(self.encoder_hidden(features.history)))
        drive = self._compute_drive(features) * (1 - (-decays).exp()).sqrt()[:, None]
        impulses = torch.cat([initial_modes[:, :, None], drive.unflatten(1, (batch_size, horizon))], dim=2)
        lags = steps - torch.arange(1 + horizon, device=steps.device)[:, None]
        impulse_responses = (-decays[:, :, None, None] * lags.clamp(min=0)).exp() * (lags >= 0)
        modes = (impulses.permute(0, 3, 1, 2) @ impulse_responses).permute(0, 2, 3, 1).flatten(1, 2)
        step_features = features.steps[:, :, steps].flatten(1, 2)
        hidden = activate(self.decoder_first(torch.cat([step_features, modes], dim=2)))
        corrections = self.decoder_output(activate(self.decoder_second(hidden))) + self.decoder_linear(modes)
        return corrections.unflatten(1, (batch_size, len(steps)))

    def compute_decays(self) -> Tensor:
        """Return -log λ, (members, modes)."""
        return (self.min_decay + self.log_decays.exp()).view(MEMBER_COUNT, MODE_COUNT)

    def _compute_drive(self, features: MemberInputs) -> Tensor:
        """Return d, (members, batch * horizon, modes)."""
        hidden_inputs = features.inputs
        if self.coupling == Coupling.NONLINEAR:
            hidden_inputs = torch.cat([features.inputs, features.steps[:, :, :-1]], dim=3)
        hidden = ACTIVATIONS[ACTIVATION](self.input_hidden(hidden_inputs.flatten(1, 2)))
        drive = self.input_output(hidden)
        if self.coupling != Coupling.BILINEAR:
            return drive
        projections = self.projection(features.steps[:, :, :-1].flatten(1, 2))
        return torch.addcmul(drive, self.gate(hidden), projections, value=PRODUCT_SCALE)
