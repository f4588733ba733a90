"""Forward kinematics from a URDF: the positions of the tips of a robot's limbs."""

from collections.abc import Mapping
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np

from koopman_ros.errors import KoopmanError


class _Joint(NamedTuple):
    name: str | None
    translation: np.ndarray  # (3,) [m] of the origin, in the parent link's frame
    rotation: np.ndarray  # (3, 3) of the origin
    axis: np.ndarray  # (3,) a unit vector
    is_prismatic: bool
    column: int | None  # the state channel of its position; None for a fixed joint


class _Chain(NamedTuple):
    tip_link: str
    joints: list[_Joint]  # from the root to the tip

    @property
    def movable_joints(self) -> list[_Joint]:
        return [joint for joint in self.joints if joint.column is not None]

    @property
    def tip_distance(self) -> float:
        """The length [m] of the chain after its last movable joint."""
        last_index = max(index for index, joint in enumerate(self.joints) if joint.column is not None)
        return sum(float(np.linalg.norm(joint.translation)) for joint in self.joints[last_index + 1 :])


class ForwardKinematics:
    """Computes the position of each leaf link whose movable joints are all state channels.

    If several leaf links follow the same last movable joint, only the farthest from it is used.

    Args:
        urdf: The robot description, as XML text.
        columns: The index of the state channel that holds each joint's position, by joint name.

    Attributes:
        root_link: The name of the link in whose frame the positions are given.

    Raises:
        KoopmanError: If `urdf` is malformed or does not have exactly one root link.
    """

    def __init__(self, urdf: str, columns: Mapping[str, int]) -> None:
        try:
            elements = ElementTree.fromstring(urdf).findall("joint")
            joints_by_child = {_get_link_name(element, "child"): element for element in elements}
            parent_links = {
                link: _get_link_name(element, "parent") for link, element in joints_by_child.items()
            }
            (self.root_link,) = set(parent_links.values()) - set(parent_links)
            chains = _find_chains(joints_by_child, parent_links, columns)
        except (ElementTree.ParseError, LookupError, ValueError) as error:
            raise KoopmanError(f"robot_description is not the URDF of one robot ({error})") from None
        self._chains = _select_limb_chains(chains)

    def compute_tip_positions(self, states: np.ndarray) -> dict[str, np.ndarray]:
        """Return the positions [m], (rows, 3), of each tip link for `states`, (rows, channels)."""
        positions_by_link = {}
        for chain in self._chains:
            positions = np.zeros((len(states), 3))
            for joint in reversed(chain.joints):
                if joint.column is not None:
                    joint_positions = states[:, [joint.column]]
                    if joint.is_prismatic:
                        positions = positions + joint_positions * joint.axis
                    else:
                        positions = _rotate_points(positions, joint.axis, joint_positions)
                positions = positions @ joint.rotation.T + joint.translation
            positions_by_link[chain.tip_link] = positions
        return positions_by_link


def _get_link_name(joint: ElementTree.Element, tag: str) -> str:
    return joint.findall(tag)[0].attrib["link"]


def _find_chains(
    joints_by_child: Mapping[str, ElementTree.Element],
    parent_links: Mapping[str, str],
    columns: Mapping[str, int],
) -> list[_Chain]:
    """Return the chain to each leaf link that has movable joints, all of which are in `columns`."""
    chains = []
    for tip_link in parent_links:
        if tip_link in parent_links.values():
            continue
        links = [tip_link]
        while parent_links[links[0]] in parent_links and len(links) <= len(parent_links):  # a cycle must end
            links.insert(0, parent_links[links[0]])
        elements = [joints_by_child[link] for link in links]
        movable_names = [element.get("name") for element in elements if element.get("type") != "fixed"]
        if movable_names and all(name in columns for name in movable_names):
            chains.append(_Chain(tip_link, [_parse_joint(element, columns) for element in elements]))
    return chains


def _select_limb_chains(chains: list[_Chain]) -> list[_Chain]:
    """Keep the longest chain for each last movable joint, unless another chain continues past that joint.

    A leaf link on such an intermediate joint is typically a motor housing.
    """
    longest_chains: dict[str | None, _Chain] = {}
    for chain in chains:
        joint_name = chain.movable_joints[-1].name
        if joint_name not in longest_chains or chain.tip_distance > longest_chains[joint_name].tip_distance:
            longest_chains[joint_name] = chain
    intermediate_columns = {
        joint.column for chain in longest_chains.values() for joint in chain.movable_joints[:-1]
    }
    return [
        chain
        for chain in longest_chains.values()
        if chain.movable_joints[-1].column not in intermediate_columns
    ]


def _parse_joint(joint: ElementTree.Element, columns: Mapping[str, int]) -> _Joint:
    def parse_vector(tag: str, attribute: str, default: str) -> np.ndarray:
        element = joint.find(tag)
        text = default if element is None else element.get(attribute, default)
        return np.array(text.split(), float).reshape(3)

    rotated_basis = np.eye(3)  # the unit vectors as rows, after roll, pitch and yaw
    for rotation_axis, angle in zip(np.eye(3), parse_vector("origin", "rpy", "0 0 0"), strict=True):
        rotated_basis = _rotate_points(rotated_basis, rotation_axis, angle)
    axis = parse_vector("axis", "xyz", "1 0 0")
    return _Joint(
        name=joint.get("name"),
        translation=parse_vector("origin", "xyz", "0 0 0"),
        rotation=rotated_basis.T,
        axis=axis / (np.linalg.norm(axis) or 1),
        is_prismatic=joint.get("type") == "prismatic",
        column=None if joint.get("type") == "fixed" else columns[joint.attrib["name"]],
    )


def _rotate_points(points: np.ndarray, axis: np.ndarray, angle: np.ndarray) -> np.ndarray:
    """Rotate `points`, (rows, 3), by `angle` [rad] about the unit `axis` (x, y, z): Rodrigues' formula."""
    x, y, z = axis
    parallel = np.outer(points @ axis, axis)
    cross_products = points @ np.array([[0, z, -y], [-z, 0, x], [y, -x, 0]])
    return parallel + (points - parallel) * np.cos(angle) + cross_products * np.sin(angle)
