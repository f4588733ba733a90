"""Loss functions."""

from torch import Tensor


def compute_robust_loss(squared_errors: Tensor, threshold: float) -> Tensor:
    """Compute a pseudo-Huber loss that is relative to the mean squared error.

    The loss is the mean of 2 sqrt((1 + t) (e / m + t)), for `squared_errors` e with mean m and `threshold` t.
    Its slope at e = m equals that of e / m. Above e = t m it grows like the absolute error, so that rare
    large errors, such as a foot contact that is one step early, do not dominate the gradient.
    """
    mean = squared_errors.mean().detach() + 1e-30
    return 2 * (1 + threshold) ** 0.5 * (squared_errors / mean + threshold).sqrt().mean()
