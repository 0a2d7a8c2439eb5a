"""Figures of what changed between runs."""

import math
import re

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from actdb._util.errors import Error
from actdb.probes.tables import Line
from actdb.reports.canvas import Output
from actdb.reports.colours import PALETTE
from actdb.reports.figures import add_colour_bar, add_legend, drawing, short_text
from actdb.reports.plots import draw_grid, estimates, group_lines, panels

_MEASURES = {
    "cosine": "mean cosine",
    "relative_distance": "mean relative distance",
    "centroid_shift": "centroid shift",
    "cka": "linear CKA",
}
_MOST_LABELS = 16
_NUMBER = re.compile(r"-?\d+(\.\d+)?(e[-+]?\d+)?")


def drift_curves(lines: list[Line], scores: list[Line], by: list[str], to: Output) -> Figure:
    """A panel for each measure in `lines`, and one for `scores` if there are any."""
    is_timeline = _is_timeline(lines + scores)
    x, names = ("step", ["site", "layer", *by]) if is_timeline else ("layer", ["run", "site", *by])
    measures = {name: label for name, label in _MEASURES.items() if any(line[name] is not None for line in lines)}
    with drawing(to, len(measures) + bool(scores), (3.6, 2.8)) as (figure, panes):
        series = group_lines(lines, varying(lines, names))
        for axes, (name, label) in zip(panes, measures.items(), strict=False):
            for (title, members), colour in zip(series.items(), _colours(len(series)), strict=True):
                points = np.array(sorted((m[x], np.nan if m[name] is None else m[name]) for m in members))
                axes.plot(*points.T, color=colour, marker="o", markersize=3, linewidth=1.2, label=title)
            # The axis includes "no change", and is never so short that rounding looks like a finding.
            reach = (0.99, 1.0) if name in ("cosine", "cka") else (0.0, 0.01)
            axes.update_datalim([(0, y) for y in reach], updatex=False)
            axes.set(xlabel=x, ylabel=label)
            axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        if measures and len(series) > 1:
            handles = panes[0].lines[:: math.ceil(len(series) / _MOST_LABELS)]
            add_legend(panes[0], handles, [str(handle.get_label()) for handle in handles], outside=True)
        if scores:
            draw_intervals(panes[-1], scores, "step" if is_timeline else "run", varying(scores, by))
    return figure


def drift_map(lines: list[Line], by: str) -> tuple[Figure, list[tuple[int, int]]]:
    """The relative distance, by site and layer and by run and `group`. Also gives each line's column and row."""
    runs = list(dict.fromkeys(line["run"] for line in lines))

    def column(line: Line) -> tuple[object, ...]:
        group = str(line["group"])
        return runs.index(line["run"]), float(group) if _NUMBER.fullmatch(group) else math.inf, group

    def label(line: Line) -> str:
        return " · ".join([*([line["run"]] if runs[1:] or not by else []), *([str(line["group"])] if by else [])])

    xs = list(dict.fromkeys(map(label, sorted(lines, key=column))))
    ys = [f"{site} {layer}" for site, layer in sorted({(line["site"], line["layer"]) for line in lines})]
    cells = [line | {"x": label(line), "y": f"{line['site']} {line['layer']}"} for line in lines]
    upright = 0.07 * max(len(short_text(x)) for x in xs)  # inches, for labels that are turned
    size = (min(3.6 + 0.3 * len(xs), 11), min(2.6 + 0.2 * len(ys), 9) + upright)
    with drawing(None, size=size) as (figure, (axes,)):
        top = max(line["relative_distance"] or 0 for line in lines) or 1
        image = draw_grid(axes, cells, ("x", xs), ("y", ys), "relative_distance", cmap="viridis", vmin=0, vmax=top)
        axes.set(xlabel=short_text(by or "run"))
        add_colour_bar([axes], image, _MEASURES["relative_distance"])
    return figure, [(xs.index(cell["x"]), ys.index(cell["y"])) for cell in cells]


def prediction_curves(lines: list[Line], by: list[str], to: Output) -> Figure:
    """A panel for each measure that is known. Of many groups, it shows those that changed most in the last run."""
    measures = [name for name in ("kl", "loss_change", "top_changed") if any(line[name] is not None for line in lines)]
    if not measures:
        raise Error("These runs share no rows, scores or predictions to plot. Ingest both alike.")
    series = varying(lines, by)
    groups = sorted(group_lines(lines, series).values(), key=lambda members: -abs(members[-1][measures[0]] or 0))
    shown = [line for members in groups[: len(PALETTE)] for line in members]
    return panels(shown, "step" if _is_timeline(lines) else "run", measures, series, to)


def draw_intervals(axes: Axes, lines: list[Line], x: str, series: list[str], y: str = "change") -> None:
    numeric = x in ("step", "layer", "scale")
    groups = group_lines(lines, series)
    ranked = list(dict.fromkeys(line[x] for line in sorted(lines, key=lambda line: line[y])))
    axes.axhline(0, color="0.6", linewidth=0.8)
    for (title, members), colour in zip(groups.items(), _colours(len(groups)), strict=True):
        members = sorted(members, key=lambda m: m[x])
        xs = [m[x] if numeric else ranked.index(m[x]) for m in members]
        ys, lows, highs = estimates(members, y)
        axes.plot(xs, ys, color=colour, marker="o", markersize=3, linewidth=1.2 if numeric else 0, label=title)
        axes.vlines(xs, lows, highs, color=colour, linewidth=0.8)
    axes.set(xlabel=x, ylabel=f"{change_label(lines, y)}\n(95% interval)")
    if numeric or len(ranked) > _MOST_LABELS:
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=x != "scale"))
        axes.set_xlabel(x if numeric else f"{x}s, in order of change")
    else:
        axes.set_xticks(range(len(ranked)), [short_text(value) for value in ranked])
    if 1 < len(groups) <= _MOST_LABELS:
        add_legend(axes)


def _is_timeline(lines: list[Line]) -> bool:
    steps = list({line["run"]: line["step"] for line in lines}.values())
    return None not in steps and 1 < len(steps) == len(set(steps))


def change_label(lines: list[Line], column: str = "change") -> str:
    what = "loss" if lines[0]["name"] == "loss" else f"log p: {short_text(lines[0]['name'])}"
    return f"{'estimated ' if column == 'estimate' else ''}change in {what}"


def varying(lines: list[Line], names: list[str]) -> list[str]:
    return [name for name in names if len({repr(line[name]) for line in lines}) > 1]


def _colours(n: int) -> list[object]:
    return list(PALETTE[:n] if n <= 3 else matplotlib.colormaps["viridis"](np.linspace(0, 0.9, n)))
