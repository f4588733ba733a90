"""Steps a model one sample at a time, as the plant of a closed loop."""

import numpy as np

from koopman_ros.models.parts import ModelParts


class ModelSimulator:
    """Produces the same states as one long forecast, for inputs that become known one at a time.

    Args:
        model: The model.
        states: The last `model.history` samples, (history, states).
        inputs: The inputs between them, (history - 1, inputs).

    Attributes:
        states: The last `model.history` samples. The last row is the current state. After a divergence they
            are not finite.
    """

    def __init__(self, model: ModelParts, states: np.ndarray, inputs: np.ndarray) -> None:
        self.states = np.array(states, float)
        self._model = model
        self._inputs = np.vstack([np.zeros(inputs.shape[1]), inputs])  # each acted before its row of `states`
        self._encode_history()

    def _encode_history(self) -> None:
        model = self._model
        history = model.normalizer.normalize_history(self.states, self._inputs[1:])
        self._latent = model.dynamics.encode(history[None].astype(model.dynamics.dtype))
        self._anchor = model.normalizer.compute_anchor(self.states[-1])
        self._step_count = 0

    def step(self, inputs: np.ndarray) -> None:
        """Advance by one sample, under `inputs` (inputs,)."""
        model = self._model
        self._inputs[:-1] = self._inputs[1:]
        self._inputs[-1] = inputs
        self.states[:-1] = self.states[1:]
        with np.errstate(all="ignore"):
            normalized_inputs = model.normalizer.normalize_inputs(self._inputs).astype(model.dynamics.dtype)
            self._latent = model.dynamics.rollout(self._latent, normalized_inputs[None])[:, 0]
            decoded = model.dynamics.decode(self._latent)[0]
            self.states[-1] = self._anchor.sign * (decoded * model.normalizer.scale + self._anchor.origin)
            self._step_count += 1
            if self._step_count == model.relift_steps:
                self._encode_history()
