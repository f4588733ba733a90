"""The channels, the logging experiment and the default control task of each textbook plant."""

from dataclasses import dataclass, field

import numpy as np

from koopman_ros.plants.textbook.equations import GRAVITY, Equations
from koopman_ros.type_aliases import JsonObject


@dataclass(frozen=True)
class TextbookDefinition:
    """A plant and its experiment: u = trim + K (set point - x) + a staircase of uniform draws.

    Attributes:
        equations: The equations of motion.
        dt: The sampling period [s].
        channels: The name of each state.
        row_count: The default number of samples in an episode.
        episode_count: The number of episodes that `train-controller` logs.
        initial_range: The largest magnitude of each initial state.
        actuators: The name of each input.
        command_field: The JointState field of the inputs.
        excitation_range: The lower and the upper bound of the staircase, for each input.
        hold_rows: The width of the staircase's steps [samples].
        set_point_range: The largest magnitude of each state's set point. Empty for an open-loop experiment.
        feedback_gain: K, (inputs, states). Empty selects the LQR gain at the origin, for identity weights.
        trim: The value of every input that holds the plant at the origin.
        task: The default settings of `train_controller`.
    """

    equations: Equations
    dt: float
    channels: tuple[str, ...]
    row_count: int
    episode_count: int
    initial_range: tuple[float, ...]
    actuators: tuple[str, ...] = ()
    command_field: str = "effort"
    excitation_range: tuple[tuple[float, float], ...] = ()
    hold_rows: int = 1
    set_point_range: tuple[float, ...] = ()
    feedback_gain: tuple[tuple[float, ...], ...] = ()
    trim: float = 0.0
    task: JsonObject = field(default_factory=dict)


def _name_joint_channels(*joints: str) -> tuple[str, ...]:
    return tuple(f"joint_states.{name}.{joint}" for name in ("position", "velocity") for joint in joints)


def _create_task(reference: dict[str, float], velocity_weight: float, input_weight: float) -> JsonObject:
    """Return a task with a unit weight on every position."""
    weights = {"*.position.*": 1.0, "joint_states.velocity.*": velocity_weight, "command.*": input_weight}
    return {"reference": reference, "weights": weights}


_OSCILLATOR_CHANNELS = _name_joint_channels("x")

DEFINITIONS = {
    "duffing": TextbookDefinition(Equations.DUFFING, 0.05, _OSCILLATOR_CHANNELS, 200, 80, (2, 2)),
    "van_der_pol": TextbookDefinition(Equations.VAN_DER_POL, 0.05, _OSCILLATOR_CHANNELS, 400, 80, (3, 3)),
    "free_pendulum": TextbookDefinition(Equations.FREE_PENDULUM, 0.05, _OSCILLATOR_CHANNELS, 400, 80, (3, 0)),
    "pendulum": TextbookDefinition(
        Equations.PENDULUM,
        dt=0.02,
        channels=_name_joint_channels("pivot"),
        row_count=200,
        episode_count=100,
        initial_range=(np.pi, 2),
        actuators=("pivot",),
        excitation_range=((-6, 6),),
        hold_rows=5,
        task=_create_task({"joint_states.position.pivot": np.pi}, 0.01, 0.01),
    ),
    "cart_pole": TextbookDefinition(
        Equations.CART_POLE,
        dt=0.02,
        channels=_name_joint_channels("cart", "pole"),
        row_count=500,
        episode_count=30,
        initial_range=(0, 0, 0, 0),
        actuators=("cart",),
        excitation_range=((-2, 2),),
        set_point_range=(1, 0, 0, 0),
        task=_create_task({"joint_states.position.cart": 0.0}, 0.01, 0.01),
    ),
    "quadrotor": TextbookDefinition(
        Equations.QUADROTOR,
        dt=0.02,
        channels=_name_joint_channels("y", "z", "roll"),
        row_count=500,
        episode_count=30,
        initial_range=(0, 0, 0, 0, 0, 0),
        actuators=("left", "right"),
        excitation_range=((-0.5, 0.5), (-0.5, 0.5)),
        set_point_range=(1, 1, 0, 0, 0, 0),
        trim=GRAVITY / 2,
        task=_create_task({"joint_states.position.y": 0.0, "joint_states.position.z": 0.0}, 0.01, 0.01),
    ),
    "two_link_arm": TextbookDefinition(
        Equations.TWO_LINK_ARM,
        dt=0.02,
        channels=_name_joint_channels("shoulder", "elbow"),
        row_count=500,
        episode_count=30,
        initial_range=(0, 0, 0, 0),
        actuators=("shoulder", "elbow"),
        excitation_range=((-2, 2), (-2, 2)),
        set_point_range=(1.5, 1.5, 0, 0),
        feedback_gain=((30, 0, 5, 0), (0, 15, 0, 1.5)),
        task=_create_task({"joint_states.position.*": 0.0}, 0.001, 0.0001),
    ),
    "differential_drive": TextbookDefinition(
        Equations.DIFFERENTIAL_DRIVE,
        dt=0.05,
        channels=(
            "pose.position.x",
            "pose.position.y",
            "pose.position.heading",
            "joint_states.velocity.forward",
            "joint_states.velocity.turn",
        ),
        row_count=1200,
        episode_count=12,
        initial_range=(0, 0, np.pi, 0, 0),
        actuators=("forward", "turn"),
        command_field="velocity",
        excitation_range=((-0.3, 1), (-1.5, 1.5)),
        hold_rows=20,
        task=_create_task({"pose.position.*": 0.0}, 0.01, 0.05),
    ),
}
