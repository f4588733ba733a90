"""The node that serves a learned model in place of the robot."""

import time
from typing import Any

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat
from rclpy.publisher import Publisher
from rosgraph_msgs.msg import Clock

from koopman_ros.io.settings import Settings
from koopman_ros.messages.encoder import MessageTemplate
from koopman_ros.nodes.support.base_node import BaseNode, ParameterValues
from koopman_ros.nodes.support.diagnostics import OK, WARN, NodeStatus
from koopman_ros.nodes.support.qos import STREAM_QOS
from koopman_ros.nodes.support.runtime import run_node
from koopman_ros.nodes.support.subscriptions import ReceivedMessage, SubscriptionManager, import_message_class
from koopman_ros.serving.node_parameters import NameList, parse_assignments


class ModelPlantParameters(Settings):
    """The parameters of `model_plant_node`."""

    model: str  # a model file, or an MPC file for its model
    start: NameList = ()  # "PATTERN=VALUE"; by default each state's training mean
    mapping: NameList = ()  # "COLUMN=TOPIC.FIELD"
    noise: NonNegativeFloat = 0.0  # the standard deviation on every state
    seed: NonNegativeInt = 0
    real_time_factor: float = Field(1.0, gt=0, le=1000)
    lockstep: bool = False  # whether each step after the first command waits for a command
    timeout: PositiveFloat = 5.0  # [s] of that wait
    publish_clock: bool = True


class ModelPlantNode(BaseNode[ModelPlantParameters]):
    """Publishes a model's states, and takes its commands, on the topics of the robot that was logged."""

    def __init__(self, parameters: ParameterValues | None = None, **options: Any) -> None:
        from koopman_ros.control.loading import load_plant_model
        from koopman_ros.data.assignments import apply_assignments
        from koopman_ros.serving.model_plant import ModelPlant

        super().__init__("model_plant", ModelPlantParameters, parameters, **options)
        settings = self.settings
        model = load_plant_model(settings.model)
        state = apply_assignments(settings.start, model.state_names, model.normalizer.mean, "`start`")
        mapping = parse_assignments(settings.mapping, "mapping", "COLUMN=TOPIC.FIELD")
        self.plant = ModelPlant(model, state, mapping, settings.noise, settings.seed)
        self._dt_ns = round(model.dt * 1e9)
        self._stamp_ns = time.time_ns() // self._dt_ns * self._dt_ns
        self._sample_time = time.monotonic()
        self._has_command = False  # for the latest sample
        self._topic_publishers: dict[str, Publisher] = {
            topic: self.create_publisher(import_message_class(message_type), topic, STREAM_QOS)
            for topic, message_type in self.plant.topic_types.items()
        }
        self._clock_template = MessageTemplate("rosgraph_msgs/msg/Clock")
        self._clock_publisher = self.create_publisher(Clock, "/clock", 10) if settings.publish_clock else None
        SubscriptionManager(self, self._handle_commands).subscribe(
            self.plant.command_topic, self.plant.command_type
        )
        self.create_steady_timer(model.dt / settings.real_time_factor, self._step_plant)

    def get_status(self) -> NodeStatus:
        """Return the status, with a warning if a command was invalid."""
        values = {"rejected": self.plant.rejected_count}
        if self.plant.rejected_count:
            return NodeStatus(WARN, "ignoring commands that lack a finite value for every input", values)
        waiting_message = f"waiting for a command on {self.plant.command_topic}"
        return NodeStatus(OK, "running" if self.plant.is_running else waiting_message, values)

    def _handle_commands(self, batch: list[ReceivedMessage]) -> None:
        for message in batch:
            self.plant.receive_command(message.payload, self._stamp_ns)
        self._has_command = True

    def _step_plant(self) -> None:
        is_awaiting_command = self.settings.lockstep and self.plant.is_running and not self._has_command
        if is_awaiting_command and time.monotonic() - self._sample_time < self.settings.timeout:
            return
        payloads = self.plant.step(self._stamp_ns)
        self._stamp_ns += self._dt_ns
        self._sample_time = time.monotonic()
        self._has_command = False
        if self._clock_publisher:
            self._clock_publisher.publish(self._clock_template.pack(self._stamp_ns))
        for topic, payload in (payloads | self.plant.serialize_measurements(self._stamp_ns)).items():
            self._topic_publishers[topic].publish(payload)


def main() -> None:
    """Run `model_plant_node`."""
    run_node(ModelPlantNode)


if __name__ == "__main__":
    main()
