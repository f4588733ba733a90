"""YAML settings files that are invalid, or expensive to expand."""

import pytest

from koopman_ros.errors import KoopmanError
from koopman_ros.io.settings import Settings


class ExampleSettings(Settings):
    seed: int = 0
    directory: str = ""
    limits: dict[str, float] = {}  # noqa: RUF012 - pydantic copies defaults
    rate_limits: dict[str, float] = {}  # noqa: RUF012


def create_alias_chain(level_count, width):
    levels = [f"&a0 [{', '.join('1' * width)}]"]
    levels += [f"&a{level} [{', '.join([f'*a{level - 1}'] * width)}]" for level in range(1, level_count)]
    return f"seed: [{', '.join(levels)}]"


@pytest.fixture
def load_text(tmp_path):
    def load_text(text):
        path = tmp_path / "settings.yaml"
        path.write_text(text)
        return ExampleSettings.load(path)

    return load_text


INVALID_FILES = {
    "repeated key": (
        "limits: {torque: 1}\nseed: 1\nlimits: {speed: 2}",
        "line 3: the key 'limits' of line 1",
    ),
    "repeated nested key": ("limits:\n  torque: 1\n  'torque': 9", "'torque' of line 2 is repeated"),
    "deep nesting": ("seed: " + "[" * 3000 + "]" * 3000, "nesting depth exceeds 32"),
    "deep aliases": (create_alias_chain(3000, 1), "nesting depth exceeds 32"),
    "invalid date": ("seed: 2024-13-45", "'seed' is '2024-13-45'"),
    "invalid tagged value": ("seed: !!bool maybe", "line 1: a value is not a valid bool"),
    "huge integer": ("directory: 0x" + "f" * 5000, "over 1000 bits"),
    "many aliases": (create_alias_chain(6, 9), "aliases expanded"),
    "some aliases": (create_alias_chain(4, 9), "setting 'seed' is"),
    "recursive alias": ("seed: &a [*a]", "contains it"),
    "long value": ("seed: " + "x" * 50_000, "setting 'seed' is"),
    "long key": ("? " + "x" * 50_000 + "\n: 1", "unknown setting"),
}


@pytest.mark.parametrize("case", INVALID_FILES)
def test_invalid_file_gives_one_short_line(load_text, case):
    text, cause = INVALID_FILES[case]
    with pytest.raises(KoopmanError) as error:
        load_text(text)
    message = str(error.value)
    assert len(message) < 500
    assert "\n" not in message
    assert cause in message


def test_merge_key_may_be_overridden(load_text):
    settings = load_text("limits: &base {a: 1, b: 2}\nrate_limits: {<<: *base, b: 3}")
    assert settings.rate_limits == {"a": 1, "b": 3}


def test_date_is_a_string(load_text):
    assert load_text("directory: 2026-01-05").directory == "2026-01-05"
