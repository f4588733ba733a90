"""The batches of a Koopman learner: forecasts, of which only some steps are decoded."""

from dataclasses import dataclass
from typing import NamedTuple, Self

from torch import Tensor


class BatchShape(NamedTuple):
    """The size of a batch."""

    horizon: int
    forecast_count: int
    target_count: int  # the steps of each forecast that are decoded

    def scale_to_horizon(self, horizon: int) -> Self:
        """Return a shape of about the same cost for `horizon`, with at least four forecasts."""
        forecast_count = max(4, self.forecast_count * self.horizon // horizon)
        return type(self)(horizon, forecast_count, self.target_count * horizon // self.horizon)

    @property
    def target_spacing(self) -> int:
        """The steps between evenly spaced targets."""
        return max(1, self.horizon // self.target_count)


@dataclass(frozen=True)
class ForecastBatch:
    """Forecasts that start in the sampler's rows."""

    horizon: int  # a multiple of `stride`
    stride: int  # z is computed at every `stride`-th step of a forecast, which includes its targets
    start_indices: Tensor  # (forecasts,) row indices
    target_steps: Tensor  # (forecasts, targets) from 1 to `horizon`
    auxiliary_count: int  # the first forecasts, which also provide the reconstruction and linearity losses
    encoder_noise: Tensor | None  # (forecasts + auxiliary_count, features)
