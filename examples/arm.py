"""A PyBullet KUKA iiwa that takes the messages of ros2_control's two position controllers.

    python examples/arm.py record BAG [--driver forward]
    python examples/arm.py follow [--direct] [--driver forward]

`follow` sends a JointTrajectory to `controller_node` or, with --direct, to the arm's own controller, and
prints the tracking error. docs/tutorial-arm.md has the steps in between.
"""

import numpy as np
import pybullet
import pybullet_data
from pybullet_utils.bullet_client import BulletClient
from scipy.interpolate import BPoly, CubicSpline
from sensor_msgs.msg import JointState
from simulated_robot import Robot, RobotNode, create_parser, run_example, to_nanoseconds, to_time_message
from std_msgs.msg import Float64MultiArray
from trajectory_msgs.msg import JointTrajectory, JointTrajectoryPoint

JOINT_NAMES = [f"joint_{number}" for number in range(1, 8)]
HOME_POSE = np.array([0.0, 0.5, 0.0, -1.1, 0.0, 0.6, 0.0])  # [rad]
RECORDED_RANGE = 0.6  # [rad] around HOME_POSE; a controller's commands stay within the recorded ones
FOLLOWED_RANGE = 0.4  # [rad]
STIFFNESS = np.array([600.0, 900.0, 400.0, 400.0, 60.0, 40.0, 10.0])  # [N m / rad] of the servos
DAMPING = 0.1 * STIFFNESS  # [N m s / rad]
GRAVITY_COMPENSATION = 0.8  # the fraction of the load that the servos know
POSITION_NOISE = 1e-5  # [rad]
VELOCITY_NOISE = 1e-3  # [rad/s]
SUBSTEP_COUNT = 4


def create_trajectory(start_pose, durations, motion_range, rng) -> JointTrajectory:
    """Plan a motion from `start_pose` through random waypoints, one after each of `durations` [s]."""
    times = np.append(0.0, np.cumsum(durations))
    waypoints = HOME_POSE + motion_range * rng.uniform(-1, 1, (len(durations), len(JOINT_NAMES)))
    spline = CubicSpline(times, np.vstack([start_pose, waypoints]), bc_type="clamped")
    trajectory = JointTrajectory(joint_names=JOINT_NAMES)
    for time in times:
        point = JointTrajectoryPoint(positions=spline(time).tolist(), velocities=spline(time, 1).tolist())
        point.time_from_start.sec, point.time_from_start.nanosec = divmod(round(time * 1e9), 10**9)
        trajectory.points.append(point)
    return trajectory


def interpolate_trajectory(trajectory: JointTrajectory, now_ns: int, state: np.ndarray):
    """Return the command as a function of time [ns], from the measured `state` (3, joints) at `now_ns`."""
    order = [trajectory.joint_names.index(name) for name in JOINT_NAMES]
    start_ns = to_nanoseconds(trajectory.header.stamp) or now_ns
    times = [(start_ns - now_ns + to_nanoseconds(point.time_from_start)) / 1e9 for point in trajectory.points]
    knots = [
        np.array([array for array in (point.positions, point.velocities, point.accelerations) if array])[
            :, order
        ]
        for point in trajectory.points
    ]
    if times[0] > 0:
        times = [0.0, *times]
        knots = [state[: len(knots[0])], *knots]
    if len(knots) == 1:
        return lambda time_ns: knots[0][0]
    spline = BPoly.from_derivatives(times, np.array(knots))
    return lambda time_ns: spline(min((time_ns - now_ns) / 1e9, times[-1]))


class Arm(Robot):
    """The arm and its PD servos. A subclass sets `get_command`, the position command at a time [ns]."""

    namespace = "/sim_arm"
    dt_ns = 10_000_000
    state_topic = "joint_states"

    def __init__(self) -> None:
        super().__init__()
        self.rng = np.random.default_rng(0)
        self.get_command = lambda time_ns: HOME_POSE
        self._excitation_end_ns = 0
        self._joints = range(len(JOINT_NAMES))
        self._client = BulletClient(pybullet.DIRECT)
        self._client.setGravity(0, 0, -9.81)
        self._client.setTimeStep(self.dt_ns / 1e9 / SUBSTEP_COUNT)
        self._body = self._client.loadURDF(
            f"{pybullet_data.getDataPath()}/kuka_iiwa/model.urdf", useFixedBase=True
        )
        for joint in self._joints:
            self._client.changeDynamics(self._body, joint, jointDamping=0)
            self._client.resetJointState(self._body, joint, HOME_POSE[joint])
            self._client.setJointMotorControl2(self._body, joint, pybullet.VELOCITY_CONTROL, force=0)
        for _ in range(150):  # settles under gravity
            self.step()

    def get_joint_states(self) -> np.ndarray:
        """Return the true positions and velocities, (2, joints)."""
        return np.array([state[:2] for state in self._client.getJointStates(self._body, self._joints)]).T

    def get_state(self) -> JointState:
        noise = self.rng.normal(0, [[POSITION_NOISE], [VELOCITY_NOISE]], (2, len(JOINT_NAMES)))
        positions, velocities = (self.get_joint_states() + noise).tolist()
        state = JointState(name=JOINT_NAMES, position=positions, velocity=velocities)
        state.header.stamp = to_time_message(self.time_ns)
        return state

    def step(self) -> None:
        step_ns = self.dt_ns // SUBSTEP_COUNT
        zeros = [0.0] * len(JOINT_NAMES)
        for _ in range(SUBSTEP_COUNT):
            self.time_ns += step_ns
            positions, velocities = self.get_joint_states()
            gravity = np.array(
                self._client.calculateInverseDynamics(self._body, list(positions), zeros, zeros)
            )
            torques = STIFFNESS * (self.get_command(self.time_ns) - positions) - DAMPING * velocities
            torques += GRAVITY_COMPENSATION * gravity
            # Implicit damping keeps the light wrist stable at this step size.
            implicit_damping = DAMPING * step_ns / 1e9
            mass_matrix = self._client.calculateMassMatrix(self._body, list(positions))
            accelerations = np.linalg.solve(mass_matrix + np.diag(implicit_damping), torques - gravity)
            torques -= implicit_damping * accelerations
            self._client.setJointMotorControlArray(
                self._body, self._joints, pybullet.TORQUE_CONTROL, forces=torques
            )
            self._client.stepSimulation()

    def plan_excitation(self) -> JointTrajectory | None:
        """Return the next random motion once the last has ended. Its segments are both slow and fast."""
        if self.time_ns < self._excitation_end_ns:
            return None
        durations = self.rng.uniform(0.4, 1.5, 4)
        self._excitation_end_ns = self.time_ns + round((durations.sum() + 0.3) * 1e9)
        return create_trajectory(self.get_command(self.time_ns), durations, RECORDED_RANGE, self.rng)


class TrajectoryArm(Arm):
    """Accepts what `joint_trajectory_controller` does with its default parameters."""

    command_topic = "arm_controller/joint_trajectory"
    command_class = JointTrajectory

    def handle_command(self, command: JointTrajectory) -> None:
        if sorted(command.joint_names) != JOINT_NAMES or not command.points:
            raise ValueError("the trajectory must name every joint, and have points")
        offsets_ns = [to_nanoseconds(point.time_from_start) for point in command.points]
        if (np.diff(offsets_ns) <= 0).any():
            raise ValueError("time_from_start does not strictly increase")
        if 0 < to_nanoseconds(command.header.stamp) < self.time_ns - offsets_ns[-1]:
            raise ValueError("the trajectory ends in the past")
        for point in command.points:
            optional_lengths = {len(point.velocities), len(point.accelerations)} - {0, len(JOINT_NAMES)}
            if len(point.positions) != len(JOINT_NAMES) or optional_lengths or point.effort:
                raise ValueError("a point has the wrong number of values, or an effort")
        if any(abs(velocity) > np.finfo(np.float32).eps for velocity in command.points[-1].velocities):
            raise ValueError("the velocity of the last point is not zero")
        state = np.pad(self.get_joint_states(), ((0, 1), (0, 0)))
        self.get_command = interpolate_trajectory(command, self.time_ns, state)

    def create_excitation(self) -> JointTrajectory | None:
        return self.plan_excitation()


class ForwardArm(Arm):
    """Accepts what `forward_command_controller` does. Its `joints` are in reverse order."""

    command_topic = "arm_controller/commands"
    command_class = Float64MultiArray

    def handle_command(self, command: Float64MultiArray) -> None:
        if len(command.data) != len(JOINT_NAMES) or not np.isfinite(command.data).all():
            raise ValueError(f"the command must have {len(JOINT_NAMES)} finite values")
        positions = np.array(command.data)[::-1]
        self.get_command = lambda time_ns: positions

    def create_excitation(self) -> Float64MultiArray:
        if trajectory := self.plan_excitation():
            self._get_excitation = interpolate_trajectory(trajectory, self.time_ns, np.zeros(0))
        return Float64MultiArray(data=self._get_excitation(self.time_ns)[::-1].tolist())


def follow_trajectory(node: RobotNode, arguments) -> dict[str, float]:
    """Rest for 0.5 s, follow a trajectory of 4 s, and rest again. Return the errors [rad]."""
    arm = node.robot
    topic = arm.command_topic if arguments.direct else "reference/joint_trajectory"
    is_streamed = arguments.direct and isinstance(arm, ForwardArm)
    publisher = node.create_publisher(arm.command_class if is_streamed else JointTrajectory, topic, 10)
    node.wait_for_subscribers(publisher, is_state_needed=not arguments.direct)
    node.run_for(0.5)
    idle_motion = np.ptp([state.position for state in node.states], axis=0).max()
    idle_command_count = len(node.commands)

    held_command = arm.get_command(arm.time_ns)
    trajectory = create_trajectory(
        node.states[-1].position, [1.2, 0.8, 1.0, 1.0], FOLLOWED_RANGE, np.random.default_rng(arguments.seed)
    )
    start_ns = arm.time_ns + 500_000_000
    trajectory.header.stamp = to_time_message(start_ns)
    state = np.pad([node.states[-1].position], ((0, 2), (0, 0)))
    get_reference = interpolate_trajectory(trajectory, arm.time_ns, state)
    if not is_streamed:
        node.send_reference(publisher, trajectory)
    errors = []
    commands = [held_command]
    while arm.time_ns < start_ns + 4_500_000_000:
        if is_streamed:
            publisher.publish(Float64MultiArray(data=get_reference(arm.time_ns)[::-1].tolist()))
        node.run_for(arm.dt_ns / 1e9)
        commands.append(arm.get_command(arm.time_ns))
        errors.append(arm.get_joint_states()[0] - get_reference(arm.time_ns))
    errors = np.array(errors)
    return {
        "rms_error": np.sqrt(np.mean(errors[50:450] ** 2)),
        "peak_error": abs(errors).max(),
        "final_error": abs(errors[-1]).max(),
        "motion_before_reference": idle_motion,
        "commands_before_reference": idle_command_count,
        "motion_at_start": abs(errors[:30]).max(),
        "largest_command_step": abs(np.diff(commands, axis=0)).max(),
    }


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--driver", choices=["trajectory", "forward"], default="trajectory")
    parser.add_argument("--direct", action="store_true", help="bypass controller_node")
    parser.add_argument("--seed", type=int, default=1, help="of the trajectory to follow")
    arguments = parser.parse_args()
    run_example(
        ForwardArm() if arguments.driver == "forward" else TrajectoryArm(), arguments, follow_trajectory
    )


if __name__ == "__main__":
    main()
