"""Training of the model kind "neural": a nonlinear state-space model.

`candidates` chooses between wide networks (`learner`, stochastic gradient descent) and compact ones
(`gauss_newton`, `ensemble`).
"""

from koopman_ros.errors import require_module

require_module("torch", "train")
