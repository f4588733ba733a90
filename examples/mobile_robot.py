"""A differential-drive robot that takes the TwistStamped of ros2_control's `diff_drive_controller`.

    python examples/mobile_robot.py record BAG
    python examples/mobile_robot.py follow

`follow` sends a Path to `controller_node`, and prints the distance of the robot from it.
docs/tutorial-mobile-robot.md has the steps in between.
"""

import numpy as np
from geometry_msgs.msg import Pose, PoseStamped, TwistStamped
from nav_msgs.msg import Odometry, Path
from simulated_robot import Robot, RobotNode, create_parser, run_example, to_nanoseconds, to_time_message

FRAME_ID = "odom"
COMMAND_TIMEOUT_NS = 500_000_000  # the default `cmd_vel_timeout` of `diff_drive_controller`
# Each pair is for the forward speed [m/s] and the turn rate [rad/s].
GAINS = np.array([0.95, 0.8])  # the wheels slip
TIME_CONSTANTS = np.array([0.25, 0.15])  # [s]
VELOCITY_NOISE = np.array([0.003, 0.005])
EXCITATION_RANGE = ([-0.3, -1.5], [0.8, 1.5])
SUBSTEP_COUNT = 5
GOAL_TOLERANCE = 0.05  # [m]
MAX_DURATION = 60.0  # [s]


def create_pose(x: float, y: float, heading: float) -> Pose:
    pose = Pose()
    pose.position.x = float(x)
    pose.position.y = float(y)
    pose.orientation.z = float(np.sin(heading / 2))
    pose.orientation.w = float(np.cos(heading / 2))
    return pose


class DifferentialDrive(Robot):
    """A unicycle whose velocities follow their commands with a first-order lag."""

    namespace = "/sim_rover"
    dt_ns = 50_000_000
    state_topic = "odom"
    command_topic = "cmd_vel"
    command_class = TwistStamped

    def __init__(self) -> None:
        super().__init__()
        self.position = np.zeros(2)
        self.heading = 0.0
        self.velocities = np.zeros(2)
        self._command = np.zeros(2)
        self._command_ns = 0
        self._rng = np.random.default_rng(0)
        self._excitation = TwistStamped()

    def get_state(self) -> Odometry:
        state = Odometry(child_frame_id="base_link")
        state.header.stamp = to_time_message(self.time_ns)
        state.header.frame_id = FRAME_ID
        state.pose.pose = create_pose(*self.position, np.angle(np.exp(1j * self.heading)))
        twist = state.twist.twist
        twist.linear.x, twist.angular.z = self._rng.normal(self.velocities, VELOCITY_NOISE).tolist()
        return state

    def handle_command(self, command: TwistStamped) -> None:
        stamp_ns = to_nanoseconds(command.header.stamp) or self.time_ns
        if self.time_ns - stamp_ns >= COMMAND_TIMEOUT_NS:
            raise ValueError("the command is older than cmd_vel_timeout")
        self._command = np.array([command.twist.linear.x, command.twist.angular.z])
        self._command_ns = stamp_ns
        self.is_stopped = not self._command.any()

    def step(self) -> None:
        step_size = self.dt_ns / 1e9 / SUBSTEP_COUNT
        is_expired = self.time_ns - self._command_ns > COMMAND_TIMEOUT_NS
        targets = 0.0 if is_expired else GAINS * self._command
        for _ in range(SUBSTEP_COUNT):
            self.velocities += step_size * (targets - self.velocities) / TIME_CONSTANTS
            self.heading += step_size * self.velocities[1]
            self.position += (
                step_size * self.velocities[0] * np.array([np.cos(self.heading), np.sin(self.heading)])
            )
        self.time_ns += self.dt_ns

    def create_excitation(self) -> TwistStamped:
        """Drive as with a joystick that is moved about once a second."""
        if self._rng.random() < self.dt_ns / 1e9:
            twist = self._excitation.twist
            twist.linear.x, twist.angular.z = self._rng.uniform(*EXCITATION_RANGE).tolist()
        self._excitation.header.stamp = to_time_message(self.time_ns)
        return self._excitation


def compute_path_points(point_count: int) -> np.ndarray:
    """Return the points (point_count, 2) [m] of most of a figure of eight that starts at the origin."""
    angles = np.linspace(0, 1.8 * np.pi, point_count)
    return np.column_stack([2 * np.sin(angles), np.sin(2 * angles)])


def follow_path(node: RobotNode, arguments=None) -> dict[str, float]:
    """Rest for 0.5 s, follow the path to its end, and rest for 3 s. Return the errors [m]."""
    robot = node.robot
    publisher = node.create_publisher(Path, "reference/path", 10)
    node.wait_for_subscribers(publisher)
    node.run_for(0.5)
    idle_command_count = len(node.commands)

    points = compute_path_points(200)
    final_heading = np.arctan2(*(points[-1] - points[-2])[::-1])
    path = Path(poses=[PoseStamped(pose=create_pose(x, y, final_heading)) for x, y in points])
    path.header.frame_id = FRAME_ID
    node.send_reference(publisher, path)
    dense_points = compute_path_points(20_000)
    distances = []
    while (
        np.linalg.norm(robot.position - points[-1]) > GOAL_TOLERANCE
        and len(distances) * robot.dt_ns / 1e9 < MAX_DURATION
    ):
        node.run_for(robot.dt_ns / 1e9)
        distances.append(np.linalg.norm(dense_points - robot.position, axis=1).min())
    node.run_for(3.0)
    return {
        "rms_distance": np.sqrt(np.mean(np.square(distances))),
        "peak_distance": max(distances),
        "goal_distance": np.linalg.norm(robot.position - points[-1]),
        "duration": len(distances) * robot.dt_ns / 1e9,
        "final_speed": abs(robot.velocities[0]),
        "commands_before_reference": idle_command_count,
    }


if __name__ == "__main__":
    run_example(DifferentialDrive(), create_parser(__doc__).parse_args(), follow_path)
