"""The settings of the neural controller."""

from typing import Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat

from koopman_ros.io.settings import Settings
from koopman_ros.synthesis.settings import ControlSettings

TimeConstants = list[NonNegativeFloat]  # [samples], of the filter cascade of each signal


class PolicySettings(Settings):
    """The architecture of the policy, and its optimisation."""

    state_memory: TimeConstants = Field(default=[1, 4, 16])
    input_memory: TimeConstants = Field(default=[0, 0, 2])
    disturbance_memory: TimeConstants = Field(
        default=[2, 3, 4, 6, 8, 10, 12, 14, 16, 20, 25, 30, 40, 60, 100, 200]
    )
    mixtures: int = Field(default=24, ge=0, le=256)
    gates: int = Field(default=12, ge=0, le=256)  # 0 gives a linear law

    updates: int = Field(default=700, ge=1)  # gradient steps
    runs: int = Field(default=64, ge=1, le=512)  # the batch size
    window: int = Field(default=320, ge=1, le=2000)  # steps whose commands contribute to the gradient
    lookahead: int = Field(default=128, ge=0, le=2000)  # further steps that contribute only their cost
    optimiser: Literal["soap", "descent"] = "soap"
    learning_rate: PositiveFloat = 0.003
    sensor_noise: NonNegativeFloat = 0.01  # relative to each sensor's RMS under that disturbance


class NeuralSettings(ControlSettings):
    """The settings of the kind "neural"."""

    policy: PolicySettings = PolicySettings()
