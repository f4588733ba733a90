"""The generator of synthetic ground motions, and the reader of recorded ones."""

import numpy as np
import pytest

from koopman_ros.errors import KoopmanError
from koopman_ros.plants import load_config
from koopman_ros.plants.structure import synthetic_motion
from koopman_ros.plants.structure.records import read_record

G = 9.80665
VALUES = [0.0012, -0.025, 0.31, -0.2, -0.004, 0.05, 0.0]
PEER_HEADER = "PEER STRONG MOTION DATABASE RECORD\nA place, 090\nACCELERATION TIME SERIES IN UNITS OF G\n"
AT2_VALUES = (
    "   .1200000E-02  -.2500000E-01   .3100000E+00-.2000000E+00  -.4000000E-02\n   .5000000E-01   .0E+00\n"
)
AT2_TEXT = PEER_HEADER + "NPTS=      7, DT=   .0200 SEC,  \n" + AT2_VALUES


def generate_motions(count, **ranges):
    config = load_config("structure", {"motions": ranges})
    return [synthetic_motion(config.motions, seed) for seed in range(count)]


def compute_velocity(motion):
    return np.cumsum(motion.acceleration) * motion.dt


def compute_median_velocity_ratio(motions):
    """Return the median of the peak velocity [m/s] over the peak acceleration [g]."""
    return np.median([abs(compute_velocity(motion)).max() / motion.peak for motion in motions])


def test_motions_are_deterministic_cover_the_peak_range_and_end_at_rest():
    motions = generate_motions(60)
    np.testing.assert_equal(motions[0].acceleration, generate_motions(1)[0].acceleration)
    peaks = sorted(motion.peak for motion in motions)
    assert 0.05 <= peaks[0] < 0.08
    assert 0.7 < peaks[-1] <= 0.9
    for motion in motions:
        speeds = abs(compute_velocity(motion))
        assert speeds[-1] / speeds.max() < 0.15


def test_site_frequency_and_strong_duration_match_the_settings():
    site = {"site_frequency": [3, 3], "site_damping": [0.1, 0.1], "frequency_drift": [1, 1]}
    motions = generate_motions(20, **site, strong_duration=[10, 10], time_steps=[0.01], pulses={"share": 0})
    accelerations = np.array([motion.acceleration / motion.acceleration.std() for motion in motions])
    power = (abs(np.fft.rfft(accelerations)) ** 2).mean(axis=0)
    assert np.fft.rfftfreq(3001, 0.01)[power.argmax()] == pytest.approx(3, abs=0.25)
    arias_intensity = np.cumsum(accelerations**2, axis=1) / (accelerations**2).sum(axis=1, keepdims=True)
    is_strong_motion = (arias_intensity > 0.05) & (arias_intensity < 0.95)
    assert is_strong_motion.sum(axis=1).mean() * 0.01 == pytest.approx(10, rel=0.1)


def test_pulses_increase_the_peak_velocity():
    far_field_ratio = compute_median_velocity_ratio(generate_motions(20, pulses={"share": 0}))
    near_fault_ratio = compute_median_velocity_ratio(generate_motions(20, pulses={"share": 1}))
    assert 0.5 < far_field_ratio < 1.5
    assert near_fault_ratio > 1.2 * far_field_ratio


def format_table(header="", scale=1.0, step=0.02, separator=","):
    """Return `VALUES` as delimited text, with a time column unless `step` is None."""
    text = header
    for k, value in enumerate(VALUES):
        time_field = f"{k * step:g}{separator}" if step else ""
        text += f"{time_field}{value * scale:.9g}\n"
    return text


def write_and_read_record(directory, text, name="record.txt", **options):
    (directory / name).write_bytes(text.encode())
    return read_record(directory / name, **options)


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (AT2_TEXT, {"name": "a.AT2"}),
        (PEER_HEADER + "7    0.0200    NPTS, DT\n" + AT2_VALUES, {"units": "g", "dt": 0.02}),
        ("\ufeff" + AT2_TEXT.replace("\n", "\r\n") + "  .0  .0\r\n\r\nEND\r\n", {}),
        (format_table("time,acc (g)\n"), {}),
        (format_table("Time [ms];a [m/s²]\n", G, 20, ";").replace(".", ","), {}),
        (format_table("time (s)  acc (cm/s/s)\n", 100 * G, separator="  "), {}),
        (format_table("# Station G. 4, units: gal\n", 100 * G, separator="\t"), {}),
        (format_table(scale=G, separator="   "), {"units": "m/s2"}),
        (format_table(scale=100 * G, step=None), {"units": "gal", "dt": 0.02}),
        (format_table("n,acc_g\n", step=1), {"dt": 0.02}),
        (format_table(scale=77), {"peak": 0.31}),
        (
            format_table("time,acc (g),vel (m/s)\n").replace("\n", ",9\n").replace("),9", ")"),
            {"column": "acc (g)"},
        ),
        (format_table(separator=" 7.5 "), {"column": 2, "units": "g"}),
        (format_table("t,station,acc_g\n", separator=",ELC,"), {}),
    ],
)
def test_all_formats_give_the_same_motion(tmp_path, text, options):
    motion = write_and_read_record(tmp_path, text, **options)
    assert motion.dt == pytest.approx(0.02)
    np.testing.assert_allclose(motion.acceleration, np.multiply(VALUES, G), rtol=1e-8)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (format_table(), {}, "--units"),
        (format_table("Recorded by U.S.G.S, site G\ntime,acc\n"), {}, "--units"),
        (format_table(step=None), {"units": "g"}, "--dt"),
        (format_table(step=20), {"units": "g"}, "--dt"),
        (AT2_TEXT, {"units": "gal"}, "specifies the units g"),
        (AT2_TEXT, {"dt": 0.01}, "0.02 s, not 0.01"),
        (AT2_TEXT[:-10], {}, "declares 7 samples"),
        (AT2_TEXT.replace(".31", "x31"), {}, "line 5"),
        (
            AT2_TEXT.replace("ACCELERATION", "VELOCITY").replace("OF G", "OF CM/S"),
            {"units": "gal"},
            "acceleration",
        ),
        (format_table("t,a (mm/s2)\n"), {"units": "m/s2"}, "is in mm/s2"),
        (format_table(scale=100 * G), {"units": "g"}, "above the plausible maximum"),
        (format_table().replace("0.06,-0.2\n", ""), {"units": "g"}, "not evenly spaced"),
        (format_table().replace("-0.2", ""), {"units": "g"}, "sample 4"),
        ("0,1,2\n0.1,2,3\n0.2,3,1\n", {"units": "g"}, "has 3 columns"),
        (format_table("t,up,ew\n", separator=",1,"), {"units": "g"}, "--column.*up, ew"),
        (format_table("t,up,ew\n", separator=",1,"), {"column": "z"}, "no acceleration column 'z'"),
        (AT2_TEXT, {"column": 1}, "omit --column"),
        (format_table(scale=0), {"peak": 1}, "identically zero"),
        (format_table(), {"peak": -1}, "above 0"),
        (format_table(), {"units": "ft"}, "choose from g, m/s2, gal"),
    ],
)
def test_ambiguous_or_malformed_record_is_rejected(tmp_path, text, options, message):
    with pytest.raises(KoopmanError, match=message):
        write_and_read_record(tmp_path, text, **options)


def test_record_that_is_not_utf8_is_rejected(tmp_path):
    path = tmp_path / "record.AT2"
    path.write_bytes(b"Ca\xf1on\n" + AT2_TEXT.encode())
    with pytest.raises(KoopmanError, match="not UTF-8"):
        read_record(path)
