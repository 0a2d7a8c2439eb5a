"""The sections that say what the change means: its tokens, its main directions, and which data moved."""

from collections.abc import Iterator

from actdb._util.errors import Error, notify
from actdb.analyses.ends import RESIDUAL_SITES, Ends, EndsFinder
from actdb.analyses.readings import N_FIRST_POSITIONS, Place, Reader
from actdb.probes.tables import Line
from actdb.query.sql.quoting import literal
from actdb.reports.comparison import code
from actdb.reports.comparison.section import Material, Section, key_of, most_moved, pooled
from actdb.reports.display import format_cell, printable
from actdb.store.format.records import Run

_MOST_GROUPS = 40
_TOKENS_FOR_A_POSITION = 4
_GROUP_MEASURES = ("relative_distance", "kl", "loss_change", "top_changed")


def meaning_sections(material: Material, finder: EndsFinder) -> Iterator[Section]:
    comparison = material.comparison
    moved = most_moved([line for line in material.of_last(material.results.table) if line["site"] in RESIDUAL_SITES])
    if not moved:
        if comparison.by:
            yield _groups(material, [], "", "")
        return
    place = moved["site"], moved["layer"]
    head, ends = _find_head(finder, [comparison.base, material.last])
    reader = Reader(comparison, material.last, ends)
    if head:
        yield _lens(reader, head, place)
    yield _directions(reader, head, place)
    if comparison.by and head and comparison.rows:
        keys = ["site", *map(comparison.rows.expression, comparison.by)]
        text = f" The tokens are read in each group's mean difference at {_named(place)}."
        shown = code.mean_differences(comparison, head, keys, code.at(place))
        yield _groups(material, reader.by_group(place, comparison.by), text, f"\n\n{shown}")
    elif comparison.by:
        yield _groups(material, [], "", "")


def _find_head(finder: EndsFinder, runs: list[Run]) -> tuple[Run | None, Ends | None]:
    """The first that is there, with a tokenizer."""
    reasons = []
    for run in runs:
        try:
            ends = finder.require(run)
            _ = ends.vocabulary
            return run, ends
        except Error as error:
            reasons.append(str(error))
    notify(f"The differences are not read as tokens. {reasons[0]}")
    return None, None


def _lens(reader: Reader, head: Run, place: Place) -> Section:
    found = reader.by_layer()
    positions = sorted({line["pos"] for line in found} - {None})
    columns = {None: "all rows"} | {pos: f"position {pos}" for pos in positions}
    grid: dict[Place, Line] = {}
    for line in found:
        site, layer = line["site"], line["layer"]
        cells = grid.setdefault((site, layer), {"site": site, "layer": layer} | dict.fromkeys(columns.values()))
        cells[columns[line["pos"]]] = line["tokens"][: None if line["pos"] is None else _TOKENS_FOR_A_POSITION]
    text = (
        f"The mean row of {reader.other.name} less that of {reader.comparison.base.name} is one vector for each layer. "
        f"These are the tokens that the output head of {head.name} reads in it, the strongest first. A narrow "
        "fine-tune may show its topic here, even on unrelated prompts. An empty cell did not move."
    )
    words = ", ".join(f"“{printable(token)}”" for token in grid[place]["all rows"])
    finding = f"At {_named(place)}, the mean difference reads as {words}." if words else ""
    sites = f"site IN ({', '.join(sorted({literal(site) for site, _ in grid}))})"
    shown = code.mean_differences(reader.comparison, head, ["site", "layer"], sites)
    if positions:
        first = f"{sites} AND pos < {N_FIRST_POSITIONS}"
        shown += "\n\n" + code.mean_differences(reader.comparison, head, ["site", "layer", "pos"], first)
    return Section("What the difference says", text, list(grid.values()), shown, finding=finding)


def _directions(reader: Reader, head: Run | None, place: Place) -> Section:
    mean, *components = found = reader.directions(place)
    lines = [
        {
            "direction": line["direction"] if end == "plus" else None,
            "share": f"{line['share']:.1%}" if end == "plus" else None,
            "end": sign,
            "the head reads": line[f"{end}_tokens"],
            "the [[tokens]] that moved farthest that way": line[f"{end}_rows"],
        }
        for line in found
        for end, sign in (("plus", "+"), ("minus", "−"))
    ]
    text = (
        f"At {_named(place)}, which moved most. The mean is the change that all tokens share, and the principal "
        "components are the main ways in which they part from it. A share is of all the squared change there."
    )
    finding = f"The mean holds {mean['share']:.0%} of the change there"
    if components:
        finding += f", and the top components {sum(line['share'] for line in components):.0%} more"
    shown = code.directions(reader.comparison, head, place)
    return Section("The main directions of the change", text, lines, shown, finding=f"{finding}.")


def _groups(material: Material, readings: list[Line], more_text: str, more_code: str) -> Section:
    by = material.comparison.by
    columns = [*by, *_GROUP_MEASURES, "tokens"]
    groups: dict[str, Line] = {}
    drift = pooled(material.of_last(material.results.table), by)
    for line in (*drift, *material.of_last(material.predictions.table), *readings):
        own = groups.setdefault(key_of(line, by), dict.fromkeys(columns))
        own.update({name: line[name] for name in columns if name in line})
    lines = sorted(groups.values(), key=lambda line: [-abs(line[name] or 0) for name in _GROUP_MEASURES])
    text = f"The groups in {material.last.name}, the most moved first. A distance is the mean over all layers."
    if len(lines) > _MOST_GROUPS:
        text += f" These are {_MOST_GROUPS} of {len(lines):,}."
    finding = ""
    if len(lines) > 1 and any(lines[0][name] for name in _GROUP_MEASURES):
        first = ", ".join(f"{key} {format_cell(lines[0][key])}" for key in by)
        finding = f"Of {len(lines):,} groups, that with {first} moved most."
    shown = "\n".join(code.call(material.comparison, part) for part in ("table", "predictions"))
    return Section("Which data moved", text + more_text, lines[:_MOST_GROUPS], shown + more_code, finding=finding)


def _named(place: Place) -> str:
    return f"{place[0]}, layer {place[1]}"
