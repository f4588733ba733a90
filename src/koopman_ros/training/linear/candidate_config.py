"""The hyperparameters of one candidate model."""

from dataclasses import dataclass

from koopman_ros.training.linear.arx import ArxModel


@dataclass(frozen=True)
class CandidateConfig:
    """The initialization, architecture and regularization of one candidate.

    Attributes:
        arx_model: The least-squares model that initializes the candidate and sets its history length.
        order: The latent size.
        width: The size of each hidden layer.
        depth: The number of hidden layers.
        noise: The standard deviation of the noise on the encoder's inputs, in normalized units.
        weight_decay: The decoupled weight decay of the optimizer.
        activation: The activation function of the hidden layers.
        selection_penalty: The factor on the validation loss in model selection.
        is_compute_limited: Whether time, and not data, limits the accuracy. The optimizer then takes larger
            steps, with Nesterov momentum.
    """

    arx_model: ArxModel
    order: int
    width: int
    depth: int
    noise: float = 0.0
    weight_decay: float = 0.0
    activation: str = "silu"
    selection_penalty: float = 1.0
    is_compute_limited: bool = False

    def to_hyperparameters(self) -> dict[str, float | str]:
        """Return the values that a model file stores among its settings."""
        return {
            "order": self.order,
            "width": self.width,
            "depth": self.depth,
            "noise": self.noise,
            "weight_decay": self.weight_decay,
            "activation": self.activation,
        }
