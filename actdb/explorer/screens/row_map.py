"""A map of rows on their first two principal components, whose points lead to their text."""

from functools import partial

from actdb.explorer.address import Address
from actdb.explorer.layout import Card, Field, Link, Panel, Picture, Screen, Spot
from actdb.explorer.reader import Reader, import_in_turn
from actdb.explorer.screens.places import NO_RUNS, NO_VECTORS, Place, choose_run
from actdb.query.sql.views import activation_columns
from actdb.reports.display import format_cell
from actdb.reports.scatter import RowMap, scatter

_N_POINTS = 3000
_BUILT_IN = ("pos", "pos_from_end", "token", "token_class(token)", "role", "norm(act)")


def screen(reader: Reader, address: Address) -> Screen:
    snapshot = reader.snapshot
    run, run_field = choose_run(snapshot, address, lambda run: run.arrays)
    if not run:
        return Screen("Map", text=NO_VECTORS if snapshot.runs else NO_RUNS)
    place, color = Place.of(snapshot, run, address.text("at")), address.text("color")
    names = [*snapshot.columns.values(), *_BUILT_IN, *activation_columns(snapshot).values(), color]
    fields = [
        *(run_field, *place.fields),
        Field("color", "Colour by", color, {"": "nothing"} | {name: name for name in names if name not in ("", "act")}),
        Field("where", "Only rows where", address.text("where"), hint="pos > 0"),
    ]
    panel = Panel("The first two principal components", partial(_cards, place, address))
    return Screen(f"Map of {run.name}", [panel], fields, {"Layer (keys [ and ])": place.layer_links(address)})


def _cards(place: Place, address: Address, reader: Reader) -> list[Card]:
    condition, color = reader.narrowed(place.condition, address.text("where")), address.text("color") or None
    if color and color.lower() not in activation_columns(reader.snapshot):
        reader.checked(color)
    import_in_turn("torch")
    rows = reader.rows(condition)
    found = RowMap.of(rows, color, _N_POINTS, outliers=False, others=["prompt_id", "pos", "token"])
    spots = []
    for (x, y), line in zip(found.points.tolist(), found.lines.to_pylist(), strict=True):
        text = f"{line['c3'] or ''} (prompt {line['c1']}, pos {line['c2']})"
        if color:
            text += f": {format_cell(line['c0'])}"
        spots.append(Spot(x, y, Link(text, place.prompt_href(line["c1"], line["c2"]))))
    spots.sort(key=lambda spot: (spot.x, spot.y))  # the order in which the arrow keys go
    text = f"{len(spots):,} of {rows.n_rows:,} rows. Choose a point for its text."
    python = f"db.scatter({condition!r}, {color!r}, limit={_N_POINTS})"
    return [Card(text, picture=Picture.of(scatter(found, color, None), spots), python=python)]
