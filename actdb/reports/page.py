"""A self-contained HTML page of prompts, with each token coloured by a SQL expression."""

import html
import itertools
import math
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np

from actdb._util.errors import check_count
from actdb.probes.tables import Line
from actdb.query.select.rowset import RowSet
from actdb.reports.colours import NEGATIVE, PALETTE, POSITIVE, translucent
from actdb.reports.templates import render
from actdb.store.contents.vectors import SavedVector
from actdb.store.files import writing_to
from actdb.store.format.columns import kind_of

_COLUMNS = ["run", "site", "layer", "prompt_id", "pos_start", "pos", "token", "char_start", "char_end"]
_CATEGORIES = [colour for colour in PALETTE if colour != "#000000"]  # which would hide the text
_TOKENS_BEFORE, _TOKENS_AFTER = 16, 6
_OTHER = "rgba(128,128,128,0.25)"
Paint = Callable[[Any], str]  # from a value to a CSS colour
Legend = list[tuple[str, str]]  # labels and their colours


@dataclass(frozen=True)
class Page:
    """Prompts with coloured tokens, as `html`. A notebook shows it, and `save` writes it to a file."""

    html: str = field(repr=False)

    def save(self, path: str | os.PathLike[str]) -> None:
        with writing_to(path):
            Path(path).expanduser().write_text(self.html, encoding="utf-8")

    def _repr_html_(self) -> str:
        # A frame keeps the notebook's styles and MathJax from rewriting the prompts.
        style = "width:100%;height:28em;border:0;resize:vertical"
        return f'<iframe sandbox srcdoc="{html.escape(self.html)}" style="{style}"></iframe>'


def make_page(rows: RowSet, color: str, limit: int) -> Page:
    check_count("limit", limit)
    rows.require_rows()
    names = ", ".join(f"c{i} AS {name}" for i, name in enumerate([*_COLUMNS, "value"]))
    scored = rows.session.table(f"SELECT {names} FROM ({rows.select([*_COLUMNS, color])})")
    value_type = rows.session.fetch(f"SELECT value FROM {scored} LIMIT 0")["value"].type
    numeric = kind_of(value_type) in ("integer", "float")
    key = "run, site, layer, prompt_id"
    order = f"max(value) DESC NULLS LAST, {key}" if numeric else key
    chosen = rows.session.table(f"""
        SELECT {key}, count(*) OVER () AS n,
            row_number() OVER (ORDER BY {order}) AS place
        FROM {scored} GROUP BY {key} ORDER BY place LIMIT {limit}""")
    lines = rows.session.fetch(f"""
        SELECT * REPLACE (value::{"DOUBLE" if numeric else "VARCHAR"} AS value)
        FROM {scored} JOIN {chosen} USING ({key}) ORDER BY place, pos""").to_pylist()
    found = rows.session.fetch(f"""
        SELECT place, any_value(c4) FROM ({rows.select([*_COLUMNS[:4], "text"])})
        JOIN {chosen} ON (c0, c1, c2, c3) = ({key}) GROUP BY place""")
    texts = dict(zip(*(column.to_pylist() for column in found.columns), strict=True))
    paint, legend = (colour_scale if numeric else _categories)([line["value"] for line in lines])
    groups = (list(group) for _, group in itertools.groupby(lines, lambda line: line["place"]))
    prompts = [{**group[0], "pieces": list(pieces(texts[group[0]["place"]], group, paint))} for group in groups]
    shown = {"color": color, "where": rows.description, "prompts": prompts, "legend": legend, "numeric": numeric}
    return Page(render("reports/page.html", **shown, total=lines[0]["n"]))


def probe_page(rows: RowSet, saved: SavedVector, limit: int) -> Page:
    from actdb.probes.shares import top_shares

    check_count("limit", limit)
    shares, total = top_shares(saved, rows, limit)
    shown = rows.with_relation(shares)
    lines = shown.metadata([*_COLUMNS, "share", "rank", "score"]).rename_columns({"share": "value"}).to_pylist()
    found = rows.session.fetch(
        f"SELECT c0, c1, any_value(c2) FROM ({shown.select(['rank', 'prompt_id', 'text'])}) GROUP BY ALL"
    )
    texts = {(rank, prompt): text for rank, prompt, text in zip(*(c.to_pylist() for c in found.columns), strict=True)}
    paint, legend = colour_scale([line["value"] for line in lines])
    key, threshold, prompts = itemgetter("rank", "prompt_id"), saved.origin.get("threshold", 0.0), []
    for own, members in itertools.groupby(sorted(lines, key=key), key):
        group = list(members)
        note = f"score {group[0]['score']:.3g}"
        if "positive" in saved.origin and group[0]["score"] > threshold:
            note += f", flagged as {saved.origin['positive']}"
        prompts.append({**group[0], "note": note, "pieces": list(pieces(texts[own], group, paint))})
    pool = saved.origin.get("pool")
    title = (
        f"What each token adds to the score of {saved.name} ({pool})" if pool else f"Each token's score by {saved.name}"
    )
    values = {"color": title, "where": rows.description, "prompts": prompts, "legend": legend, "numeric": True}
    return Page(render("reports/page.html", **values, total=total))


def pieces(text: str | None, lines: list[Line], paint: Paint) -> Iterator[dict[str, Any]]:
    """The prompt as given, cut at its rows' tokens. Tokens that share a character are shown as one."""

    def piece(shown: str, members: list[Line], added: bool = False) -> dict[str, Any]:
        values = [member["value"] for member in members]
        strongest = max(values, key=lambda value: abs(value) if isinstance(value, float) else 0)
        title = "\n".join(
            f"pos {m['pos']}: {format(m['value'], '.4g') if isinstance(m['value'], float) else m['value']}"
            for m in members
        )
        return {
            "text": shown,
            "colour": paint(strongest),
            "title": title,
            "added": added,
            "pos": [m["pos"] for m in members],
        }

    if text is None or lines[0]["char_end"] is None:  # imported rows may have no text, or no places in it
        whole = text if text is not None and len(lines) == 1 else None
        yield from (piece(whole or line["token"] or f"[{line['pos']}]", [line]) for line in lines)
        return
    done = 0  # characters of the text that have been given out
    waiting = lines[::-1]
    while waiting:
        members = [waiting.pop()]
        start, stop = max(done, members[0]["char_start"]), members[0]["char_end"]
        if members[0]["pos_start"] < members[0]["pos"]:  # a row pooled over several tokens
            start, stop = done, stop or len(text)
        while waiting and waiting[-1]["char_start"] < stop and waiting[-1]["char_end"]:
            members.append(waiting.pop())
            stop = max(stop, members[-1]["char_end"])
        if stop == 0:  # a token that the tokenizer added, which has no characters
            if members[0]["pos"] > 0 and not waiting:  # it ends the prompt, so the rest of the text goes first
                yield {"text": text[done:]}
                done = len(text)
            yield piece(members[0]["token"], members, added=True)
        else:
            yield from ({"text": text[done:start]}, piece(text[start:stop], members))
            done = max(start, stop)
    yield {"text": text[done:]}


def excerpt(text: str | None, lines: list[Line], pos: int, paint: Paint) -> list[Line]:
    """The pieces around one token, with little of the text that lies before and after them."""
    near = [line for line in lines if -_TOKENS_BEFORE <= line["pos"] - pos <= _TOKENS_AFTER]
    parts = list(pieces(text, near, paint))
    n_chars = 6 * _TOKENS_BEFORE if len(parts) <= 3 else 0  # a lone row, such as a last token's, needs its text
    for place in (0, -1):
        own = parts[place]["text"]
        if "title" not in parts[place] and len(own) > n_chars:
            parts[place] = {"text": f"{own[:n_chars]}…" if place else f"…{own[len(own) - n_chars :]}"}
    return parts


def colours_of(values: list[Any]) -> tuple[Paint, Legend]:
    """For floats, or else for texts. Any may be None."""
    return (colour_scale if any(isinstance(value, float) for value in values) else _categories)(values)


def colour_scale(values: list[float | None]) -> tuple[Paint, Legend]:
    """Blue below zero and orange above, in proportion up to the largest. Nothing is clipped."""
    known = np.array([value for value in values if value is not None and math.isfinite(value)] or [0])
    top = float(np.abs(known).max() or 1)

    def paint(value: float | None) -> str:
        if value is None or math.isnan(value):
            return "none"
        return translucent(POSITIVE if value > 0 else NEGATIVE, 0.75 * min(abs(value) / top, 1))

    stops = [share * top for share in (-1, -0.5, 0, 0.5, 1) if not share or (known * share > 0).any()]
    return paint, [(f"{stop:.3g}", paint(stop)) for stop in stops]


def _categories(values: list[str | None]) -> tuple[Paint, Legend]:
    names, counts = np.unique(np.array([value for value in values if value is not None], object), return_counts=True)
    common = sorted(names[np.argsort(-counts, kind="stable")[: len(_CATEGORIES)]])
    colours = {name: translucent(colour, 0.35) for name, colour in zip(common, _CATEGORIES, strict=False)}
    legend = list(colours.items())
    if len(names) > len(common):
        legend.append(("others", _OTHER))
    return lambda value: "none" if value is None else colours.get(value, _OTHER), legend
