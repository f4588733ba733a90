"""The quadruped's URDF and its inverse kinematics."""

from contextlib import closing
from xml.etree import ElementTree

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from koopman_ros.errors import KoopmanError
from koopman_ros.io.files import find_package_resource
from koopman_ros.plants import load_config
from koopman_ros.plants.quadruped.legs import LegKinematics
from koopman_ros.plants.quadruped.robot import Quadruped

URDF_PATH = find_package_resource("urdf/quadruped.urdf")


def parse_vector(element, attribute):
    return np.array(element.get(attribute, "0 0 0").split(), float)


def compute_principal_moments_per_mass(shape):
    if shape.tag == "box":
        squared_sizes = parse_vector(shape, "size") ** 2
        return (squared_sizes.sum() - squared_sizes) / 12
    radius = float(shape.get("radius"))
    if shape.tag == "cylinder":
        length = float(shape.get("length"))
        return [radius**2 / 4 + length**2 / 12] * 2 + [radius**2 / 2]
    return [0.4 * radius**2] * 3


def test_link_inertias_match_the_collision_shapes():
    total_mass = 0.0
    for link in ElementTree.parse(URDF_PATH).findall("link"):
        mass = float(link.find("inertial/mass").get("value"))
        (shape,) = link.find("collision/geometry")
        origin = link.find("collision/origin")
        rotation = Rotation.from_euler("xyz", parse_vector(origin, "rpy")).as_matrix()
        expected = mass * rotation @ np.diag(compute_principal_moments_per_mass(shape)) @ rotation.T
        element = link.find("inertial/inertia")
        inertia = [
            [float(element.get("i" + "".join(sorted(row + column)))) for row in "xyz"] for column in "xyz"
        ]
        np.testing.assert_allclose(inertia, expected, rtol=1e-5, atol=1e-10)
        center_of_mass = parse_vector(link.find("inertial/origin"), "xyz")
        np.testing.assert_array_equal(center_of_mass, parse_vector(origin, "xyz"))
        total_mass += mass
    assert total_mass == pytest.approx(12.0)


@pytest.mark.parametrize("config", [None, "quadruped_a1"])
def test_inverse_kinematics_match_pybullet_forward_kinematics(config):
    with closing(Quadruped(load_config("quadruped", config).robot)) as robot:
        world = robot.world
        root_position = np.subtract(robot.position, world.getDynamicsInfo(world.robot_id, -1)[3])
        offsets = np.random.default_rng(0).uniform(-0.06, 0.06, (20, 4, 3))
        for foot_positions in robot.legs.stance_positions + offsets:
            angles = robot.legs.compute_joint_angles(foot_positions)
            for joint_index, angle in zip(world.joint_indices, angles, strict=True):
                world.resetJointState(world.robot_id, joint_index, angle)
            links = world.getLinkStates(world.robot_id, world.foot_indices, computeForwardKinematics=True)
            np.testing.assert_allclose([link[4] for link in links] - root_position, foot_positions, atol=1e-6)


def test_unreachable_foot_positions_give_angles_within_the_joint_limits():
    legs = LegKinematics(load_config("quadruped").robot)
    angles = legs.compute_joint_angles(np.random.default_rng(0).uniform(-1, 1, (100, 4, 3)))
    assert (angles >= legs.lower_limits).all()
    assert (angles <= legs.upper_limits).all()


@pytest.mark.parametrize(
    ("original", "replacement", "message"),
    [
        ("</robot>", "", "not a valid URDF"),
        ('xyz="0 0 -0.2"', 'xyz="0 0 ${thigh}"', "xacro"),
        ("FL_foot", "FL_toe", "did you mean"),
        ('<axis xyz="1 0 0"/>', '<axis xyz="0 0 1"/>', "must have the joint axes"),
        ('xyz="0.2 0.05 0"', 'xyz="0.2 0.05 0" rpy="0 0 1"', "rotated origin"),
        ('name="FL_hip_joint" type="revolute"', 'name="FL_hip_joint" type="fixed"', "2 movable joints"),
        ('xyz="0 0 -0.2"', 'xyz="0 0 -0.1"', "stance_height"),
        ('<box size="0.36 0.16 0.1"/>', '<mesh filename="missing.stl"/>', "cannot load"),
    ],
)
def test_unsupported_urdf_is_rejected(tmp_path, original, replacement, message):
    (tmp_path / "robot.urdf").write_text(URDF_PATH.read_text().replace(original, replacement))
    with pytest.raises(KoopmanError, match=message):
        Quadruped(load_config("quadruped", {"robot": {"urdf": str(tmp_path / "robot.urdf")}}).robot)
