"""A run's prompts, found by their text or by SQL."""

from functools import partial

from actdb.explorer.address import Address, href
from actdb.explorer.layout import Card, Field, Link, Panel, Screen
from actdb.explorer.reader import Reader
from actdb.explorer.screens.places import NO_RUNS, choose_run
from actdb.query.sql.quoting import identifier, literal
from actdb.store.format.records import Run

_PAGE_LINES = 50
_MOST_COLUMNS = 8


def screen(reader: Reader, address: Address) -> Screen:
    run, run_field = choose_run(reader.snapshot, address)
    if not run:
        return Screen("Prompts", text=NO_RUNS)
    example = "layer = 3 AND norm(act) > 20" if run.arrays else "token = ' the'"
    fields = [
        run_field,
        Field("text", "Text that it holds", address.text("text")),
        Field(
            "where",
            f"SQL that one of its {'rows' if run.arrays else 'tokens'} meets",
            address.text("where"),
            hint=example,
        ),
    ]
    return Screen("Prompts", [Panel(f"In {run.name}", partial(_cards, address, run))], fields)


def _cards(address: Address, run: Run, reader: Reader) -> list[Card]:
    snapshot, start = reader.snapshot, address.number("start")
    conditions = [snapshot.of_dataset(run)]
    if text := address.text("text"):
        conditions.append(f"contains(lower(text), lower({literal(text)}))")
    if where := address.text("where").strip():
        own = f"run = {literal(run.name)} AND {reader.checked(where)}"
        conditions.append(
            f"prompt_id IN (SELECT prompt_id FROM {'activations' if run.arrays else 'tokens'} WHERE {own})"
        )
    files = [snapshot.prompt_files[run.dataset], *(file for file in snapshot.label_files(run) if not file.token_ids)]
    own_columns = list(dict.fromkeys(snapshot.columns[name] for file in files for name in file.columns))
    names = ", ".join(["prompt_id", "text", *map(identifier, own_columns[:_MOST_COLUMNS])])
    query = f"SELECT {names} FROM prompts\nWHERE {' AND '.join(conditions)}\nORDER BY prompt_id"
    query += f" LIMIT {_PAGE_LINES + 1} OFFSET {start}"
    lines = reader.lines(query)
    links = [Link("Earlier", address.with_(start=max(start - _PAGE_LINES, 0)), "[")] if start else []
    if len(lines) > _PAGE_LINES:
        links.append(Link("More", address.with_(start=start + _PAGE_LINES), "]"))
    for line in lines:
        line["text"] = Link(line["text"] or "(no text)", href("prompt", run=run.name, id=line["prompt_id"]))
    return [Card("" if lines else "No prompt matches.", lines=lines[:_PAGE_LINES], links=links, sql=query)]
