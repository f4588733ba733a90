"""Writing angles, a pose and observables as a `CoordinateChange`."""

import math
from collections.abc import Sequence

import numpy as np

from koopman_ros.models.coordinates import CoordinateChange
from koopman_ros.training.structure.poses import Heading, Pose
from koopman_ros.training.structure.regression import wrap_changes
from koopman_ros.training.structure.velocities import Quadrature, VelocityFitter


class CoordinateBuilder:
    """Starts from the identity, and replaces states by features on which the dynamics depend.

    Args:
        velocities: Finds the velocity from which a coordinate is integrated.
        non_velocity_indices: The states that will be replaced, or that are not a velocity for other reasons.
    """

    def __init__(self, velocities: VelocityFitter, non_velocity_indices: Sequence[int]) -> None:
        self._velocities = velocities
        self._non_velocity_indices = list(non_velocity_indices)
        state_count = velocities.windows.shape[-1]
        # Until `build`, the inverse refers to a feature as {key}, since the features' columns still change.
        self._features = {f"state{index}": f"x[{index}]" for index in range(state_count)}
        self._states = [f"{{state{index}}}" for index in range(state_count)]

    def build(self) -> CoordinateChange:
        """Return the change of coordinates."""
        columns = {key: f"x[{column}]" for column, key in enumerate(self._features)}
        return CoordinateChange(
            list(self._features.values()), [text.format(**columns) for text in self._states]
        )

    def add_observable(self, expression: str) -> None:
        """Append a feature that the states do not depend on."""
        if expression not in self._features.values():
            self._add_feature(expression)

    def add_angle(self, index: int, period: float) -> None:
        """Append the sine and the cosine of a state."""
        for function in ("sin", "cos"):
            self.add_observable(f"{function}({2 * math.pi / period!r} * x[{index}])")

    def integrate_state(self, index: int, period: float = 0.0) -> str:
        """Replace a state by its increments, which are the shortest ones if it has a `period`.

        Returns:
            The increment, as an expression of the inverse.
        """
        increments = wrap_changes(np.diff(self._velocities.windows[..., index]), np.array(period))
        increment = self._add_increment(_format_wrapped(f"x[{index}] - p[{index}]", period), increments)
        self._replace_state(index, f"p[{index}] + {increment}")
        return increment

    def add_pose(self, pose: Pose) -> None:
        """Replace a pose by its increments in the frame of its heading."""
        x, y, *others = pose.position_indices
        velocity_indices = self._velocities.find_world_velocity((x, y))
        for index in others if pose.heading else pose.position_indices:
            self.integrate_state(index)
        if pose.heading is None:
            return
        self._non_velocity_indices += velocity_indices
        turn = self.integrate_heading(pose.heading)
        previous_angle = _format_heading(pose.heading, "p")
        if velocity_indices:
            self._rotate_vector(
                velocity_indices, _format_heading(pose.heading, "x"), f"{previous_angle} + {turn}"
            )
            rule = self._velocities.fit_quadrature(np.diff(self._velocities.windows[..., x]), (x, y))
            assert rule is not None
            for index, velocity_index in zip((x, y), velocity_indices, strict=True):  # one rule is isotropic
                increment = self._format_quadrature(rule._replace(velocity_index=velocity_index))
                self._replace_state(index, f"p[{index}] + {increment}")
            return

        # The chord of an arc points along the heading at its middle.
        angles = np.unwrap(pose.heading.compute_angles(self._velocities.windows))
        motion = np.diff(self._velocities.windows[..., [x, y]] @ [1, 1j])
        motion *= np.exp(-0.5j * (angles[:, 1:] + angles[:, :-1]))
        measured_turn = _format_wrapped(
            f"{_format_heading(pose.heading, 'x')} - {previous_angle}", 2 * math.pi
        )
        forward, lateral = _format_rotation(
            f"x[{x}] - p[{x}]", f"x[{y}] - p[{y}]", f"-({previous_angle} + 0.5 * {measured_turn})"
        )
        increments_in_world = _format_rotation(
            self._add_increment(forward, motion.real, motion),
            self._add_increment(lateral, motion.imag, motion),
            f"{previous_angle} + 0.5 * {turn}",
        )
        for index, increment in zip((x, y), increments_in_world, strict=True):
            self._replace_state(index, f"p[{index}] + {increment}")

    def integrate_heading(self, heading: Heading) -> str:
        """Replace the heading by its increments, and return the increment [rad] in the inverse."""
        if len(heading.indices) == 1:
            increment = self.integrate_state(heading.indices[0], 2 * math.pi / abs(heading.radians_per_unit))
            return f"({heading.radians_per_unit!r} * {increment})"
        angle = _format_heading(heading, "x")
        previous_angle = _format_heading(heading, "p")
        increments = heading.compute_increments(self._velocities.windows)
        turn = self._add_increment(_format_wrapped(f"{angle} - {previous_angle}", 2 * math.pi), increments)
        # A quaternion is a tilt about a horizontal axis, followed by a rotation about the vertical one.
        half_angle = f"0.5 * ({previous_angle} + {turn})"
        w, z, *tilt_indices = heading.indices
        untilted_norm = "1"
        if tilt_indices:
            tilt_x, tilt_y = self._rotate_vector(tilt_indices, f"0.5 * {angle}", half_angle)
            untilted_norm = f"sqrt(abs(1 - {tilt_x} ** 2 - {tilt_y} ** 2))"
        self._replace_state(w, f"{untilted_norm} * cos({half_angle})")
        self._replace_state(z, f"{untilted_norm} * sin({half_angle})")
        return turn

    def _rotate_vector(
        self, indices: Sequence[int], measured_angle: str, forecast_angle: str
    ) -> tuple[str, str]:
        """Replace two states by their components in a rotated frame, and return those in the inverse."""
        x, y = indices
        forward, lateral = map(
            self._add_feature, _format_rotation(f"x[{x}]", f"x[{y}]", f"-({measured_angle})")
        )
        for index, component in zip(indices, _format_rotation(forward, lateral, forecast_angle), strict=True):
            self._replace_state(index, component)
        return forward, lateral

    def _add_increment(
        self, expression: str, increments: np.ndarray, motion: np.ndarray | None = None
    ) -> str:
        """Return an increment in the inverse: from a velocity if one gives it, or else as a new feature."""
        rule = self._velocities.fit_quadrature(increments, self._non_velocity_indices, motion)
        return self._format_quadrature(rule) if rule else self._add_feature(expression)

    def _format_quadrature(self, rule: Quadrature) -> str:
        index = rule.velocity_index
        return f"({rule.weight!r} * ({self._states[index]}) + {rule.previous_weight!r} * p[{index}])"

    def _add_feature(self, expression: str) -> str:
        """Append a feature, and return its reference in the inverse."""
        key = f"feature{sum(key.startswith('feature') for key in self._features)}"
        self._features[key] = expression
        return f"{{{key}}}"

    def _replace_state(self, index: int, expression: str) -> None:
        del self._features[f"state{index}"]
        self._states[index] = expression


def _format_heading(heading: Heading, row: str) -> str:
    """Return the expression of `Heading.compute_angles` on the row "x" or "p"."""
    if len(heading.indices) == 1:
        return f"({heading.radians_per_unit!r} * {row}[{heading.indices[0]}])"
    return f"(2 * atan2({row}[{heading.indices[1]}], {row}[{heading.indices[0]}]))"


def _format_wrapped(change: str, period: float) -> str:
    """Return the expression of `change` without whole turns, if `period` is not 0."""
    if not period:
        return change
    phase = f"{2 * math.pi / period!r} * ({change})"
    return f"({period / (2 * math.pi)!r} * atan2(sin({phase}), cos({phase})))"


def _format_rotation(x: str, y: str, angle: str) -> tuple[str, str]:
    """Return the expressions of the vector (`x`, `y`), rotated counterclockwise by `angle`."""
    return (
        f"(cos({angle}) * ({x}) - sin({angle}) * ({y}))",
        f"(sin({angle}) * ({x}) + cos({angle}) * ({y}))",
    )
