"""Serves a model whose inputs were unrolled from a JointTrajectory topic. That topic is also its plan."""

from collections import deque
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from koopman_ros.control.wiring import JOINT_STATE
from koopman_ros.data.channel_names import ChannelPath
from koopman_ros.data.joint_trajectory import (
    JointMeasurement,
    TrajectoryControllerModel,
    create_joint_columns,
    decode_trajectory,
)
from koopman_ros.data.plans import JOINT_TRAJECTORY_TYPE, pack_plan
from koopman_ros.data.resampling.config import ResamplingConfig
from koopman_ros.data.schema import SchemaLike
from koopman_ros.errors import KoopmanError
from koopman_ros.messages.decoder import MessageDecoder
from koopman_ros.messages.encoder import MessageTemplate

if TYPE_CHECKING:
    from koopman_ros.serving.forecaster import Forecaster

UNROLLED_TOPIC = "_unrolled"  # exists only inside the sampler
_MAX_PENDING_COUNT = 64


def find_trajectory_inputs(schema: SchemaLike, mapping: Mapping[str, str]) -> dict[str, ChannelPath]:
    """Return the topic and field of each input that is a joint's position in an unrolled trajectory."""
    config = ResamplingConfig.from_schema(schema)
    paths = config.resolve_fields(mapping)
    return {
        name: paths[name]
        for name in config.input_names
        if config.topics.get(paths[name].topic, {}).get("type") == JOINT_TRAJECTORY_TYPE
        and paths[name].field.startswith("positions.")
    }


def map_trajectory_inputs(inputs: Mapping[str, ChannelPath]) -> dict[str, str]:
    """Return the `mapping` with which a `Forecaster` takes the messages of `TrajectoryInputs`."""
    return {
        name: f"{UNROLLED_TOPIC}.position.{path.field.partition('.')[2]}" for name, path in inputs.items()
    }


class TrajectoryInputs:
    """Evaluates the trajectories at each joint state, as reading a bag does, and over the forecast horizon.

    Args:
        forecaster: Created with `map_trajectory_inputs(inputs)`.
        inputs: The result of `find_trajectory_inputs`.

    Attributes:
        topics: The JointTrajectory topics.
        warning: Why the latest trajectory was dropped, or "".
    """

    def __init__(self, forecaster: "Forecaster", inputs: Mapping[str, ChannelPath]) -> None:
        self.topics = {path.topic for path in inputs.values()}
        self.warning = ""
        self._forecaster = forecaster
        self._input_names = list(inputs)
        self._joint_names = [path.field.partition(".")[2] for path in inputs.values()]
        self._template = MessageTemplate(JOINT_STATE, [f"position.{name}" for name in self._joint_names])
        self._decoder = MessageDecoder(JOINT_STATE, None, create_joint_columns(self._joint_names))
        self._controller = TrajectoryControllerModel(self._joint_names)
        self._pending_trajectories: deque[tuple[bytes, int]] = deque(maxlen=_MAX_PENDING_COUNT)
        self._previous_state: JointMeasurement | None = None
        forecaster.sampler.topic_types[UNROLLED_TOPIC] = JOINT_STATE

    def add_message(self, topic: str, payload: bytes, received_ns: int) -> None:
        """Process a message of one of `topics` or of the sampler's topics, before the sampler gets it."""
        forecaster = self._forecaster
        if topic in self.topics:
            self._pending_trajectories.append((payload, received_ns))
            return
        state = (
            self._decode_state(payload, received_ns)
            if forecaster.sampler.topic_types[topic] == JOINT_STATE
            else None
        )
        if state is None:
            return
        while self._pending_trajectories:
            trajectory_payload, trajectory_received_ns = self._pending_trajectories.popleft()
            try:
                trajectory = decode_trajectory(trajectory_payload)
                self._controller.receive_trajectory(
                    trajectory, trajectory_received_ns, self._previous_state or state, state
                )
                self.warning = ""
            except KoopmanError as error:
                self.warning = f"ignoring a trajectory: {error}"
        self._previous_state = state

        dt_ns = forecaster.sampler.config.dt_ns
        # The plan starts at the newest row, which may precede the first trajectory.
        row_ns = state.stamp_ns // dt_ns * dt_ns
        times_ns = np.append(state.stamp_ns, row_ns + dt_ns * np.arange(forecaster.steps + 1))
        commands = self._controller.sample(times_ns, self._joint_names)[:, 0]
        if np.isfinite(commands[0]).all():
            forecaster.sampler.add_message(
                UNROLLED_TOPIC, self._template.pack(state.stamp_ns, commands[0]), received_ns
            )
            plan = np.where(np.isnan(commands[1:]), commands[0], commands[1:])
            forecaster.add_plan(pack_plan(self._input_names, forecaster.model.dt, row_ns, plan))

    def _decode_state(self, payload: bytes, received_ns: int) -> JointMeasurement | None:
        """Return the measurement in a JointState, or None if it lacks a joint."""
        stamps_ns = np.zeros(1, np.int64)
        values = np.full((1, len(self._decoder.columns)), np.nan)
        self._decoder.decode_payloads(
            np.frombuffer(payload, np.uint8), np.array([[0, len(payload), 0]]), stamps_ns, values
        )
        if np.isnan(values[0, : len(self._joint_names)]).any():
            return None
        return JointMeasurement(int(stamps_ns[0]) or received_ns, received_ns, values[0])
