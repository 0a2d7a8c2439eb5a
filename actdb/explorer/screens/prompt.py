"""One prompt with its tokens coloured, perhaps beside the same prompt of another run."""

from functools import partial

from actdb._util.errors import Error, notify
from actdb.explorer.address import Address
from actdb.explorer.layout import Card, Field, Link, Panel, Screen
from actdb.explorer.reader import Reader
from actdb.explorer.screens.places import NO_RUNS, Place, choose_run, specs_of
from actdb.explorer.screens.token import token_panels
from actdb.explorer.screens.values import Value, unit_options
from actdb.probes.tables import Line
from actdb.query.sql.snapshot import Snapshot
from actdb.reports.attention_page import read_prompt
from actdb.reports.page import colours_of, pieces
from actdb.store.format.columns import kind_of

_MOST_TOKENS = 2000  # that are coloured at a time


def screen(reader: Reader, address: Address) -> Screen:
    snapshot = reader.snapshot
    run, run_field = choose_run(snapshot, address)
    if not run:
        return Screen("Prompt", text=NO_RUNS)
    value = Value(address.text("by", "loss" if "predictions" in run.tables else "norm"), address)
    places, prompt = [value.place(snapshot, run)], address.number("id")
    if beside := address.text("beside"):
        other = snapshot.contents.run(beside)
        places.append(Place(other, specs_of(snapshot, other), places[0].name))
    others = {"": "no other run"} | {one.name: one.name for one in snapshot.runs}
    fields = [
        *(run_field, Field("id", "Prompt", prompt, kind="number"), *places[0].fields),
        *value.fields("Colour by", _options(snapshot)),
        Field("sql", "SQL", address.text("sql"), hint="relative_norm(act)", only_with="sql"),
        Field("beside", "Beside", beside, others),
    ]
    panels = [Panel("Tokens", partial(_cards, places, prompt, value))]
    if address.text("pos"):
        panels += token_panels(places[0], prompt, address)
    steps = [Link("previous", address.with_(id=prompt - 1, pos=None), ",")] if prompt else []
    steps.append(Link("next", address.with_(id=prompt + 1, pos=None), "."))
    links = {"Layer (keys [ and ])": places[0].layer_links(address), "Prompt (keys , and .)": steps}
    return Screen(f"Prompt {prompt} of {run.name}", panels, fields, links)


def _options(snapshot: Snapshot) -> dict[str, str]:
    options = {"norm": "the norm", "loss": "the loss", "entropy": "the next token's entropy"} | unit_options(snapshot)
    options |= {"attention": "a head's attention", "moved": "the distance between the runs"}
    of_tokens = [name for key, name in snapshot.columns.items() if key not in snapshot.prompt_columns]
    return options | {f"column:{name}": f"the column {name}" for name in of_tokens} | {"sql": "a SQL expression"}


def _cards(places: list[Place], prompt: int, value: Value, reader: Reader) -> list[Card]:
    address, queries, found = value.address, [], []
    for place, other in zip(places, [*places[1:], None] if len(places) == 1 else places[::-1], strict=True):
        text, tokens = read_prompt(reader.session, place.run.name, prompt)
        if not tokens:
            raise Error(f"Run {place.run.name!r} has no prompt {prompt}. Find one under Prompts.")
        values: dict[int, object] = {}
        try:
            queries.append(value.of_prompt(reader, place, prompt, other))
            values = _by_position(reader, queries[-1])
        except Error as error:  # the text is still worth seeing
            notify(str(error))
        found.append((place, text, [Line(token, value=values.get(token["pos"])) for token in tokens]))
    paint, legend = colours_of([token["value"] for _, _, tokens in found for token in tokens])
    chosen = address.number("pos") if address.text("pos") else None
    start = (chosen or 0) // _MOST_TOKENS * _MOST_TOKENS
    prompts = []
    for place, text, tokens in found:
        parts = list(pieces(text, [t for t in tokens if t["pos"] >= start][:_MOST_TOKENS] or tokens[-1:], paint))
        # A token of the second run leads to that run, with the first beside it.
        names = {"run": place.run.name, "beside": next((one.run.name for one in places if one is not place), None)}
        for part in parts:
            if "pos" in part:
                part["href"] = address.with_(**names, at=place.name, pos=part["pos"][-1])
                part["is_current"] = place is places[0] and chosen in part["pos"]
        prompts.append({"caption": f"{place.run.name} · {place.name}".strip(" ·"), "pieces": parts})
    text = "" if chosen is not None else "Choose a token for its features, its attention and its nearest rows."
    card = Card(
        text, prompts=prompts, is_side_by_side=True, legend=legend, links=_stretches(address, found[0][2], start)
    )
    card.sql = queries[0] if len(queries) == 1 else "\nUNION ALL\n".join(f"({query})" for query in queries)
    return [card]


def _by_position(reader: Reader, query: str) -> dict[int, object]:
    table = reader.table(query)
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
