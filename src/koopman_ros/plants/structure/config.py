"""The building's settings. `config/structure.yaml` has their defaults and units."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, model_validator

from koopman_ros.io.settings import ORDERED_RANGE, Settings

MAX_DURATION = 3600.0  # [s] of one run
MAX_DELAY_SAMPLES = 100

PositiveRange = Annotated[tuple[PositiveFloat, PositiveFloat], ORDERED_RANGE]
Fraction = Annotated[float, Field(ge=0, le=1)]


class HysteresisConfig(Settings):
    """The parameters of each storey's Bouc-Wen model."""

    alpha: Fraction
    yield_drift: PositiveFloat
    rho: PositiveFloat
    mu: NonNegativeFloat
    sigma: float
    power: Annotated[float, Field(ge=1)]


class DamperConfig(Settings):
    """The mass damper on the roof. None selects Den Hartog's tuning."""

    mass: PositiveFloat
    stiffness: PositiveFloat | None
    damping: NonNegativeFloat | None


class ActuatorConfig(Settings):
    """The servo valve and the hydraulic ram of the active mass driver."""

    valve_gain: PositiveFloat
    valve_lag: PositiveFloat
    ram_area: PositiveFloat
    leakage: NonNegativeFloat
    volume: PositiveFloat
    bulk_modulus: PositiveFloat
    voltage_limit: PositiveFloat
    delay: NonNegativeFloat


class CostConfig(Settings):
    """The scale of each quantity in the quadratic cost. Its weight is 1 / scale²."""

    drift: PositiveFloat
    velocity: PositiveFloat
    stroke: PositiveFloat
    voltage: PositiveFloat


class NoiseConfig(Settings):
    """The standard deviations of the sensor noise."""

    position: NonNegativeFloat
    velocity: NonNegativeFloat
    force: NonNegativeFloat
    acceleration: NonNegativeFloat


class PulseConfig(Settings):
    """The probability and the parameter ranges of a near-fault velocity pulse."""

    share: Fraction
    peak: PositiveRange
    period: PositiveRange
    cycles: PositiveRange
    velocity_ratio: PositiveRange


class GroundMotionConfig(Settings):
    """The parameter ranges of synthetic ground motions."""

    peak: PositiveRange
    site_frequency: PositiveRange
    site_damping: PositiveRange
    frequency_drift: PositiveRange
    low_cut: PositiveRange
    high_cut: PositiveRange
    strong_duration: PositiveRange
    envelope_shape: Annotated[tuple[Annotated[float, Field(gt=1)], float], ORDERED_RANGE]
    time_steps: Annotated[list[Annotated[float, Field(ge=0.001, le=0.05)]], Field(min_length=1)]
    pulses: PulseConfig


class SweepConfig(Settings):
    """The duration and the excitation amplitude of the episodes."""

    duration: Annotated[float, Field(ge=0.1, le=MAX_DURATION)]
    voltage: PositiveRange


class StructureConfig(Settings):
    """The building, its roof device, its sensors, the control cost and the sweep."""

    storeys: Annotated[int, Field(ge=1, le=300)]
    mass: PositiveFloat | list[PositiveFloat]
    stiffness: PositiveFloat | list[PositiveFloat]
    stiffness_factor: PositiveFloat
    modal_damping: Annotated[list[Fraction], Field(min_length=1)]
    linear: bool
    device: Literal["bare", "tmd", "active"]
    dt: Annotated[float, Field(ge=1e-4, le=1)]
    integration_step: Annotated[float, Field(ge=1e-6)]
    hysteresis: HysteresisConfig
    damper: DamperConfig
    actuator: ActuatorConfig
    cost: CostConfig
    noise: NoiseConfig
    motions: GroundMotionConfig
    sweep: SweepConfig

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        for name, values in (("mass", self.mass), ("stiffness", self.stiffness)):
            if isinstance(values, list) and len(values) != self.storeys:
                raise ValueError(
                    f"'{name}' has {len(values)} values for {self.storeys} storeys; give one per storey"
                )
        if self.actuator.delay > MAX_DELAY_SAMPLES * self.dt:
            raise ValueError(
                f"actuator.delay is {self.actuator.delay:g}, which exceeds {MAX_DELAY_SAMPLES} samples; "
                "give it in seconds"
            )
        return self
