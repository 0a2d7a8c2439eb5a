"""The user's own SQL, within limits on its rows and its time."""

import io
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq

from actdb._util.errors import Error, check_choice
from actdb.explorer.address import Address, href
from actdb.explorer.layout import Card, Field, Link, Panel, Screen
from actdb.explorer.reader import Reader
from actdb.explorer.screens.places import place_name
from actdb.query.sql.catalog import VIEW_NAMES
from actdb.query.sql.functions import FUNCTIONS, usage
from actdb.reports.text_formats import rows_of, unique_names, write_csv

_USUAL_QUERY = "SELECT run, checkpoint, edit, n_prompts, n_rows FROM runs"
_USUAL_ROWS, _MOST_ROWS, _MOST_IN_A_FILE = 200, 10_000, 1_000_000
_USUAL_SECONDS, _MOST_SECONDS = 30, 3600


def screen(reader: Reader, address: Address) -> Screen:
    fields = [
        Field("q", "A query. Ctrl+Enter runs it", _query(address), kind="lines"),
        Field("rows", "Most rows", address.text("rows", str(_USUAL_ROWS)), kind="number"),
        Field("seconds", "Most seconds", address.text("seconds", str(_USUAL_SECONDS)), kind="number"),
    ]
    try:
        result = Panel("Result", partial(_result, address), most_seconds(address))
    except Error as error:  # the form stays, with the query in it
        return Screen("SQL", fields=fields, text=str(error))
    return Screen("SQL", [result, Panel("Views and functions", _reference)], fields)


def most_seconds(address: Address) -> int:
    return max(address.number("seconds", _USUAL_SECONDS, _MOST_SECONDS), 1)


def _query(address: Address) -> str:
    return address.text("q", _USUAL_QUERY).replace("\r\n", "\n")  # as a form sends line breaks


def _table(address: Address, reader: Reader, limit: int) -> pa.Table:
    """With one line more, if there are more."""
    table = reader.table(_query(address), limit + 1)
    return table.rename_columns(unique_names(table.column_names))


def _result(address: Address, reader: Reader) -> list[Card]:
    limit = address.number("rows", _USUAL_ROWS, _MOST_ROWS)
    table = _table(address, reader, limit)
    lines = [dict(zip(table.column_names, row, strict=True)) for row in rows_of(table[:limit])]
    for line in lines:
        line |= {name: f"{value:.9g}" for name, value in line.items() if isinstance(value, float)}
        if isinstance(line.get("run"), str) and isinstance(line.get("prompt_id"), int):
            at = place_name(line.get("site", "resid_post"), line["layer"]) if "layer" in line else None
            own = href("prompt", run=line["run"], at=at, id=line["prompt_id"], pos=line.get("pos"))
            line["prompt_id"] = Link(line["prompt_id"], own)
    text = f"The first {limit:,} rows, of more." if len(table) > limit else f"Rows: {len(table):,}."
    asked = {"q": _query(address), "seconds": address.text("seconds")}
    links = [Link(f"Download as {name}", href(f"download/{name.lower()}", **asked)) for name in ("CSV", "Parquet")]
    return [Card(text, links=links), Card(lines=lines, python=f"db.sql({_query(address)!r}).df()")]


def _reference(reader: Reader) -> list[Card]:
    lines = [{"view": name, "columns": _columns(reader, name)} for name in VIEW_NAMES]
    return [Card(lines=[*lines, {"view": "(functions)", "columns": list(map(usage, FUNCTIONS))}])]


def _columns(reader: Reader, view: str) -> object:
    try:
        return reader.session.fetch(f"DESCRIBE {view}")["column_name"].to_pylist()
    except Error as error:  # a damaged file stops only the views that need it
        return str(error)


def as_file(address: Address, kind: str, reader: Reader) -> io.BytesIO:
    """All rows, or an error. A file with only some of them could pass for the whole."""
    check_choice("A download's format", kind, ["csv", "parquet"])
    table, file = _table(address, reader, _MOST_IN_A_FILE), io.BytesIO()
    if len(table) > _MOST_IN_A_FILE:
        raise Error(f"That is over {_MOST_IN_A_FILE:,} rows. Add a LIMIT, or use: actdb sql STORE QUERY -o FILE")
    if kind == "parquet":
        pq.write_table(table, file)
    else:
        text = io.TextIOWrapper(file, "utf-8", newline="")
        write_csv(table.column_names, table.to_batches(), text)
        text.detach()
    file.seek(0)
    return file
