"""Expressions: each evaluator against Python's own arithmetic."""

import math

import numpy as np
import pytest

from koopman_ros.models.coordinates import CoordinateChange
from koopman_ros.models.expressions import FUNCTIONS, Program
from koopman_ros.models.kernels.coordinates import TransformedKernel

EXPRESSIONS = [
    "a - -2 * b / (3 + a ** 2)",
    "-b ** 3 + a ** -2 + abs(a) ** 1.5 + pi",
    "sin(a) * cos(b) + tanh(a - b) + exp(b) + log(1 + a * a)",
    "sqrt(abs(b)) * sign(a) + atan2(a, b)",
]
ROWS = np.random.default_rng(0).normal(size=(20, 2))


@pytest.mark.parametrize("text", EXPRESSIONS)
def test_numpy_and_the_kernel_equal_python(text):
    namespace = {name: getattr(math, name, None) for name in FUNCTIONS}
    namespace |= {"abs": abs, "sign": np.sign, "pi": math.pi}
    expected = [eval(text, namespace, {"a": a, "b": b}) for a, b in ROWS.tolist()]
    program = Program.compile([text], ["a", "b"])
    kernel = TransformedKernel(
        CoordinateChange(program.to_text(), ["x[0]"]), len(ROWS), lambda features, _: features
    )

    np.testing.assert_allclose(program.evaluate_rows(ROWS, ROWS)[:, 0], expected, rtol=1e-12)
    np.testing.assert_allclose(kernel(ROWS[None], np.empty((1, 20, 0)))[0, :, 0], expected, rtol=1e-12)
