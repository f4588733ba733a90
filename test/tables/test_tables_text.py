"""Text tables in any dialect give the same columns, or an error that names the ambiguity."""

import numpy as np
import pytest
from table_logs import select_defaults

from koopman_ros.errors import KoopmanError
from koopman_ros.tables import limits as table_limits
from koopman_ros.tables.table import read_tables

VALUES = np.random.default_rng(0).normal(size=(12, 2)).round(4)
HEADER = "time,angle,torque"
ROWS = [f"{k / 100:.2f},{a:.4f},{b:.4f}" for k, (a, b) in enumerate(VALUES)]
REFERENCE_CSV = "\n".join([HEADER, *ROWS]) + "\n"
DECIMAL_COMMA_CSV = REFERENCE_CSV.replace(",", ";").replace(".", ",")


@pytest.fixture
def read_table(tmp_path):
    def read_table(text, **options):
        path = tmp_path / "log.csv"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        (table,) = read_tables(path, **options)
        return table

    return read_table


def format_timed_csv(name, stamps):
    return f"{name},q\n" + "".join(f"{stamp},{k % 3}.5\n" for k, stamp in enumerate(stamps))


def quote_cells(text, separator):
    return "".join(
        ",".join(f'"{cell}"' for cell in line.split(separator)) + "\n" for line in text.splitlines()
    )


DIALECTS = {
    "clean": REFERENCE_CSV,
    "semicolons": REFERENCE_CSV.replace(",", ";"),
    "decimal commas": DECIMAL_COMMA_CSV,
    "decimal commas and tabs": DECIMAL_COMMA_CSV.replace(";", "\t"),
    "decimal commas in quotes": quote_cells(DECIMAL_COMMA_CSV, ";"),
    "quotes": quote_cells(REFERENCE_CSV, ","),
    "tabs": REFERENCE_CSV.replace(",", "\t"),
    "aligned": "  " + REFERENCE_CSV.replace(",", "    ").replace("\n", "\n  "),
    "spaces after commas": REFERENCE_CSV.replace(",", ", "),
    "savetxt": "# " + REFERENCE_CSV.replace(",", " "),
    "byte-order mark": "\ufeff" + REFERENCE_CSV,
    "crlf": REFERENCE_CSV.replace("\n", "\r\n"),
    "title lines": 'Arm log, day 2, 5" link\nRate,100\n\n' + REFERENCE_CSV,
    "padded title": "Arm log;;\n;;\n" + DECIMAL_COMMA_CSV,
    "separator hint": "sep=;\n" + DECIMAL_COMMA_CSV,
    "blank rows": REFERENCE_CSV.replace("\n", "\n\n") + ",,\n  \n",
    "trailing commas": REFERENCE_CSV.replace("\n", ",,\n"),
    "trailing commas in rows only": "\n".join([HEADER, *(row + "," for row in ROWS)]),
    "comments": "\n".join(["# by hand", HEADER, *ROWS[:5], "# paused", *ROWS[5:]]),
    "repeated header": "\n".join([HEADER, *ROWS[:5], HEADER, *ROWS[5:]]),
    "row index": "\n".join(["," + HEADER, *(f"{k},{row}" for k, row in enumerate(ROWS))]),
    "newest first": "\n".join([HEADER, *ROWS[::-1]]),
    "typographic minus": REFERENCE_CSV.replace("-", "−"),
    "truncated": REFERENCE_CSV + "0.12,0.3",
    "combined": "\ufeffArm log\r\n\r\n" + DECIMAL_COMMA_CSV.replace("\n", ";\r\n") + "\r\n",
}


@pytest.mark.parametrize("dialect", DIALECTS)
def test_dialect_gives_the_reference_columns(read_table, dialect):
    table = read_table(DIALECTS[dialect])
    assert (table.time_column, *select_defaults(table)) == (
        "time",
        ["angle", "torque"],
        [],
    )
    assert table.stamps_ns.tolist() == [k * 10**7 for k in range(12)]
    np.testing.assert_allclose(np.c_[table.columns["angle"], table.columns["torque"]], VALUES, rtol=1e-14)


@pytest.mark.parametrize(
    ("text", "expected_error"),
    [
        ("", "no rows of numbers"),
        (HEADER, "no rows of numbers"),
        (REFERENCE_CSV.encode("utf-16"), "UTF-8"),
        (REFERENCE_CSV.replace(".", ","), "names 3 columns but the rows have 6"),
        ("angle\n0,5\n1,25\n2,5\n", "two columns or one with a decimal comma"),
        ('a,b\n"1,234",5.5\n"2,500",6.5\n', "'1,234' in line 2 may contain"),
        ("a;b\n1.234;5,5\n2.500;6,5\n900;7,5\n", "'1.234' in line 2 may contain"),
        (REFERENCE_CSV + "0.12,broken,1\n", "'broken' in line 14"),
        ("\n".join(["0.00,about 1.5,2.5", *ROWS[1:]]), "'about 1.5' in line 1"),
        ("time,angle\n0.0,about 1.5\n0.1,1.5\n0.2,2.5\n0.3,1.5\n", "'about 1.5' in line 2"),
        (REFERENCE_CSV + "Total,1.5,2.5\n", "'Total' in line 14"),
        ("\n".join([HEADER, *ROWS[:5], "0.05,1,2,3", *ROWS[6:]]), "line 7 has more cells"),
        ("\n".join([HEADER, *ROWS * 40, "0.05,1,2,,3", *ROWS]), "line"),
        (REFERENCE_CSV.replace("torque", "angle"), "two columns named 'angle'"),
        (format_timed_csv("time", range(0, 200, 20)), "may be s, ms, us or ns"),
        (format_timed_csv("time", [f"0{k}/02/2024 10:00:00" for k in range(1, 9)]), "day or the month"),
        ("time\n0.1\n0.2\n", "besides time"),
    ],
)
def test_error_names_the_cause_in_one_line(read_table, text, expected_error):
    with pytest.raises(KoopmanError, match=expected_error) as error:
        read_table(text)
    assert "\n" not in str(error.value)


def test_decimal_commas_after_the_sampled_lines_are_parsed(read_table):
    table = read_table("a;b\n" + "0;1\n" * 400 + "0,125;1,5\n")
    assert (table.columns["a"][-1], table.columns["b"][-1]) == (0.125, 1.5)


@pytest.mark.parametrize(
    ("name", "stamp_format", "first", "step"),
    [
        ("stamp", "1713992942.{k}53110123", 1713992942_053110123, 10**8),
        ("stamp", "1713992942.{k}53111", 1713992942_053111000, 10**8),
        ("timestamp", "17139929426{k}3", 1713992942_603000000, 10**7),
        ("timestamp", "17139929426{k}3110", 1713992942_603110000, 10**7),
        ("%time", "17139929426{k}3110123", 1713992942_603110123, 10**7),
        ("Time (ms)", "{k}0", 0, 10**7),
        ("time_us", "{k}000", 0, 10**6),
        ("t", "0.{k}", 0, 10**8),
        ("when", "2024-04-24T23:09:02.{k}00000001+02:00", 1713992942_000000001, 10**8),
        ("clock", "00:01:0{k}.5", 60_500000000, 10**9),
    ],
)
def test_stamps_are_exact(read_table, name, stamp_format, first, step):
    table = read_table(format_timed_csv(name, [stamp_format.format(k=k) for k in range(10)]))
    assert table.stamps_ns.tolist() == [first + k * step for k in range(10)]
    assert select_defaults(table).state_names == ["q"]


def test_sec_and_nanosec_columns_are_combined(read_table):
    stamps = [1713992942_000000007 + k * 10**8 for k in range(30)]
    table = read_table(
        format_timed_csv(
            "header.stamp.sec,header.stamp.nanosec", [f"{s // 10**9},{s % 10**9}" for s in stamps]
        )
    )
    assert (table.stamps_ns.tolist(), select_defaults(table).state_names) == (stamps, ["q"])


def test_unit_row_is_appended_to_the_column_names(read_table):
    table = read_table("time,angle\nms,rad\n0,0.5\n20,0.25\n40,0.5\n")
    assert (table.stamps_ns.tolist(), select_defaults(table).state_names) == (
        [0, 2 * 10**7, 4 * 10**7],
        ["angle [rad]"],
    )


def test_unnamed_time_column_with_jitter_is_detected(read_table):
    time = 838.465 + np.cumsum(np.random.default_rng(1).choice([0.002, 0.01, 0.01, 0.01, 0.012, 0.016], 200))
    table = read_table("".join(f"{t:.4f},-0.0000,{np.sin(t):.4f}\n" for t in time))
    assert (table.time_column, select_defaults(table).state_names) == ("0", ["1", "2"])
    np.testing.assert_allclose(table.stamps_ns / 1e9, time, atol=1e-9)


@pytest.mark.parametrize("header", ["", "T,q\n"])
def test_increasing_signal_is_not_a_time_column(read_table, header):
    table = read_table(header + "".join(f"{20 - np.exp(-k / 50):.6f},{k % 3}.5\n" for k in range(200)))
    assert (table.stamps_ns, table.dt, len(select_defaults(table).state_names)) == (None, None, 2)


def test_time_option_overrides_detection(read_table):
    text = format_timed_csv("tick", range(0, 200, 20))
    with pytest.raises(KoopmanError, match="may be time in s, ms, us or ns; give --time 'tick:UNIT'"):
        read_table(text)
    assert read_table(text, time="tick:ms").stamps_ns[1] == 2 * 10**7
    assert read_table(REFERENCE_CSV, time="none").stamps_ns is None
    with pytest.raises(KoopmanError, match="did you mean 'tick'"):
        read_table(text, time="tock")


def test_split_columns_and_a_single_cell_time_step_are_recognised(read_table):
    table = read_table(
        '"uEst","uVal","yEst","yVal","Ts",\n3.2,0.9,5.2,4.9,4,\n3.1,1,5.3,4.8,,\n3,1.1,5.4,4.7,,\n\n'
    )
    assert (table.dt, *select_defaults(table)) == (4, ["yEst"], ["uEst"])
    assert {name: len(values) for name, values in table.columns.items()} == dict.fromkeys(
        ["uEst", "uVal", "yEst", "yVal"], 3
    )


def test_boolean_text_and_missing_cells_are_converted(read_table):
    table = read_table(
        "t,gait,contact,q\n0.0,walk,true,1.5\n0.1,walk,false,\n,walk,true,2\n0.3,trot,,#DIV/0!\n"
    )
    np.testing.assert_equal(
        table.columns, {"t": [0, 0.1, 0.3], "contact": [1, 0, np.nan], "q": [1.5, np.nan, np.nan]}
    )
    assert "gait" in table.notes[0] and "1 rows that have no time" in table.notes[-1]


def test_episode_column_splits_the_file(tmp_path):
    (tmp_path / "runs.csv").write_text("episode,q\n0,1.5\n0,2\n0,3\n1,4\n1,5\n")
    tables = read_tables(tmp_path / "runs.csv")
    assert [table.columns["q"].tolist() for table in tables] == [[1.5, 2, 3], [4, 5]]


def test_limits_are_checked_before_parsing(read_table, monkeypatch):
    monkeypatch.setattr("pandas.read_csv", None)
    with pytest.raises(KoopmanError, match="columns, and the limit is 4,096"):
        read_table(("1," * 5000 + "\n") * 3)
    monkeypatch.setattr(table_limits, "MAX_ROWS", 100)
    with pytest.raises(KoopmanError, match="rows, and the limit is 100"):
        read_table("\n".join(ROWS * 100))


def test_consecutive_integer_times_without_a_unit_default_to_seconds_with_a_note(read_table):
    assert "--time 'time:ms'" in read_table("time,angle\n0,0.5\n1,0.25\n2,0.5\n").notes[-1]
    assert read_table("time,angle\n0,0.5\n0.5,0.25\n1,0.5\n").notes == ["Time is column 'time', in s."]
