"""The settings of the mass-spring-damper chain. `config/msd.yaml` has their defaults and units."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from koopman_ros.io.settings import Settings

MAX_VALUE_COUNT = 250_000_000  # in the result of one run: 2 GB


class SweepConfig(Settings):
    """The duration and the excitation signals of the episodes."""

    duration: Annotated[float, Field(gt=0)]
    signals: Annotated[list[Literal["staircase", "multisine", "chirp"]], Field(min_length=1)]
    amplitude: NonNegativeFloat
    heights: tuple[int, int]
    widths: tuple[PositiveInt, Annotated[int, Field(le=1000)]]
    band: tuple[PositiveFloat, PositiveFloat]

    @model_validator(mode="after")
    def _check_ranges(self) -> Self:
        if (
            self.heights[0] >= self.heights[1]
            or self.widths[0] > self.widths[1]
            or self.band[0] > self.band[1]
        ):
            raise ValueError("give 'heights', 'widths' and 'band' as [low, high], with two different heights")
        return self


class MsdConfig(Settings):
    """The physical constants, the sampling and the sweep of the chain."""

    masses: Annotated[int, Field(ge=1, le=100_000)]
    mass: PositiveFloat
    k1: NonNegativeFloat
    k2: NonNegativeFloat
    b1: NonNegativeFloat
    b2: NonNegativeFloat
    disturbance: float
    noise: NonNegativeFloat
    dt: PositiveFloat
    substeps: Annotated[int, Field(ge=1, le=100_000)]
    sweep: SweepConfig

    @property
    def sample_count(self) -> int:
        """The number of samples in one episode."""
        return max(round(self.sweep.duration / self.dt), 1)

    @model_validator(mode="after")
    def _check_sweep_limits(self) -> Self:
        max_frequency = self.sweep.band[1]
        if max_frequency * self.dt > 0.5 and set(self.sweep.signals) != {"staircase"}:
            raise ValueError(
                f"sweep.band ends at {max_frequency:g} Hz, above the Nyquist frequency; "
                f"keep it below {0.5 / self.dt:g} Hz"
            )
        value_count = self.sample_count * 2 * self.masses
        if value_count > MAX_VALUE_COUNT:
            raise ValueError(
                f"an episode would have {value_count:,} values, above the limit of {MAX_VALUE_COUNT:,}; "
                "shorten sweep.duration"
            )
        return self
