"""Training of the model kind "koopman": an encoder, linear latent dynamics and a decoder.

`learner` trains all three by gradient descent, and `dictionary` fits an encoder in closed form. `autonomous`
is the recipe for data without inputs.
"""

from koopman_ros.errors import require_module

require_module("torch", "train")
