"""A learned model as a plant that exchanges the messages of the logged robot."""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress

import numpy as np

from koopman_ros.control.wiring import MessageField, Wiring
from koopman_ros.data.channel_names import ChannelPath
from koopman_ros.data.plans import JOINT_TRAJECTORY_TYPE, PlanBuffer
from koopman_ros.data.resampling.config import ResamplingConfig
from koopman_ros.errors import KoopmanError, format_names
from koopman_ros.messages.decoder import MessageDecoder
from koopman_ros.messages.encoder import MessageTemplate
from koopman_ros.models.model import Model
from koopman_ros.models.simulator import ModelSimulator
from koopman_ros.synthesis.output_wiring import get_logged_output_topic


class ModelPlant:
    """Simulates `model`. The state is held until the first command, so that an unstable plant does not fall.

    Measured disturbances stay at their training mean, and fields that the model lacks are zero.

    Args:
        model: The model.
        initial_state: (states,).
        mapping: {channel: "TOPIC.FIELD"}, for channels that use another field than in the logs.
        noise_std: The standard deviation of the sensor noise, in each state's unit.
        seed: The seed of the noise.

    Attributes:
        topic_types: The message type of each published topic.
        command_topic: The topic on which the robot takes commands.
        command_type: Its message type.
        is_running: Whether a command has been received.
        rejected_count: The number of invalid commands.

    Raises:
        KoopmanError: If a channel is not a field of a topic, or the commands are not on exactly one topic.
    """

    def __init__(
        self, model: Model, initial_state: np.ndarray, mapping: Mapping[str, str], noise_std: float, seed: int
    ) -> None:
        self._resampling = ResamplingConfig.from_schema(model)
        self._resampling.resolve_fields(mapping)
        wiring = Wiring(model.schema, low=[], high=[], idle_command=[])
        fields = [wiring.get_message_field(name, mapping) for name in model.state_names + model.input_names]
        command_fields = [wiring.get_message_field(name, mapping) for name in wiring.input_names]
        command_topics = {field.topic for field in command_fields}
        if len(command_topics) != 1:
            raise KoopmanError(
                f"the model's commands are on {format_names(sorted(command_topics)) or 'no topic'}; "
                "a plant needs a model whose inputs are the fields of one topic"
            )
        self.command_topic = get_logged_output_topic(wiring)
        self.command_type = command_fields[0].message_type
        self.is_running = False
        self.rejected_count = 0
        self._inputs = model.normalizer.input_mean.copy()
        self._command = self._inputs[: len(command_fields)]
        self._simulator = ModelSimulator(
            model, np.tile(initial_state, (model.history, 1)), np.tile(self._inputs, (model.history - 1, 1))
        )
        self._noise_std = noise_std
        self._rng = np.random.default_rng(seed)
        self._create_templates(fields)
        # A plant that takes commands on another topic reports the applied ones on the logged topic.
        self._logged_command_topic = command_fields[0].topic
        if self._logged_command_topic == self.command_topic:
            del self._templates[self.command_topic]
        self.topic_types = {topic: template.msgtype for topic, template in self._templates.items()}

        columns = {field.path: index for index, field in enumerate(command_fields)}
        self._decoder = MessageDecoder(self.command_type, command_fields[0].definition, columns)
        joint_paths = {path: ChannelPath("", path.replace("positions.", "position.", 1)) for path in columns}
        self._trajectories = PlanBuffer(joint_paths, model.dt)

    def receive_command(self, payload: bytes, stamp_ns: int) -> None:
        """Take a serialized command, which arrived during the sample at `stamp_ns`."""
        if self.command_type == JOINT_TRAJECTORY_TYPE:
            self._trajectories.add_plan(payload, stamp_ns)
            self.is_running = True
            return
        values = np.full((1, len(self._command)), np.nan)
        spans = np.array([[0, len(payload), 0]])
        self._decoder.decode_payloads(np.frombuffer(payload, np.uint8), spans, np.zeros(1, np.int64), values)
        if np.isfinite(values).all():
            self._command[:] = values[0]
            self.is_running = True
        else:
            self.rejected_count += 1

    def serialize_measurements(self, stamp_ns: int) -> dict[str, bytes]:
        """Return the payload of each sensor topic."""
        states = self._simulator.states[-1:]
        states = self._resampling.wrap_states(states + self._rng.normal(0, self._noise_std, states.shape))
        topics = [topic for topic in self._templates if topic != self._logged_command_topic]
        return self._serialize_topics(topics, stamp_ns, states[0])

    def step(self, stamp_ns: int) -> dict[str, bytes]:
        """Apply the command from `stamp_ns` on for one sample, and return its report, if the robot has one.

        Raises:
            KoopmanError: If the model diverges.
        """
        with suppress(KoopmanError):  # without a trajectory that covers this sample, the command is held
            self._command[:] = self._trajectories.sample_inputs(stamp_ns, 1, self._command)[0]
        topics = [topic for topic in self._templates if topic == self._logged_command_topic]
        report = self._serialize_topics(topics, stamp_ns, self._simulator.states[-1])
        if self.is_running:
            self._simulator.step(self._inputs)
        if not np.isfinite(self._simulator.states).all():
            raise KoopmanError(
                "the model has diverged; the commands took it far outside the logged conditions"
            )
        return report

    def _create_templates(self, fields: list[MessageField]) -> None:
        self._columns: dict[str, list[int]] = defaultdict(list)
        for column, field in enumerate(fields):
            self._columns[field.topic].append(column)
        self._templates = {}
        for topic, columns in self._columns.items():
            first = fields[columns[0]]
            paths = (
                []
                if first.message_type == JOINT_TRAJECTORY_TYPE
                else [fields[column].path for column in columns]
            )
            self._templates[topic] = MessageTemplate(first.message_type, paths, None, first.definition)

    def _serialize_topics(self, topics: list[str], stamp_ns: int, states: np.ndarray) -> dict[str, bytes]:
        values = np.concatenate([states, self._inputs])
        return {
            topic: self._templates[topic].pack(stamp_ns, values[self._columns[topic]]) for topic in topics
        }
