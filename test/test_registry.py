import subprocess
import sys

import pytest

import koopman_ros as kr
from koopman_ros.registry import Registry


def test_an_entry_point_of_another_package_is_found(tmp_path, monkeypatch):
    (tmp_path / "other_package.py").write_text("GEAR = 42")
    metadata_directory = tmp_path / "other_package-1.dist-info"
    metadata_directory.mkdir()
    (metadata_directory / "METADATA").write_text("Name: other-package\nVersion: 1\n")
    (metadata_directory / "entry_points.txt").write_text("[koopman_ros.parts]\ngear = other_package:GEAR\n")
    monkeypatch.syspath_prepend(tmp_path)
    registry = Registry("part", "koopman_ros.parts", {"pi": "math:pi"})

    assert registry["gear"] == 42
    assert list(registry) == ["pi", "gear"]


def test_unknown_and_repeated_names_are_refused():
    registry = Registry("part", "koopman_ros.parts", {"wheel": "math:pi"})
    with pytest.raises(kr.KoopmanError, match="unknown part 'weel'; did you mean 'wheel'"):
        registry["weel"]
    with pytest.raises(kr.KoopmanError, match="'wheel' is already registered"):
        registry.register("wheel", 1)


def test_public_names_resolve_without_torch_rclpy_or_pybullet():
    script = """
import sys
import koopman_ros as kr
import koopman_ros.extensions

assert len([getattr(kr, name) for name in kr.__all__]) > 20
print(sorted({"torch", "rclpy", "pybullet"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"
