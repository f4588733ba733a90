import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import koopman_ros as kr
from koopman_ros.io.files import find_package_resource
from koopman_ros.plants import load_config
from koopman_ros.plants.quadruped.legs import LegKinematics
from koopman_ros.serving.forward_kinematics import ForwardKinematics


def format_joint(name, joint_type, parent, child, xyz, rpy="0 0 0", axis="0 0 2"):
    return (
        f'<joint name="{name}" type="{joint_type}"><parent link="{parent}"/><child link="{child}"/>'
        f'<origin xyz="{xyz}" rpy="{rpy}"/><axis xyz="{axis}"/></joint>'
    )


def test_foot_positions_match_inverse_kinematics():
    robot = load_config("quadruped").robot
    legs = LegKinematics(robot)
    expected = legs.stance_positions + np.random.default_rng(0).uniform(-0.04, 0.04, (20, 4, 3))
    columns = {name: index for index, name in enumerate(legs.joint_names)}
    kinematics = ForwardKinematics(find_package_resource("urdf/quadruped.urdf").read_text(), columns)
    positions = kinematics.compute_tip_positions(legs.compute_joint_angles(expected))
    assert kinematics.root_link == legs.root_link
    assert sorted(positions) == sorted(robot.feet)
    assert np.stack([positions[foot] for foot in robot.feet], axis=1) == pytest.approx(expected, abs=1e-9)


def test_chain_with_rotated_origin_prismatic_joint_housing_and_unmeasured_joint():
    joints = [
        format_joint("turn", "continuous", "base", "arm", "1 2 3", "0.3 -0.5 0.9"),
        format_joint("cover", "fixed", "arm", "housing", "0 0 9"),
        format_joint("slide", "prismatic", "arm", "hand", "0.5 0 0", axis="0 1 0"),
        format_joint("other", "revolute", "base", "wheel", "0 0 0"),
    ]
    kinematics = ForwardKinematics(f"<robot>{''.join(joints)}</robot>", {"turn": 1, "slide": 0})
    positions = kinematics.compute_tip_positions(np.array([[0.2, 0.7]]))
    rotation = Rotation.from_euler("xyz", [0.3, -0.5, 0.9]) * Rotation.from_euler("z", 0.7)
    assert list(positions) == ["hand"]
    assert positions["hand"][0] == pytest.approx(rotation.apply([0.5, 0.2, 0]) + np.array([1, 2, 3]))


@pytest.mark.parametrize("urdf", ["no XML", "<robot/>", "<robot><joint/></robot>"])
def test_malformed_urdf_is_rejected(urdf):
    with pytest.raises(kr.KoopmanError, match="not the URDF"):
        ForwardKinematics(urdf, {})
