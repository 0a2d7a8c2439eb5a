"""The sections on probes: when a label becomes readable, and whether an early probe works later."""

from typing import Any

from actdb._util.errors import Error
from actdb._util.spelling import option
from actdb.probes.options import ProbeOptions
from actdb.probes.probe import probe
from actdb.probes.tables import Line
from actdb.query.compare.alignment import shared_arrays
from actdb.query.compare.comparison import Comparison
from actdb.query.select.rowset import RowSet
from actdb.query.sql.quoting import literal
from actdb.reports import plots
from actdb.reports.comparison import code
from actdb.reports.comparison.section import Section
from actdb.reports.templates import as_png

_COLUMNS = ("accuracy", "accuracy_low", "accuracy_high", "baseline")


def probe_sections(comparison: Comparison, label: str, group: str | None) -> list[Section]:
    base = comparison.base
    runs = [base, *(run for run in comparison.others if shared_arrays(base, run))]
    if not comparison.rows:
        raise Error(f"These runs share no rows to probe. Leave out {option('probe')}.")
    condition = f"run IN ({', '.join(literal(run.name) for run in runs)})"
    if comparison.options.where:
        condition += f" AND ({comparison.options.where}\n)"
    kind = comparison.rows.kind_if_of_prompts(label)
    if kind == "float":
        raise Error(f"{label!r} holds fractions, and the page's probes tell classes apart. Try: '{label} > 0.5'")
    # Only a prompt's last token has seen all that its label is about.
    at_last_token = bool(kind) and _has_last_tokens(comparison.rows)
    if at_last_token:
        condition += " AND pos_from_end = 0"
    steps = [run.step for run in runs]
    x = "step" if None not in steps and len(set(steps)) == len(steps) else "run"
    places = {run.name: run.step if x == "step" else run.name for run in runs}

    def probed(where: str, **options: Any) -> tuple[list[Line], str]:
        options = {"label": label, **({"group": group} if group else {}), **options}
        rows = RowSet.of(comparison.session, where, quiet=True)
        lines = probe(rows, None, ProbeOptions(**options)).table.to_pylist()
        lines.sort(key=lambda line: [list(places).index(line[key]) for key in ("run", "test_run") if key in line])
        keywords = ", ".join(f"{name}={value!r}" for name, value in options.items())
        return lines, f"db.probe({where!r}, {keywords}).table"

    found, shown = probed(condition)
    lines = [{x: places[one["run"]], **{name: one[name] for name in ("site", "layer", *_COLUMNS)}} for one in found]
    best = max((line for line in lines if line[x] == lines[-1][x]), key=lambda line: line["accuracy"] or 0)
    place = best["site"], best["layer"]
    at_best = [line for line in lines if (line["site"], line["layer"]) == place]
    which = "each prompt's last token" if at_last_token else "every compared row"
    text = (
        f"A linear probe for {label} is trained on {which}, in each run and layer, and scored on prompts that it has "
        "not seen. The baseline is the score of always guessing the commonest value."
    )
    if len({line["layer"] for line in lines}) > 1:
        figure = plots.heat_maps(lines, x, "layer", ["site"], "accuracy", None)
    else:
        figure = plots.curves(lines, x, ["site"], {"accuracy": "probe"}, None)
    readable = Section(
        f"When {label} becomes readable", text, lines, shown, as_png(figure), _finding(label, at_best, x)
    )

    found, shown = probed(f"{condition} AND {code.at(place)}", across="run")
    lines = [
        {x: places[one["run"]], f"test_{x}": places[one["test_run"]], **{name: one[name] for name in _COLUMNS}}
        for one in found
    ]
    text = (
        f"At {place[0]}, layer {place[1]}, which is best in the last run. Each line of the map is a probe trained on "
        "one run and tested on all. If a line fades to the right, the model has moved on from what that probe reads."
    )
    figure = plots.heat_maps(lines, f"test_{x}", x, [], "accuracy", None)
    return [readable, Section("Whether an early probe still works", text, lines, shown, as_png(figure))]


def _has_last_tokens(rows: RowSet) -> bool:
    """Whether every prompt that has a row has one at its last token."""
    nearest = f"SELECT min(c1) AS pos_from_end FROM ({rows.select(['prompt_id', 'pos_from_end'])}) GROUP BY c0"
    return not len(rows.session.fetch(f"FROM ({nearest}) WHERE pos_from_end IS DISTINCT FROM 0 LIMIT 1"))


def _finding(label: str, lines: list[Line], x: str) -> str:
    """Of one layer's lines, in the order of the runs."""
    first, last = lines[0], lines[-1]
    above = [line for line in lines if line["accuracy_low"] is not None and line["accuracy_low"] > line["baseline"]]
    if not above:
        return f"No probe for {label} is clearly above its baseline at layer {last['layer']}, the best in the last run."
    return (
        f"A probe at layer {last['layer']} reads {label} with accuracy {first['accuracy']:.2f} at first and "
        f"{last['accuracy']:.2f} at last. It is first clearly above its baseline at {x} {above[0][x]}."
    )
