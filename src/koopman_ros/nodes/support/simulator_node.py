"""The base class of the nodes that simulate a plant."""

import time
from dataclasses import replace
from typing import Any, ClassVar, Literal, NamedTuple

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat
from rclpy.publisher import Publisher
from rclpy.serialization import deserialize_message
from rclpy.timer import Timer
from rosgraph_msgs.msg import Clock
from sensor_msgs.msg import JointState
from trajectory_msgs.msg import JointTrajectory

from koopman_ros.errors import format_names
from koopman_ros.io.settings import Settings
from koopman_ros.messages.encoder import MessageTemplate
from koopman_ros.nodes.support.base_node import BaseNode, ParameterValues
from koopman_ros.nodes.support.diagnostics import OK, WARN, NodeStatus
from koopman_ros.nodes.support.qos import EPISODE_QOS, STREAM_QOS
from koopman_ros.nodes.support.runtime import INTERRUPTED_DELIVERY_TIMEOUT, wait_for_delivery
from koopman_ros.nodes.support.stamps import to_nanoseconds
from koopman_ros.nodes.support.subscriptions import ReceivedMessage, SubscriptionManager, import_message_class
from koopman_ros.plants import PLANTS, Scenario
from koopman_ros.plants.episode import EPISODE_SPACING_NS, EpisodeRunner, check_episode_range
from koopman_ros.plants.messages import JOINT_STATE_TYPE, create_plan_template, get_recorded_topics
from koopman_ros.serving.discovery_monitor import DiscoveryMonitor
from koopman_ros.serving.heartbeats import HEARTBEAT_TOPIC, RESTART_DETECTION_TIMEOUT, Restart
from koopman_ros.serving.setpoint_merging import merge_setpoint

WATCHDOG_PERIOD = 0.05  # [s]
MIN_STEP_PERIOD = 5e-5  # [s] of steady time
MIN_EPISODE_GAP_NS = 2 * 10**9  # of simulation time


class SimulatorParameters(Settings):
    """The parameters of every plant node."""

    config: str | None = None
    seed: NonNegativeInt = 0
    episodes: NonNegativeInt = 0  # 0: one endless episode, restarted after a fault
    first_episode: NonNegativeInt = 0
    duration: NonNegativeFloat = 0.0  # [s]; 0: the scenario's duration
    real_time_factor: float = Field(1.0, ge=0, le=1e6)  # 0: unthrottled
    lockstep: bool = False  # always enabled above real time
    driver: Literal["internal", "topic"] = "internal"
    subscribers: NonNegativeInt = 0
    timeout: PositiveFloat = 5.0  # [s]
    plan_steps: int = Field(100, ge=1, le=2000)
    publish_clock: bool = True


class _EpisodeStart(NamedTuple):
    """An episode index and a stamp that are both unused. It is also the progress in the heartbeat."""

    episode_index: int
    min_start_ns: int


class SimulatorNode[SettingsT: SimulatorParameters](BaseNode[SettingsT]):
    """Simulates a registered plant, and publishes its measurements, commands, episodes and clock.

    It publishes a sample, and steps once the sample period has elapsed and, in lockstep, the setpoint has
    arrived. No callback blocks, so it can share an executor.

    Attributes:
        plant_name: The plant's name in `PLANTS`.
        plant_config: The plant's settings.
        episode: The current episode.
        required_subscriber_count: The subscribers of `primary_topic` to wait for before the first episode.
        missed_count: The number of samples whose setpoint did not arrive in time.
        rejected_count: The number of invalid setpoints.
    """

    checksum_excluded_parameters: ClassVar[tuple[str, ...]] = (
        "real_time_factor",
        "lockstep",
        "subscribers",
        "timeout",
        "plan_steps",
    )

    def __init__(
        self,
        node_name: str,
        settings_class: type[SettingsT],
        parameters: ParameterValues | None = None,
        **options: Any,
    ) -> None:
        super().__init__(node_name, settings_class, parameters, **options)
        self._default_node_name = node_name
        settings = self.settings
        check_episode_range(settings.first_episode, settings.episodes)
        self.plant_name = self.get_plant_name()
        self.plant_config = PLANTS[self.plant_name].load_config(settings.config)
        self._next_start = _EpisodeStart(settings.first_episode, min_start_ns=0)
        self.episode = self._create_episode(self._next_start)
        self.required_subscriber_count = settings.subscribers
        self.missed_count = 0
        self.rejected_count = 0
        self._reported_missed_count = 0
        self._reported_rejected_count = 0
        self._missed_count_at_episode_start = 0

        self._has_internal_driver = settings.driver == "internal"
        is_above_real_time = not 0 < settings.real_time_factor <= 1
        self._is_lockstep = not self._has_internal_driver and (settings.lockstep or is_above_real_time)
        self._is_episode_running = False
        self._has_setpoint = False  # for the latest sample
        self._has_period_elapsed = False  # since the latest sample
        self._wait_start_time = time.monotonic()  # of the latest sample, or of the node's start
        self._discovery_monitor = DiscoveryMonitor()
        self._step_timer: Timer | None = None
        self._setpoint = self.episode.plant.get_idle_setpoint()
        self._create_endpoints()
        self.create_steady_timer(WATCHDOG_PERIOD, self._run_watchdog)

    @property
    def primary_topic(self) -> str:
        """The plant's first measurement topic."""
        return next(iter(self.episode.plant.topics))

    def get_plant_name(self) -> str:
        """Return the name in `PLANTS` of the plant to simulate: by default the node's, before remapping."""
        return self._default_node_name

    def create_scenario(self, episode_index: int) -> Scenario:
        """Create the plant and the driver of one episode."""
        return PLANTS[self.plant_name].create_scenario(self.plant_config, self.settings.seed, episode_index)

    def get_status(self) -> NodeStatus:
        """Return the status, with a warning if a setpoint was missed or rejected since the last call."""
        values = {"episode": self.episode.index, "missed": self.missed_count, "rejected": self.rejected_count}
        has_missed = self.missed_count > self._reported_missed_count
        has_rejected = self.rejected_count > self._reported_rejected_count
        self._reported_missed_count = self.missed_count
        self._reported_rejected_count = self.rejected_count
        if not (self._is_episode_running or self.is_finished):
            node_names = self._find_blocking_nodes()
            if node_names:
                message = f"the sweep waits for {format_names(node_names)} to be restarted"
                return NodeStatus(WARN, message, values)
            return NodeStatus(OK, "waiting for subscribers", values)
        if has_rejected:
            field = self.episode.plant.command_field
            message = f"ignoring setpoints: each needs a finite {field} for known joints"
            return NodeStatus(WARN, message, values)
        if has_missed:
            return NodeStatus(WARN, "setpoints are late or missing; holding the last one", values)
        return NodeStatus(OK, "running", values)

    def handle_restart(self, restart: Restart) -> None:
        """End the current episode with a fault, and wait for the restarted node's subscriptions."""
        self._discovery_monitor = DiscoveryMonitor()
        if self._is_episode_running:
            self._end_episode(fault=str(restart), gap_s=round(restart.downtime, 2))
            self.is_finished |= self._is_past_sweep(self._next_start.episode_index)

    def close(self) -> None:
        """End the current episode, and wait until its last messages are delivered."""
        if self._is_episode_running:
            self._end_episode()
        self.episode.plant.close()
        timeout = self.settings.timeout if self.is_finished else INTERRUPTED_DELIVERY_TIMEOUT
        wait_for_delivery(self._topic_publishers.values(), timeout)

    def _create_endpoints(self) -> None:
        plant = self.episode.plant
        publishers: dict[str, Publisher] = {}
        for topic, msgtype in get_recorded_topics(plant).items():
            qos = EPISODE_QOS if topic == "episode" else STREAM_QOS
            publishers[topic] = self.create_publisher(import_message_class(msgtype), topic, qos)
        self._clock_template = MessageTemplate("rosgraph_msgs/msg/Clock")
        if self.settings.publish_clock:
            publishers["/clock"] = self.create_publisher(Clock, "/clock", 10)
        if self._has_internal_driver:
            self._plan_template = create_plan_template(
                plant.actuators, plant.command_field, self.settings.plan_steps, plant.dt
            )
            publishers["plan"] = self.create_publisher(JointTrajectory, "plan", STREAM_QOS)
        else:
            SubscriptionManager(self, self._handle_setpoints).subscribe("setpoint", JOINT_STATE_TYPE)
        self._topic_publishers = publishers

    def _create_episode(self, start: _EpisodeStart) -> EpisodeRunner:
        settings = self.settings
        scenario = self.create_scenario(start.episode_index)
        if settings.duration:
            scenario = replace(scenario, steps=max(1, round(settings.duration / scenario.plant.dt)))
        return EpisodeRunner(
            self.plant_name,
            scenario,
            settings.seed,
            start.episode_index,
            is_endless=not (settings.episodes or settings.duration),
            min_start_ns=start.min_start_ns,
        )

    def _run_watchdog(self) -> None:
        """Step when a lockstep setpoint times out, and start an episode once the other nodes are ready."""
        if self._is_episode_running:
            has_timed_out = time.monotonic() - self._wait_start_time > self.settings.timeout
            if self._is_lockstep and not self._has_setpoint and has_timed_out:
                self._step_plant()
        elif not self.is_finished and self._is_graph_ready() and not self._find_blocking_nodes():
            factor = self.settings.real_time_factor
            if (factor or self._has_internal_driver) and self._step_timer is None:
                period = max(self.episode.plant.dt / factor if factor else 0, MIN_STEP_PERIOD)
                self._step_timer = self.create_steady_timer(period, self._handle_step_timer)
            self._start_episode()

    def _find_blocking_nodes(self) -> list[str]:
        """Return the unresponsive drivers and loggers, without which a sweep starts no episode."""
        return self.heartbeat_table.find_unresponsive_nodes() if self.settings.episodes else []

    def _is_past_sweep(self, episode_index: int) -> bool:
        return 0 < self.settings.episodes <= episode_index - self.settings.first_episode

    def _is_graph_ready(self) -> bool:
        """Return whether discovery has settled, with the required subscribers and setpoint publisher."""
        peer_count = len(self.heartbeat_table.receive_times)
        has_peers = self.count_publishers(self.resolve_topic_name(HEARTBEAT_TOPIC)) > 1
        elapsed = time.monotonic() - self._wait_start_time
        if has_peers and not peer_count and elapsed < RESTART_DETECTION_TIMEOUT:
            return False  # their first heartbeat may hold this node's progress

        subscriber_counts = {
            topic: publisher.get_subscription_count() for topic, publisher in self._topic_publishers.items()
        }
        driver_count = self.count_publishers(self.resolve_topic_name("setpoint"))
        if not self._discovery_monitor.has_settled([*subscriber_counts.values(), driver_count, peer_count]):
            return False
        subscriber_count = subscriber_counts[self.primary_topic]
        if self._is_lockstep and not (subscriber_count and driver_count):
            return False
        # A subscriber of the first episode, such as a logger, may have finished before a later one.
        has_started_before = bool(self.heartbeat_table.local_run.progress)
        return has_started_before or subscriber_count >= self.required_subscriber_count

    def _handle_step_timer(self) -> None:
        self._has_period_elapsed = True
        if self._is_episode_running and (self._has_setpoint or not self._is_lockstep):
            self._step_plant()

    def _handle_setpoints(self, batch: list[ReceivedMessage]) -> None:
        plant = self.episode.plant
        for message in batch:
            joint_state = deserialize_message(message.payload, JointState)
            stamp_ns = to_nanoseconds(joint_state.header.stamp)
            if 0 < stamp_ns < self.episode.start_ns:
                continue  # belongs to an earlier episode
            values = getattr(joint_state, plant.command_field)
            setpoint = merge_setpoint(list(plant.actuators), self._setpoint, joint_state.name, values)
            if setpoint is None:
                self.rejected_count += 1
                continue
            self._setpoint = setpoint
            if stamp_ns in (0, self.episode.stamp_ns):
                self._has_setpoint = True
        if self._is_episode_running and self._is_lockstep and self._has_setpoint and self._has_period_elapsed:
            self._step_plant()

    def _start_episode(self) -> None:
        start = self._next_start
        progress = self.heartbeat_table.local_run.progress
        if progress and progress[0] > start.episode_index:  # inherited from the run before a restart
            start = _EpisodeStart(*progress)
            self.get_logger().info(f"resuming from episode {start.episode_index}")
        if self._is_past_sweep(start.episode_index):
            self.is_finished = True
            return
        if start.episode_index != self.episode.index:
            self.episode.plant.close()
            self.episode = self._create_episode(start)
        self._is_episode_running = True
        self._setpoint = self.episode.plant.get_idle_setpoint()
        self._missed_count_at_episode_start = self.missed_count
        self._record_resume_point()
        self._topic_publishers["episode"].publish(self.episode.serialize_start_message())
        self._publish_sample()

    def _record_resume_point(self) -> None:
        """Record an unused episode index and stamp. The stamp is rounded up, so that it rarely changes."""
        interval_index = (self.episode.stamp_ns + MIN_EPISODE_GAP_NS) // EPISODE_SPACING_NS
        self.record_progress(self.episode.index + 1, (interval_index + 1) * EPISODE_SPACING_NS)

    def _publish_sample(self) -> None:
        stamp_ns = self.episode.stamp_ns
        self._has_setpoint = self._has_internal_driver
        self._has_period_elapsed = not self.settings.real_time_factor
        self._wait_start_time = time.monotonic()
        if self.settings.publish_clock:
            self._topic_publishers["/clock"].publish(self._clock_template.pack(stamp_ns))
        if self._has_internal_driver:
            plan = self.episode.driver.plan(self.settings.plan_steps)
            self._topic_publishers["plan"].publish(self._plan_template.pack(stamp_ns, plan.ravel()))
        for topic, payload in self.episode.serialize_measurements().items():
            self._topic_publishers[topic].publish(payload)

    def _step_plant(self) -> None:
        if not self._has_setpoint:
            self.missed_count += 1
        setpoint = self.episode.driver.advance() if self._has_internal_driver else self._setpoint
        self._topic_publishers["command"].publish(self.episode.apply_setpoint(setpoint))
        if not self.episode.is_finished:
            self._record_resume_point()
            self._publish_sample()
            return
        self._end_episode()
        if self._is_past_sweep(self._next_start.episode_index) or not self._find_blocking_nodes():
            self._start_episode()

    def _end_episode(self, **extra_fields: object) -> None:
        self._is_episode_running = False
        self._next_start = _EpisodeStart(self.episode.index + 1, self.episode.stamp_ns + MIN_EPISODE_GAP_NS)
        missed_count = self.missed_count - self._missed_count_at_episode_start
        if missed_count:
            extra_fields["missed"] = missed_count
        self._topic_publishers["episode"].publish(self.episode.serialize_end_message(**extra_fields))
        fault = self.episode.plant.fault
        if fault:
            self.get_logger().warning(f"episode {self.episode.index} ended early: {fault}")
        self.episode.plant.close()
