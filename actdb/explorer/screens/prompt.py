"""One prompt with its tokens coloured, perhaps beside the same prompt of another run."""

from functools import partial

import pyarrow as pa

from actdb._util.errors import Error, notify
from actdb.explorer.address import Address
from actdb.explorer.layout import Card, Field, Link, Panel, Screen
from actdb.explorer.reader import Reader, import_in_turn
from actdb.explorer.screens.places import NO_RUNS, Place, choose_run, specs_of
from actdb.explorer.screens.token import token_panels
from actdb.explorer.screens.values import Value, unit_options
from actdb.probes.tables import Line
from actdb.query.holdings import in_order
from actdb.query.sql.quoting import literal
from actdb.query.sql.snapshot import Snapshot
from actdb.reports.attention_page import read_prompt
from actdb.reports.page import colours_of, pieces
from actdb.store.contents.vectors import load_vector
from actdb.store.format.columns import kind_of

_MOST_TOKENS = 2000  # that are coloured at a time


def screen(reader: Reader, address: Address) -> Screen:
    snapshot = reader.snapshot
    run, run_field = choose_run(snapshot, address)
    if not run:
        return Screen("Prompt", text=NO_RUNS)
    usual = {"loss": "predictions" in run.tables, "norm": run.arrays, "attention": run.attention, "none": True}
    value = Value(address.text("by", next(by for by, is_kept in usual.items() if is_kept)), address)
    places, prompt = [value.place(snapshot, run)], address.number("id")
    if beside := address.text("beside"):
        other = snapshot.contents.run(beside)
        places.append(Place(other, specs_of(snapshot, other), places[0].name))
    others = {"": "no other run"} | {one.name: one.name for one in in_order(snapshot.runs)}
    fields = [
        *(run_field, Field("id", "Prompt", prompt, kind="number"), *places[0].fields),
        *value.fields("Colour by", _options(snapshot)),
        Field("sql", "SQL", address.text("sql"), hint="relative_norm(act)", only_with="sql"),
        Field("beside", "Beside", beside, others),
        Field("pos", "", address.text("pos"), kind="hidden"),
    ]
    panels = [Panel("Tokens", partial(_cards, places, prompt, value))]
    if address.text("pos"):
        panels += token_panels(places[0], prompt, address)
    links = {"Layer (keys [ and ])": places[0].layer_links(address)}
    return Screen(f"Prompt {prompt} of {run.name}", panels, fields, links)


def _options(snapshot: Snapshot) -> dict[str, str]:
    options = {"norm": "the norm", "loss": "the loss", "entropy": "the next token's entropy"} | unit_options(snapshot)
    options |= {"attention": "a head's attention", "moved": "the distance between the runs"}
    of_tokens = [name for key, name in snapshot.columns.items() if key not in snapshot.prompt_columns]
    return (
        options
        | {f"column:{name}": f"the column {name}" for name in of_tokens}
        | {"sql": "a SQL expression", "none": "nothing"}
    )


def _cards(places: list[Place], prompt: int, value: Value, reader: Reader) -> list[Card]:
    address, card, found = value.address, Card(is_side_by_side=True), []
    for place in places:
        other = next((one for one in places if one is not place), None)
        text, tokens = read_prompt(reader.session, place.run.name, prompt)
        if not tokens:
            raise Error(f"Run {place.run.name!r} has no prompt {prompt}. Find one under Prompts.")
        try:
            values, caption = _values(reader, value, place, other, prompt, card)
        except Error as error:  # the text is still worth seeing
            values, caption = {}, ""
            notify(str(error))
        tokens = [Line(token, value=values.get(token["pos"])) for token in tokens]
        found.append((place, other, " · ".join(filter(None, [place.run.name, caption])), text, tokens))
    paint, card.legend = colours_of([token["value"] for *_, tokens in found for token in tokens])
    chosen = address.number_if_any("pos")
    start = (chosen or 0) // _MOST_TOKENS * _MOST_TOKENS
    for place, other, caption, text, tokens in found:
        shown = [token for token in tokens if start <= token["pos"] < start + _MOST_TOKENS] or tokens[-1:]
        parts = list(pieces(text, shown, paint))
        for end in (0, -1):  # uncoloured text would look like values of 0
            if shown[end] is not tokens[end] and "pos" not in parts[end]:
                parts[end] = {"text": " … "}
        for part in (part for part in parts if "pos" in part):
            # A token of the second run leads to that run, with the first beside it.
            runs = {"run": place.run.name, "beside": other and other.run.name}
            part["href"] = address.with_(**runs, at=place.name, pos=part["pos"][-1])
            part["is_current"] = place is places[0] and chosen in part["pos"]
        card.prompts.append({"caption": caption, "pieces": parts})
    card.text = "" if chosen is not None else "Choose a token for its features, its attention and its nearest rows."
    steps = [*_neighbours(reader, places[0], prompt, address), *_stretches(address, found[0][-1], start)]
    return [Card(links=steps), card]


def _values(
    reader: Reader, value: Value, place: Place, other: Place | None, prompt: int, card: Card
) -> tuple[dict[int, object], str]:
    """By position, with a caption. The code that gives them is added to the card."""
    if value.kind == "none":
        card.sql = f"FROM tokens WHERE run = {literal(place.run.name)} AND prompt_id = {prompt}"
        return {}, ""
    if pool := value.pool(reader.snapshot):
        top_shares = import_in_turn("actdb.probes.shares").top_shares
        condition = f"{place.condition} AND prompt_id = {prompt}"
        rows, saved = reader.rows(condition), load_vector(reader.store, value.name)
        shares, _ = top_shares(saved, rows, _MOST_TOKENS)
        table = rows.with_relation(shares).metadata(["pos_start", "pos", "share", "score"])
        card.python += f"db.show({condition!r}, probe={value.name!r})\n"
        scores = ", ".join(f"{score:.3g}" for score in table["score"].unique().to_pylist())
        about = f"shares of {value.caption(reader, place)}, which is {scores} by {pool}"
        about += f"; the threshold is {saved.origin.get('threshold', 0):.3g}"
        return _by_position(table.rename_columns({"share": "value"})), about
    query = value.of_prompt(reader, place, prompt, other)
    values = _by_position(reader.table(query))
    card.sql = f"({card.sql})\nUNION ALL\n({query})" if card.sql else query
    return values, value.caption(reader, place)


def _neighbours(reader: Reader, place: Place, prompt: int, address: Address) -> list[Link]:
    """Imported prompts may have any numbers."""
    found = reader.table(f"""
        SELECT max(prompt_id) FILTER (prompt_id < {prompt}), min(prompt_id) FILTER (prompt_id > {prompt})
        FROM prompts WHERE {reader.snapshot.of_dataset(place.run)}""")
    before, after = (column[0].as_py() for column in found.columns)
    steps = [("previous prompt (key ,)", before, ","), ("next prompt (key .)", after, ".")]
    return [Link(text, address.with_(id=number, pos=None), key) for text, number, key in steps if number is not None]


def _by_position(table: pa.Table) -> dict[int, object]:
    as_shown = float if kind_of(table["value"].type) in ("integer", "float") else str
    return {
        pos: as_shown(line["value"])
        for line in table.to_pylist()
        for pos in range(line.get("pos_start", line["pos"]), line["pos"] + 1)
        if line["value"] is not None
    }


def _stretches(address: Address, tokens: list[Line], start: int) -> list[Link]:
    """Of a long prompt."""
    starts = sorted({token["pos"] // _MOST_TOKENS * _MOST_TOKENS for token in tokens})
    links = [Link(f"from token {first:,}", address.with_(pos=first), is_current=first == start) for first in starts]
    return links if len(links) > 1 else []
