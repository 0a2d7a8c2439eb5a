"""What CSV and JSON output hold is what the query gave."""

import csv
import io
import json
import sys
from decimal import Decimal

import duckdb
import pyarrow as pa
import pytest

import actdb
from actdb.cli.output import Format, emit


def written(table, format, tmp_path):
    emit(table.schema, table.to_batches(), format, tmp_path / "out")
    return (tmp_path / "out").read_bytes().decode()


def as_json(query, tmp_path):
    text = written(duckdb.connect().sql(query).to_arrow_table(), Format.json, tmp_path)
    return json.loads(text, parse_float=Decimal, parse_constant=pytest.fail)[0]


def test_no_character_breaks_a_row_or_a_cell(tmp_path):
    line_ends = [char for char in map(chr, range(0x3000)) if len(f"a{char}b".splitlines()) == 2]
    texts = [f"a{char}=2+2" for char in [*line_ends, "\r\n", ",", ";", "\t", '"']]
    text = written(pa.table({"a\rb": texts}), Format.csv, tmp_path)
    for delimiter in ",;\t":
        assert list(csv.reader(io.StringIO(text, newline=""), delimiter=delimiter)) == [[t] for t in ["a\rb", *texts]]
    assert all(f'"a{char}=2+2"' in text for char in line_ends)


def test_csv_tells_empty_text_from_null_and_loses_no_row(tmp_path):
    table = pa.table({"a": ["", None], "b": [b"=1", None], "c": [[0.5, None], None], "d": [-1.5, float("nan")]})
    assert written(table, Format.csv, tmp_path) == 'a,b,c,d\n"",\'=1,"[0.5, null]",-1.5\n,,,nan\n'
    assert written(pa.table({"a": [None, 1]}), Format.csv, tmp_path) == 'a\n""\n1\n'


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        (f"{2**127 - 1}::HUGEINT", 2**127 - 1),
        (f"{2**64 - 1}::UBIGINT", 2**64 - 1),
        ("[{'a': 0.1234567890123456789012345678}]", [{"a": Decimal("0.1234567890123456789012345678")}]),
        ("0.1::DOUBLE + 0.2", Decimal(repr(0.1 + 0.2))),
        (f"'{sys.float_info.max}'::DOUBLE", Decimal(repr(sys.float_info.max))),
        ("['nan'::DOUBLE, '-inf'::DOUBLE]", [None, None]),
        ("'2020-01-02 03:04:05.123456789'::TIMESTAMP_NS", "2020-01-02 03:04:05.123456789"),
        ("INTERVAL '1 month 2 days 3 seconds'", [1, 2, 3_000_000_000]),
        ("MAP {1: true}", [[1, True]]),
    ],
)
def test_json_is_exact(expression, expected, tmp_path):
    assert as_json(f"SELECT {expression} AS v", tmp_path) == {"v": expected}


def test_bytes_can_be_cast_back(tmp_path):
    text = as_json(f"SELECT unhex('{bytes(range(256)).hex()}') AS v", tmp_path)["v"]
    assert duckdb.connect().execute("SELECT ?::BLOB", [text]).fetchall() == [(bytes(range(256)),)]


def test_a_repeated_name_takes_no_other_columns(tmp_path):
    assert as_json("SELECT 1 AS n, 2 AS n, 3 AS n_1", tmp_path) == {"n": 1, "n_2": 2, "n_1": 3}


def test_a_date_that_python_cannot_hold_is_refused(tmp_path):
    with pytest.raises(actdb.Error, match="Column 'day' .* Cast it to VARCHAR"):
        as_json("SELECT 'infinity'::DATE AS day", tmp_path)
    assert not list(tmp_path.iterdir())
