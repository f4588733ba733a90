"""The comparison of a model's loss with those of the hold-last and linear baselines."""

MAX_LOSS_RATIO = 0.98  # a model beats a baseline if its loss is below this fraction of the baseline's


def describe_baseline_failure(kind: str, loss: float, linear_loss: float, hold_loss: float) -> str | None:
    """Return a sentence that names the baseline that the model does not beat, or None if it beats both.

    Args:
        kind: The model kind. A "linear" model is not compared with the linear baseline.
        loss: The model's loss.
        linear_loss: The linear baseline's loss on the same forecasts.
        hold_loss: The loss of holding the last value.
    """
    if not loss < MAX_LOSS_RATIO * hold_loss:
        return "This model is no better than holding the last value; log more, or more varied, data."
    if kind != "linear" and not loss < MAX_LOSS_RATIO * linear_loss:
        return "This model is no better than the linear baseline; kind 'linear' does as well on this data."
    return None
