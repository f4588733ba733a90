"""PyBullet's KUKA iiwa under torque control, for nonlinear_control.py."""

import numpy as np
import pybullet
import pybullet_data

import koopman_ros as kr

DT = 0.01  # [s]
SUBSTEP_COUNT = 5
JOINTS = list(range(7))
# The PD law of the logs. It has no gravity compensation.
STIFFNESS = np.array([100, 300, 60, 120, 10, 10, 2.0])  # [N m/rad]
DAMPING = np.array([4, 20, 2, 8, 0.3, 0.3, 0.03])  # [N m s/rad]
DITHER = np.array([3, 6, 2, 3, 0.3, 0.3, 0.05])  # [N m], uniform, held for `DITHER_ROWS`
DITHER_ROWS = 4
CENTRE = np.array([0, 0.5, 0, -1.0, 0, 0.6, 0])  # [rad]
STATE_NAMES = [
    f"joint_states.{field}.joint_{index + 1}" for field in ("position", "velocity") for index in JOINTS
]
INPUT_NAMES = [f"command.effort.joint_{index + 1}" for index in JOINTS]


class Iiwa:
    """The arm at rest in `CENTRE`, with sensor noise."""

    def __init__(self, noise, rng):
        self._client = {"physicsClientId": pybullet.connect(pybullet.DIRECT)}
        self._noise = noise
        self._rng = rng
        pybullet.setGravity(0, 0, -9.81, **self._client)
        pybullet.setTimeStep(DT / SUBSTEP_COUNT, **self._client)
        path = f"{pybullet_data.getDataPath()}/kuka_iiwa/model.urdf"
        self._body = pybullet.loadURDF(
            path, useFixedBase=True, flags=pybullet.URDF_USE_INERTIA_FROM_FILE, **self._client
        )
        pybullet.setJointMotorControlArray(
            self._body, JOINTS, pybullet.VELOCITY_CONTROL, forces=[0] * 7, **self._client
        )
        for joint in JOINTS:
            pybullet.resetJointState(self._body, joint, CENTRE[joint], **self._client)

    @property
    def state(self):
        return np.transpose(
            [row[:2] for row in pybullet.getJointStates(self._body, JOINTS, **self._client)]
        ).ravel()

    def measure(self):
        return self.state + self._rng.normal(0, self._noise, 14)

    def step(self, torques):
        for _ in range(SUBSTEP_COUNT):
            pybullet.setJointMotorControlArray(
                self._body, JOINTS, pybullet.TORQUE_CONTROL, forces=list(torques), **self._client
            )
            pybullet.stepSimulation(**self._client)

    def close(self):
        pybullet.disconnect(**self._client)


def sample_trajectory(rng, row_count):
    """Return joint positions (row_count, 7): three sines of 0.3 rad and 0.1 to 0.5 Hz a joint, from rest."""
    time = DT * np.arange(row_count)[:, None]
    sines = np.sin(2 * np.pi * (rng.uniform(0.1, 0.5, (3, 1, 7)) * time + rng.random((3, 1, 7))))
    return CENTRE + 0.3 * sines.sum(axis=0) * (1 - np.exp(-(time**2)))


def compute_pd_torques(measurement, positions):
    return STIFFNESS * (positions - measurement[:7]) - DAMPING * measurement[7:]


def simulate_logs(seed, noise):
    """Return ten episodes of 20 s."""
    rng = np.random.default_rng(seed)
    states = np.empty((10, 2000, 14))
    inputs = np.repeat(rng.uniform(-1, 1, (10, 2000 // DITHER_ROWS, 7)), DITHER_ROWS, axis=1) * DITHER
    for episode_states, episode_inputs in zip(states, inputs, strict=True):
        arm = Iiwa(noise, rng)
        for row, positions in enumerate(sample_trajectory(rng, 2000)):
            episode_states[row] = arm.measure()
            episode_inputs[row] += compute_pd_torques(episode_states[row], positions)
            arm.step(episode_inputs[row])
        arm.close()
    return kr.Dataset.from_arrays(states, inputs, DT, STATE_NAMES, INPUT_NAMES)
