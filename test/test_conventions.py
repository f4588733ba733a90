"""Conventions of the source that ruff and mypy have no rule for."""

import ast
from pathlib import Path

import pytest

SOURCE_DIRECTORY = Path(__file__).parents[1] / "src" / "koopman_ros"
PACKAGES = sorted(path.parent.name for path in SOURCE_DIRECTORY.glob("*/__init__.py"))


def find_violations(source):
    """Yields the line number and a description of each violation."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Assign) and all(
            isinstance(side, ast.Tuple) for side in (node.targets[0], node.value)
        ):
            yield node.lineno, "several assignments in one statement"
        if isinstance(node, ast.FunctionDef) and (node.name.startswith("__") or node.name[0] != "_"):
            arguments = [*node.args.posonlyargs, *node.args.args, *node.args.kwonlyargs]
            annotations = filter(None, [node.returns, *(argument.annotation for argument in arguments)])
            names = [name for annotation in annotations for name in ast.walk(annotation)]
            if any(isinstance(name, ast.Name) and name.id == "Any" for name in names):
                yield node.lineno, f"Any in the signature of {node.name}"


def test_violations_are_detected():
    source = "a, b = 1, 2\ndef read(x: list[Any]): ...\ndef train(**settings: Any): ...\na, b = pair"
    assert [line_number for line_number, _ in find_violations(source)] == [1, 2]


@pytest.mark.parametrize("pattern", ["*.py", *(f"{package}/**/*.py" for package in PACKAGES)])
def test_source_follows_the_conventions(pattern):
    violations = [
        f"{path.relative_to(SOURCE_DIRECTORY)}:{line_number}: {description}"
        for path in SOURCE_DIRECTORY.glob(pattern)
        for line_number, description in find_violations(path.read_text("utf-8"))
    ]
    assert not violations, "\n".join(violations)
