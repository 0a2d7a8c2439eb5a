"""A sweep as its map, whose cells lead to their prompts."""

from functools import partial

from actdb.explorer.address import Address, href
from actdb.explorer.layout import Card, Link, Panel, Picture, Screen, Spot
from actdb.explorer.reader import Reader, tidy
from actdb.explorer.screens.places import choose_run, same_tokens
from actdb.query.compare.sweeps import find_sweep, values_of
from actdb.query.sql.quoting import literal
from actdb.query.sql.sweep_views import is_baseline
from actdb.reports.display import first_score, tidied
from actdb.reports.sweep_plots import across_of, map_axes
from actdb.store.format.records import Run

_N_LINES = 30
_OF_AN_EDIT = ("edit", "name", "n_prompts", "before", "estimate", "change", "change_low", "change_high", "recovered")


def screen(reader: Reader, address: Address) -> Screen:
    run, run_field = choose_run(reader.snapshot, address, lambda run: run.sweep)
    if not run:
        return Screen(
            "Sweeps", text="This store has none. Make one with: actdb sweep STORE PROMPTS --model MODEL --score answer"
        )
    run = find_sweep(reader.snapshot, run.name)
    if edit := address.text("edit"):
        back = {"Back to": [Link("the whole sweep", href("sweep", run=run.name))]}
        return Screen(edit, [Panel("The prompts that it changes most", partial(_swept_prompts, run, edit))], links=back)
    return Screen(f"Sweep {run.name}", [Panel("Each edit's effect", partial(_sweep, run))], [run_field])


def _sweep(run: Run, reader: Reader) -> list[Card]:
    report = reader.db.report(run.name)
    lines = first_score(report.table).to_pylist()
    python = f"report = db.report({run.name!r})\nreport.table, report.plot()"
    if not lines:
        return [Card("No result is written yet. Reload when the sweep has gone further.", python=python)]
    column, spots = "estimate" if "estimate" in lines[0] else "change", []
    if across := across_of(lines):
        xs, ys = map_axes(lines, across)
        for line in lines:
            link = Link(f"{line['edit']}: {column} {line[column]:.3g}", href("sweep", run=run.name, edit=line["edit"]))
            spots.append(Spot(xs.index(line[across]), ys.index(line["layer"]), link, 1))
    largest = [
        {name: line[name] for name in _OF_AN_EDIT if name in line}
        | {"edit": Link(line["edit"], href("sweep", run=run.name, edit=line["edit"]))}
        for line in sorted(lines, key=lambda line: -abs(line[column]))[:_N_LINES]
    ]
    text = "Choose a cell or an edit for its prompts." if spots else "Choose an edit for its prompts."
    return [
        Card(text, picture=Picture.of(report.plot(), spots), python=python),
        Card(title=f"The largest {column}s", lines=tidied(largest)),
    ]


def _swept_prompts(run: Run, edit: str, reader: Reader) -> list[Card]:
    snapshot = reader.snapshot
    prompts = f"(SELECT prompt_id, text FROM prompts WHERE {snapshot.of_dataset(run)}) USING (prompt_id)"
    if "estimates" in run.tables:
        query = tidy(f"""
            SELECT prompt_id, estimate, text FROM estimates JOIN {prompts}
            WHERE run = {literal(run.name)} AND edit = {literal(edit)} ORDER BY abs(estimate) DESC LIMIT {_N_LINES}""")
    else:
        query = f"WITH main AS (FROM ({values_of(run)}) WHERE rank = 1)\n" + tidy(f"""
            SELECT prompt_id, a.value AS "before", b.value AS "after", b.value - a.value AS change, text
            FROM main a JOIN main b USING (prompt_id) JOIN {prompts}
            WHERE a.{is_baseline(run)} AND b.edit = {literal(edit)}
            ORDER BY abs(change) DESC LIMIT {_N_LINES}""")
    # A sweep keeps no vectors, so a run of the same prompts and model shows more of each.
    alike = [one for one in same_tokens(snapshot, run) if one.arrays and one.edit == run.edit]
    shown = next((one for one in alike if one.recipe.get("weights") == run.recipe.get("weights")), run)
    lines = reader.lines(query)
    for line in lines:
        line["text"] = Link(line["text"], href("prompt", run=shown.name, id=line["prompt_id"]))
    return [Card("" if lines else "This sweep has no result for that edit.", lines=lines, sql=query)]
