"""package.xml declares what the source imports, so that `rosdep install` provides it."""

import re
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).parents[1]


def read_declared_dependencies():
    return {element.text for element in ElementTree.parse(ROOT / "package.xml").iter("exec_depend")}


def test_every_imported_interface_package_is_declared():
    source = "\n".join(path.read_text("utf-8") for path in (ROOT / "src").rglob("*.py"))
    imported = set(re.findall(r"^\s*from (\w+)\.(?:msg|srv) import", source, re.MULTILINE))

    assert "sensor_msgs" in imported
    assert imported <= read_declared_dependencies()


def test_python_dependencies_that_ros_builds_against_are_declared():
    assert {"python3-numpy", "python3-yaml", "python3-venv"} <= read_declared_dependencies()
