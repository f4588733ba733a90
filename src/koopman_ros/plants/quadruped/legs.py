"""The leg geometry, parsed from the URDF, and the inverse kinematics."""

from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np

from koopman_ros.errors import KoopmanError, format_suggestion
from koopman_ros.io.files import find_package_resource
from koopman_ros.plants.quadruped.config import RobotConfig

JOINT_COUNT = 12
JOINT_AXES = np.array([[1.0, 0, 0], [0, 1, 0], [0, 1, 0]])  # hip, thigh, calf


class _KinematicChain(NamedTuple):
    joints: list[ElementTree.Element]  # the three movable joints, from the body outward
    offsets: np.ndarray  # (4, 3) [m]: body to hip, hip to thigh, thigh to calf, calf to foot


def find_urdf(name: str) -> Path:
    """Resolve `name` against the working directory, the package's `urdf/`, and then `pybullet_data`.

    Raises:
        KoopmanError: If no such file exists.
    """
    directories = [Path(), find_package_resource("urdf")]
    pybullet_data = find_spec("pybullet_data")
    if pybullet_data and pybullet_data.origin:
        directories.append(Path(pybullet_data.origin).parent)
    for directory in directories:
        path = directory / Path(name).expanduser()
        if path.is_file():
            return path
    raise KoopmanError(f"robot.urdf is '{name}', but no URDF has that name; set it to the path of one")


class LegKinematics:
    """Four legs, each with a hip roll joint and thigh and calf pitch joints. The knees point backward.

    Joints are ordered by leg as in `robot.feet`, and within a leg from the body outward.

    Attributes:
        urdf_path: The URDF file.
        root_link: The name of the URDF's root link.
        joint_names: The names of the 12 joints.
        lower_limits: The minimum joint angles [rad], shape (12,).
        upper_limits: The maximum joint angles [rad], shape (12,).
        stance_positions: The foot positions [m] in the body frame when standing, shape (4, 3).

    Raises:
        KoopmanError: If the URDF is invalid, or its legs do not have this geometry.
    """

    def __init__(self, robot: RobotConfig) -> None:
        self.urdf_path = find_urdf(robot.urdf)
        try:
            urdf = ElementTree.parse(self.urdf_path).getroot()
            chains = [_parse_chain(urdf, foot_name) for foot_name in robot.feet]
            joints = [joint for chain in chains for joint in chain.joints]
            self.joint_names = [joint.attrib["name"] for joint in joints]
            self.root_link = _find_root_link(urdf)
            self.lower_limits = np.array(
                [_parse_floats(joint, "limit", "lower", "-inf")[0] for joint in joints]
            )
            self.upper_limits = np.array(
                [_parse_floats(joint, "limit", "upper", "inf")[0] for joint in joints]
            )
            axes = np.array([_parse_floats(joint, "axis", "xyz", "1 0 0") for joint in joints]).reshape(
                4, 3, 3
            )
        except KoopmanError:
            raise
        except (ElementTree.ParseError, OSError, KeyError, ValueError) as error:
            raise KoopmanError(
                f"{self.urdf_path} is not a valid URDF ({error}); expand xacro first"
            ) from None

        offsets = np.stack([chain.offsets for chain in chains], axis=1)
        hip_offsets, thigh_offsets, calf_offsets, foot_offsets = offsets
        is_straight = np.allclose([thigh_offsets[:, 2], calf_offsets[:, 0], foot_offsets[:, 0]], 0, atol=1e-3)
        if not (np.allclose(abs(axes), JOINT_AXES) and is_straight and (calf_offsets[:, 2] < 0).all()):
            raise KoopmanError(
                f"{self.urdf_path}: each leg must have the joint axes x, y and y, "
                "and point straight down at zero joint angles"
            )
        self._axis_signs = (axes * JOINT_AXES).sum(axis=2)
        self._hip_positions = hip_offsets + thigh_offsets * [1, 0, 0]
        # The distance from the hip axis to the plane in which the thigh and the calf move.
        self._lateral_offsets = (thigh_offsets + calf_offsets + foot_offsets)[:, 1]
        self._thigh_lengths = -calf_offsets[:, 2]
        self._calf_lengths = -foot_offsets[:, 2]
        leg_length = min(self._thigh_lengths + self._calf_lengths)
        if robot.stance_height >= leg_length:
            raise KoopmanError(
                f"robot.stance_height is {robot.stance_height:g} m; "
                f"it must be less than the leg length, {leg_length:.3g} m"
            )
        self.stance_positions = (
            self._hip_positions + np.outer(self._lateral_offsets, [0, 1, 0]) - [0, 0, robot.stance_height]
        )

    def compute_joint_angles(self, foot_positions: np.ndarray) -> np.ndarray:
        """Solve the inverse kinematics in closed form.

        Args:
            foot_positions: The foot positions [m] in the body frame, shape (..., 4, 3).

        Returns:
            The joint angles [rad], clipped to the joint limits, shape (..., 12).
        """
        thigh_lengths = self._thigh_lengths
        calf_lengths = self._calf_lengths
        x, y, z = np.moveaxis(foot_positions - self._hip_positions, -1, 0)
        depth = np.sqrt(np.maximum(y**2 + z**2 - self._lateral_offsets**2, 1e-6))  # in the leg's plane
        hip_angles = np.arctan2(y, -z) - np.arctan2(self._lateral_offsets, depth)
        cosine = (x**2 + depth**2 - thigh_lengths**2 - calf_lengths**2) / (2 * thigh_lengths * calf_lengths)
        calf_angles = -np.arccos(np.clip(cosine, -1, 1))
        thigh_angles = np.arctan2(-x, depth) - np.arctan2(
            calf_lengths * np.sin(calf_angles), thigh_lengths + calf_lengths * np.cos(calf_angles)
        )
        angles = np.stack([hip_angles, thigh_angles, calf_angles], axis=-1) * self._axis_signs
        return np.clip(angles.reshape(*angles.shape[:-2], JOINT_COUNT), self.lower_limits, self.upper_limits)


def _find_root_link(urdf: ElementTree.Element) -> str:
    link_names = {link.attrib["name"] for link in urdf.findall("link")}
    child_names = {child.get("link") for child in urdf.findall("joint/child")}
    (root_link,) = link_names - child_names
    return root_link


def _parse_chain(urdf: ElementTree.Element, foot_name: str) -> _KinematicChain:
    """Parse the kinematic chain from the root link to the link `foot_name`."""
    joint_by_child = {
        child.attrib["link"]: joint for joint in urdf.findall("joint") for child in joint.findall("child")
    }
    if foot_name not in joint_by_child:
        raise KoopmanError(
            f"robot.feet contains '{foot_name}', which is not a link in the URDF; "
            f"{format_suggestion(foot_name, joint_by_child, 30)}"
        )
    joints = []
    offsets = [np.zeros(3)]
    link_name = foot_name
    while link_name in joint_by_child:
        joint = joint_by_child.pop(link_name)  # removed, so that a cyclic URDF cannot loop forever
        if _parse_floats(joint, "origin", "rpy", "0 0 0").any():
            raise KoopmanError(f"joint {joint.get('name')} has a rotated origin; leg joints need rpy 0 0 0")
        if joint.get("type") != "fixed":
            joints.append(joint)
            offsets.append(np.zeros(3))
        offsets[-1] += _parse_floats(joint, "origin", "xyz", "0 0 0")
        parent = joint.find("parent")
        link_name = "" if parent is None else parent.attrib["link"]
    if len(joints) != 3:
        raise KoopmanError(
            f"the kinematic chain of '{foot_name}' has {len(joints)} movable joints; "
            "each link in robot.feet needs 3"
        )
    return _KinematicChain(joints[::-1], np.array(offsets[::-1]))


def _parse_floats(joint: ElementTree.Element, tag: str, attribute: str, default: str) -> np.ndarray:
    element = joint.find(tag)
    text = default if element is None else element.get(attribute, default)
    return np.array(text.split(), dtype=float)
