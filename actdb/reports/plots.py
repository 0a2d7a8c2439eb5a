"""The kinds of plot that reports and studies draw. Each takes a result table's lines, and names columns of them."""

import math
from collections import defaultdict
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from actdb._util.arrays import NDArray
from actdb.probes.tables import ESTIMATE_SUFFIXES, Line
from actdb.reports.canvas import Output
from actdb.reports.colours import PALETTE
from actdb.reports.display import printable
from actdb.reports.figures import FONT_SIZE, add_colour_bar, add_legend, drawing, short_text

N_BINS = 40
_MARKERS = "osD^v"
_LINE_STYLES = ["-", "--", "-.", ":", (0, (5, 3))]
_MOST_TICKS = 64  # of which those that would overlap are left out
_MOST_WRITTEN_CELLS = 10  # a heat map up to this long on each side has its values written in


def group_lines(lines: list[Line], names: list[str]) -> dict[str, list[Line]]:
    """Lines by their values of some columns, under a title for each."""
    groups = defaultdict(list)
    for line in lines:
        groups[", ".join(f"{name} {printable(str(line[name]))}" for name in names)].append(line)
    return groups


def distinct(lines: list[Line], name: str) -> list[Any]:
    """A column's values, sorted, with None last."""
    return sorted({line[name] for line in lines}, key=lambda value: (value is None, value))


def estimates(lines: list[Line], name: str) -> list[NDArray]:
    """A column's values and the two ends of their intervals. Without an interval, both ends are the value."""
    return [np.array([line.get(name + end, line[name]) for line in lines], float) for end in ESTIMATE_SUFFIXES]


def curves(lines: list[Line], x: str | None, series: list[str], scores: dict[str, str], to: Output) -> Figure:
    """The first of `scores` (column: label) against x, with its interval and baseline; the others are controls."""
    score = next(iter(scores))
    values = distinct(lines, x) if x else [""]
    numeric = all(isinstance(value, int | float) and not isinstance(value, bool) for value in values)
    groups = group_lines(lines, series)
    with drawing(to, size=(5.6, 3.1)) as (figure, (axes,)):
        handles = {}
        for i, (title, members) in enumerate(groups.items()):
            if x is None:
                xs = [0] * len(members)
            else:
                xs = [line[x] if numeric else values.index(line[x]) for line in members]
            for j, (name, label) in enumerate(scores.items()):
                colour = PALETTE[(i if len(groups) > 1 else j) % len(PALETTE)]
                ys, lows, highs = estimates(members, name)
                style = _LINE_STYLES[j] if numeric else "none"
                (drawn,) = axes.plot(
                    xs, ys, color=colour, linestyle=style, marker=_MARKERS[j], markersize=3.5, linewidth=1.3
                )
                if not title:
                    handles[label] = drawn
                else:
                    handles[title if name == score else f"{title}, {label}"] = drawn
                if numeric and len(xs) > 1:
                    axes.fill_between(xs, lows, highs, color=colour, alpha=0.15, linewidth=0)
                else:
                    axes.vlines(xs, lows, highs, color=colour, linewidth=1)
            baselines = [line["baseline"] for line in members]
            (baseline,) = axes.plot(
                xs,
                baselines,
                color="0.5",
                linestyle=":",
                linewidth=1,
                marker="" if len(xs) > 1 else "_",
                zorder=1,
            )
        handles["baseline"] = baseline
        if numeric:
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        else:
            axes.set_xticks(range(len(values)), [short_text(value) for value in values])
        axes.set(xlabel=x or "", ylabel=f"{score.replace('r2', 'R²')} (95% interval)")
        add_legend(axes, handles.values(), handles.keys(), outside=True)
    return figure


def panels(lines: list[Line], x: str, ys: list[str], series: list[str], to: Output = None) -> Figure:
    """A panel for each of `ys`, with its interval if it has one. Numbers on x give lines, and names give points."""
    values = list(dict.fromkeys(line[x] for line in lines))
    numeric = all(type(value) in (int, float) for value in values)
    groups = group_lines(lines, series)
    legend_width = 1.8 if series else 0
    with drawing(to, len(ys), (4.4 + legend_width / len(ys), 3.3)) as (figure, panes):
        for axes, y in zip(panes, ys, strict=True):
            handles = {}
            for i, (title, members) in enumerate(groups.items()):
                aside = 0.5 * ((i + 0.5) / len(groups) - 0.5)  # series stand side by side, so their intervals show
                xs = [line[x] if numeric else values.index(line[x]) + aside for line in members]
                mid, low, high = estimates(members, y)
                marker = _MARKERS[i // len(PALETTE) % len(_MARKERS)]
                style: dict[str, Any] = {"marker": marker, "linestyle": "-" if numeric else "none"}
                (handles[title],) = axes.plot(
                    xs, mid, color=PALETTE[i % len(PALETTE)], markersize=3.5, linewidth=1.2, **style
                )
                axes.vlines(xs, low, high, color=PALETTE[i % len(PALETTE)], linewidth=1)
            if not numeric:
                axes.set_xticks(range(len(values)), [short_text(value) for value in values])
            elif all(type(value) is int for value in values):
                axes.xaxis.set_major_locator(MaxNLocator(integer=True))
            axes.set(xlabel=short_text(x), ylabel=y.replace("_", " "))
        if series:
            names = [title.removeprefix(f"{series[0]} ") if len(series) == 1 else title for title in handles]
            add_legend(panes[0], handles.values(), names, outside=True)
    return figure


def histogram(starts: NDArray, step: float, counts: NDArray) -> Figure:
    """Of rows, on a scale that shows the rare values too."""
    with drawing(None, size=(6, 2.4)) as (figure, (axes,)):
        axes.bar(starts, counts, step, align="edge", color=PALETTE[0], log=True)
        axes.set(xlabel="value", ylabel="rows", ylim=(0.5, max(10, 1.5 * counts.max())))
        axes.yaxis.set_major_formatter("{x:,.0f}")  # the usual one writes mathematics, which labels here do not read
        axes.minorticks_off()
    return figure


def draw_grid(
    axes: Axes, lines: list[Line], x: tuple[str, list[Any]], y: tuple[str, list[Any]], score: str, **colours: Any
) -> Any:
    """Draw `score` as an image, and return that. `x` and `y` are each a column and its values."""
    (x_name, xs), (y_name, ys) = x, y
    grid = np.full((len(ys), len(xs)), np.nan)
    columns, rows = ({value: i for i, value in enumerate(values)} for values in (xs, ys))
    for line in lines:
        grid[rows[line[y_name]], columns[line[x_name]]] = np.nan if line[score] is None else line[score]
    image = axes.imshow(grid, origin="lower", aspect="auto", interpolation="nearest", **colours)
    for axis, values in ((axes.xaxis, xs), (axes.yaxis, ys)):
        step = math.ceil(len(values) / _MOST_TICKS)
        axis.set_ticks(range(0, len(values), step), [short_text(value) for value in values[::step]])
    return image


def heat_maps(lines: list[Line], x: str, y: str, panel_by: list[str], score: str, to: Output) -> Figure:
    """`score` by two columns, in a panel for each value of `panel_by`."""
    xs, ys = distinct(lines, x), distinct(lines, y)
    groups = group_lines(lines, panel_by)
    known = [line[score] for line in lines if line[score] is not None]
    # The colours run from the baseline to at least halfway to 1, so that chance is never painted as a finding.
    low = min(line["baseline"] for line in lines)
    high = max([*known, (1 + low) / 2])
    with drawing(to, len(groups), (4.4, 3.5)) as (figure, panes):
        for axes, (title, members) in zip(panes, groups.items(), strict=True):
            image = draw_grid(axes, members, (x, xs), (y, ys), score, cmap="viridis", vmin=low, vmax=high)
            grid = np.ma.filled(image.get_array(), np.nan)
            if max(grid.shape) <= _MOST_WRITTEN_CELLS:
                _write_values(axes, grid, light_above=low + 0.6 * (high - low))
            trained = f"test_{y}" == x
            axes.set(
                xlabel=f"tested on {y}" if trained else x,
                ylabel=f"trained on {y}" if trained else y,
                title=title,
            )
        extend = "min" if min(known, default=low) < low else "neither"
        add_colour_bar(panes, image, score.replace("r2", "R²"), extend=extend)
    return figure


def _write_values(axes: Axes, grid: NDArray, light_above: float) -> None:
    for (y, x), value in np.ndenumerate(grid):
        if not np.isnan(value):
            colour = "black" if value > light_above else "white"
            axes.text(x, y, f"{value:.2f}", ha="center", va="center", fontsize=7, color=colour)


def planes(lines: list[Line], label: str, panel_by: list[str], notes: list[str], to: Output) -> Figure:
    """Centroids in their plane, joined in order. Each panel has one of `notes` under its title."""
    groups = group_lines(lines, panel_by)
    with drawing(to, len(groups), (3.8, 3.1)) as (figure, panes):
        for axes, (title, members), note in zip(panes, groups.items(), notes, strict=True):
            axes.plot([m["x"] for m in members], [m["y"] for m in members], color="0.75", linewidth=1, zorder=1)
            colours = matplotlib.colormaps["viridis"](np.linspace(0, 0.9, len(members)))
            for m, colour in zip(members, colours, strict=True):
                errors = m["y_high"] - m["y"], m["x_high"] - m["x"]
                axes.errorbar(m["x"], m["y"], *errors, fmt="o", color=colour, markersize=5, elinewidth=0.8)
                axes.annotate(
                    short_text(m[label]),
                    (m["x"], m["y"]),
                    xytext=(4, 4),
                    textcoords="offset points",
                    fontsize=FONT_SIZE,
                    arrowprops={"arrowstyle": "-", "color": "0.6", "linewidth": 0.5, "shrinkA": 0},
                )
            axes.set(
                xlabel=f"first to last {label} (held-out axis)",
                ylabel="top remaining component",
                title=f"{title}\n{note}".strip(),
            )
            axes.set_aspect("equal", adjustable="datalim")
            axes.margins(0.15)
    return figure


def trade_offs(lines: list[Line], panel_by: list[str], series: list[str], to: Output = None) -> Figure:
    """`retain` against `forget`. On the diagonal, both fade alike."""
    groups = group_lines(lines, panel_by)
    with drawing(to, len(groups), (4.3 if series else 3.4, 3.3)) as (figure, panes):
        for axes, (title, members) in zip(panes, groups.items(), strict=True):
            axes.plot([0, 1], [0, 1], color="0.5", linestyle=":", linewidth=1)
            handles = {}
            for (name, points), colour in zip(group_lines(members, series).items(), PALETTE, strict=False):
                columns = ("forget", "retain", "retain_low", "retain_high")
                x, y, low, high = np.array(sorted([point[key] for key in columns] for point in points)).T
                (handles[name.partition(" ")[2]],) = axes.plot(x, y, "o-", color=colour, markersize=3.5, linewidth=1.2)
                axes.vlines(x, low, high, color=colour, linewidth=0.8)
            axes.set(title=title, xlabel="forget score, relative to the start", ylabel="retain score, the same")
        if series:
            add_legend(panes[0], handles.values(), handles.keys(), outside=True)
    return figure
