"""A page of attention patterns: each head's weights over the text, and as a small grid. It needs no script."""

from itertools import groupby
from operator import itemgetter

from actdb._util.errors import Error, check_count
from actdb._util.spelling import option
from actdb.ingest.parsing import as_list, parse_indices, parse_units
from actdb.probes.tables import Line
from actdb.query.select.attention import attention_of
from actdb.query.select.rowset import RowSet
from actdb.query.sql.quoting import literal
from actdb.query.sql.session import Session
from actdb.reports.page import Page, colour_scale, pieces
from actdb.reports.templates import render
from actdb.store.format.records import Run

_LEAST_WEIGHT = 0.02  # a smaller one would not show
_MOST_WEIGHTS = 100_000  # on a page


def attention_page(rows: RowSet, heads: object, limit: int) -> Page:
    check_count("limit", limit)
    runs, lines = attention_of(rows, [])
    named = " OR ".join(_is_named(run, heads) for run in runs)
    kept = rows.session.table(f"SELECT DISTINCT run, prompt_id FROM ({lines}) WHERE {named} ORDER BY ALL")
    weights = rows.session.fetch(f"""
        FROM (
            SELECT run, prompt_id, layer, head, pos, unnest(key_pos) AS key_pos, unnest(weight) AS weight
            FROM ({lines}) SEMI JOIN (FROM {kept} ORDER BY ALL LIMIT {limit}) USING (run, prompt_id) WHERE {named})
        WHERE weight >= {_LEAST_WEIGHT} ORDER BY ALL LIMIT {_MOST_WEIGHTS + 1}""").to_pylist()
    if len(weights) > _MOST_WEIGHTS:
        raise Error(
            f"That page would draw over {_MOST_WEIGHTS:,} weights. Name fewer heads, or lower {option('limit')}."
        )
    (paint, legend), prompts = colour_scale([1.0]), []
    for (run, prompt), members in groupby(weights, itemgetter("run", "prompt_id")):
        text, tokens = read_prompt(rows.session, run, prompt)
        patterns = []
        for (layer, head), own in groupby(members, itemgetter("layer", "head")):
            cells = [line | {"colour": paint(line["weight"])} for line in own]
            last = {line["key_pos"]: line["weight"] for line in cells if line["pos"] == cells[-1]["pos"]}
            parts = list(pieces(text, [token | {"value": last.get(token["pos"], 0.0)} for token in tokens], paint))
            queries = {line["pos"] for line in cells}
            patterns.append({"head": f"{layer}.{head}", "pieces": parts, "cells": cells, "queries": queries})
        prompts.append({"run": run, "prompt_id": prompt, "tokens": [t["token"] for t in tokens], "patterns": patterns})
    total = rows.session.fetch(f"SELECT count(*) FROM {kept}").column(0)[0].as_py()
    shown = {"prompts": prompts, "total": total, "legend": legend, "least": _LEAST_WEIGHT}
    return Page(render("reports/attention.html", **shown, where=rows.description))


def _is_named(run: Run, heads: object) -> str:
    """SQL for whether a line is of this run, and of one of the heads."""
    kept, conditions = run.attention, []
    assert kept
    if not all(isinstance(one, str) for one in as_list(heads)):
        raise Error(f"heads cannot be {heads!r:.60}: as numbers, 9.1 and 9.10 are one. Give text, such as '9.10'.")
    for layer, units in parse_units(heads, kept.layers[-1] + 1, "head").items():
        if layer not in kept.layers:
            raise Error(f"Run {run.name!r} kept no attention in layer {layer}. It has the layers {list(kept.layers)}.")
        conditions.append(f"(layer = {layer} AND head IN {parse_indices(units, kept.n_heads, 'head')})")
    return f"(run = {literal(run.name)} AND ({' OR '.join(conditions)}))"


def read_prompt(session: Session, run: str, prompt: int) -> tuple[str | None, list[Line]]:
    """Its text, and all its tokens with the columns that `pieces` needs."""
    snapshot = session.current()
    dataset = snapshot.of_dataset(snapshot.contents.run(run))
    text = session.fetch(f"SELECT text FROM prompts WHERE {dataset} AND prompt_id = {prompt}")
    tokens = session.fetch(f"""
        SELECT pos, pos AS pos_start, token, char_start, char_end FROM tokens
        WHERE run = {literal(run)} AND prompt_id = {prompt} ORDER BY pos""")
    return text["text"][0].as_py() if len(text) else None, tokens.to_pylist()
