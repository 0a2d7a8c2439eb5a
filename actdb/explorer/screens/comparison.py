"""One run against others, as a map whose cells lead to their prompts."""

from collections import Counter
from functools import partial

from actdb._util.errors import Error
from actdb.explorer.address import Address, href
from actdb.explorer.layout import Card, Field, Link, Panel, Picture, Screen, Spot
from actdb.explorer.reader import Reader, import_in_turn
from actdb.explorer.screens.places import choose_run, place_name, same_tokens
from actdb.probes.tables import Line
from actdb.query.sql.quoting import identifier, literal
from actdb.query.sql.snapshot import Snapshot
from actdb.reports.change_plots import drift_map
from actdb.reports.display import tidied
from actdb.store.format.records import Run

_N_LINES = 30
_MOST_GROUPS = 200


def screen(reader: Reader, address: Address) -> Screen:
    snapshot = reader.snapshot
    plans = snapshot.contents.plans
    n_alike = Counter(plans[run.plan].token_ids for run in snapshot.runs if not run.sweep)
    run, run_field = choose_run(snapshot, address, lambda run: not run.sweep and n_alike[plans[run.plan].token_ids] > 1)
    if not run:
        text = (
            "No two runs have the same tokens. Ingest the same prompts again, with --run and another --model or --edit."
        )
        return Screen("Compare", text=text)
    other, by = address.text("other"), address.text("across")
    if by and by not in (groupings := _groupings(snapshot)):
        raise Error(f"There is no column {by!r}. Choose one of: {', '.join(groupings)}.")
    if address.text("at"):
        back = {"Back to": [Link("the map", href("compare", run=run.name, other=other, across=by))]}
        title = f"{run.name} and {other}, at {address.text('at')}" + (
            f", where {by} is {address.text('value')}" if by else ""
        )
        return Screen(title, [Panel("The prompts that moved most", partial(_moved_prompts, run, address))], links=back)
    others = {"": "all that line up"} | {one.name: one.name for one in _lined_up(snapshot, run)}
    fields = [
        run_field,
        Field("other", "Against", other, others | ({other: other} if other else {})),
        Field("across", "Split by", by, {"": "nothing"} | {name: name for name in _groupings(snapshot)}),
    ]
    panels = [Panel("How far the rows moved", partial(_comparison, run, address))]
    if address.text("report"):
        panels = [Panel("The whole report", partial(_report, run, other))]
    links = [
        Link(name, address.with_(report=flag), is_current=flag == address.text("report"))
        for name, flag in (("the map", ""), ("the whole report", "yes"))
    ]
    return Screen(f"From {run.name}", panels, fields, {"Show": links})


def _lined_up(snapshot: Snapshot, run: Run) -> list[Run]:
    """As far as their records tell."""

    def rows(one: Run) -> object:
        return one.recipe.get("tokens"), one.recipe.get("rows"), one.n_rows

    return [one for one in same_tokens(snapshot, run) if rows(one) == rows(run) or not (one.arrays and run.arrays)]


def _groupings(snapshot: Snapshot) -> list[str]:
    return ["pos", "pos_from_end", "role", *snapshot.columns.values()]


def _comparison(run: Run, address: Address, reader: Reader) -> list[Card]:
    other, by = address.text("other") or None, address.text("across")
    # As text, which a cell's address can hold exactly.
    keys = [f"({identifier(by)})::VARCHAR"] if by else []
    if by and run.arrays:
        rows = f"activations WHERE run = {literal(run.name)} AND layer = {run.arrays[0].layer}"
        query = f"SELECT DISTINCT {keys[0]} FROM {rows}"
        if len(reader.table(query, _MOST_GROUPS + 1)) > _MOST_GROUPS:
            raise Error(f"Column {by!r} has over {_MOST_GROUPS} values, which is too many for a map. Split by another.")
    report = reader.db.compare(run.name, other, by=keys, cka_rows=0)
    python = f"report = db.compare({run.name!r}, {other!r}, by={keys!r})\nreport.table, report.scores, report.plot()"
    cards = [
        Card(
            "These runs share no site and layer, so there is no map. Ingest both with --sites resid_post.",
            python=python,
        )
    ]
    if lines := report.table.to_pylist():
        lines = [line | {"group": line[keys[0]] if by else ""} for line in lines]
        figure, places = drift_map(lines, by)
        spots = [Spot(x, y, _cell_link(run, by, line), 1) for line, (x, y) in zip(lines, places, strict=True)]
        cards = [Card("Choose a cell for its prompts.", picture=Picture.of(figure, spots), python=python)]
    if len(report.scores):
        cards.append(Card(title="Scores", lines=tidied(report.scores[: 10 * _N_LINES].to_pylist())))
    return cards


def _cell_link(run: Run, by: str, line: Line) -> Link:
    at, distance = place_name(line["site"], line["layer"]), line["relative_distance"]
    cell = {"other": line["run"], "at": at, "across": by, "value": line["group"], "null": line["group"] is None or None}
    text = f"{line['run']}, {at} {line['group']}: {'unknown' if distance is None else format(distance, '.3g')}"
    return Link(text, href("compare", run=run.name, **cell))


def _moved_prompts(run: Run, address: Address, reader: Reader) -> list[Card]:
    other, by, at = address.text("other"), address.text("across"), address.text("at")
    spec = next((spec for spec in run.arrays if place_name(spec.site, spec.layer) == at), None)
    if not spec:
        raise Error(f"Run {run.name!r} has no {at}. Choose a cell of the map.")
    where = f"site = {literal(spec.site)} AND layer = {spec.layer}"
    if by:
        where += f" AND {identifier(by)}" + (
            " IS NULL" if address.text("null") else f"::VARCHAR = {literal(address.text('value'))}"
        )
    report = reader.db.compare(run.name, other, where=where, limit=_N_LINES, cka_rows=0)
    lines = report.prompts.drop_columns(["run", "step"]).to_pylist()
    for line in lines:
        both = href("prompt", run=run.name, beside=other, at=at, by="moved", id=line["prompt_id"])
        line["text"] = Link(line["text"] or "(no text)", both)
    python = f"db.compare({run.name!r}, {other!r}, where={where!r}, limit={_N_LINES}).prompts"
    return [Card("" if lines else "No prompt moved here.", lines=tidied(lines), python=python)]


def _report(run: Run, other: str, reader: Reader) -> list[Card]:
    import_in_turn("actdb.reports.comparison.page")
    page = reader.db.compare(run.name, other or None, model=reader.heads.model, device="cpu").page()
    return [Card(page=page, python=f"db.compare({run.name!r}, {other or None!r}).page()")]
