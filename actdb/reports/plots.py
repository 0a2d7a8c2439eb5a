"""Figures for a paper. They use no pyplot, so they need no display and leave no global state."""

import io
import math
import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from actdb._util.errors import Error
from actdb.reports.display import printable
from actdb.store.files import writing_to

Line = dict[str, Any]
PathLike = str | os.PathLike[str] | None
# Okabe and Ito's colours, which colour-blind readers can tell apart.
PALETTE = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#F0E442"]
_MOST_PANELS = 48
_STYLE = {
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "pdf.fonttype": 42,
    "text.usetex": False,
    "text.parse_math": False,  # a label with two $ in it is text
}


class _Figure(Figure):
    def _repr_png_(self) -> bytes:
        """Notebooks show a plain Figure only once pyplot has been used."""
        buffer = io.BytesIO()
        self.savefig(buffer, format="png", dpi=110)
        return buffer.getvalue()


def check_picture_path(path: PathLike) -> None:
    if path is not None and Path(path).suffix.lower()[1:] not in FigureCanvasBase.get_supported_filetypes():
        raise Error(f"Cannot tell the picture format of {str(path)!r}. End the name in .png, .pdf or .svg.")


@contextmanager
def drawing(
    path: PathLike, n_panels: int = 1, size: tuple[float, float] = (4.4, 3.1)
) -> Iterator[tuple[Figure, list[Axes]]]:
    check_picture_path(path)
    if n_panels > _MOST_PANELS:
        raise Error(
            f"This plot would have {n_panels} panels, and the limit is {_MOST_PANELS}. Select fewer layers or runs."
        )
    n_columns = n_panels if n_panels <= 3 else math.ceil(math.sqrt(n_panels))
    n_rows = math.ceil(n_panels / n_columns)
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        figure = _Figure(figsize=(size[0] * n_columns, size[1] * n_rows), layout="constrained")
        yield figure, [figure.add_subplot(n_rows, n_columns, i + 1) for i in range(n_panels)]
        if path is not None:
            with writing_to(path):
                figure.savefig(path, dpi=200)


def text(value: object) -> str:
    return printable("NULL" if value is None else str(value))[:40]


def split(lines: list[Line], names: list[str]) -> dict[str, list[Line]]:
    """Lines by their values of some columns, under a title for each."""
    groups = defaultdict(list)
    for line in lines:
        groups[", ".join(f"{name} {printable(str(line[name]))}" for name in names)].append(line)
    return groups


def distinct(lines: list[Line], name: str) -> list[Any]:
    return sorted({line[name] for line in lines}, key=lambda value: (value is None, value))


def curves(lines: list[Line], x: str | None, series: list[str], scores: dict[str, str], path: PathLike) -> Figure:
    """The first of `scores` (column: label) against x, with its interval and baseline; the others are controls."""
    score = next(iter(scores))
    values = distinct(lines, x) if x else [""]
    numeric = all(isinstance(value, int | float) and not isinstance(value, bool) for value in values)
    groups = split(lines, series)
    with drawing(path, size=(5.6, 3.1)) as (figure, (axes,)):
        handles = {}
        for i, (title, members) in enumerate(groups.items()):
            xs = [line[x] if numeric and x else values.index(line.get(x or "", "")) for line in members]
            for j, (name, label) in enumerate(scores.items()):
                colour = PALETTE[(i if len(groups) > 1 else j) % len(PALETTE)]
                ys, lows, highs = (
                    np.array([m.get(name + end, m[name]) for m in members], float) for end in ("", "_low", "_high")
                )
                style = ["-", "--", "-.", ":", (0, (5, 3))][j] if numeric else "none"
                (drawn,) = axes.plot(
                    xs, ys, color=colour, linestyle=style, marker="osD^v"[j], markersize=3.5, linewidth=1.3
                )
                handles[", ".join(filter(None, [title, label if j or not title else ""]))] = drawn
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
            axes.set_xticks(range(len(values)), [text(value) for value in values])
        axes.set(xlabel=x or "", ylabel=f"{score.replace('r2', 'R²')} (95% interval)")
        figure.legend(handles.values(), handles.keys(), loc="outside right upper")
    return figure


def panels(lines: list[Line], x: str, ys: list[str], series: list[str], path: PathLike = None) -> Figure:
    """A panel for each of `ys`, with its interval if it has one. Numbers on x give lines, and names give points."""
    values = list(dict.fromkeys(line[x] for line in lines))
    numeric, groups = all(type(value) in (int, float) for value in values), split(lines, series)
    with drawing(path, len(ys), (4.4 + 1.8 * bool(series) / len(ys), 3.3)) as (figure, panes):
        for axes, y in zip(panes, ys, strict=True):
            handles = {}
            for i, (title, members) in enumerate(groups.items()):
                aside = 0.5 * ((i + 0.5) / len(groups) - 0.5)
                xs = [line[x] if numeric else values.index(line[x]) + aside for line in members]
                mid, low, high = (
                    np.array([m.get(y + end, m[y]) for m in members], float) for end in ("", "_low", "_high")
                )
                style: Line = {"marker": "osD^v"[i // len(PALETTE) % 5], "linestyle": "-" if numeric else "none"}
                (handles[title],) = axes.plot(
                    xs, mid, color=PALETTE[i % len(PALETTE)], markersize=3.5, linewidth=1.2, **style
                )
                axes.vlines(xs, low, high, color=PALETTE[i % len(PALETTE)], linewidth=1)
            if not numeric:
                axes.set_xticks(range(len(values)), [text(value) for value in values], rotation=30, ha="right")
            elif all(type(value) is int for value in values):
                axes.xaxis.set_major_locator(MaxNLocator(integer=True))
            axes.set(xlabel=text(x), ylabel=y.replace("_", " "))
        if series:
            names = [title.removeprefix(f"{series[0]} ") if len(series) == 1 else title for title in handles]
            figure.legend(handles.values(), names, loc="outside right upper")
    return figure


def draw_grid(
    axes: Axes, lines: list[Line], x: tuple[str, list[Any]], y: tuple[str, list[Any]], score: str, **colours: Any
) -> Any:
    """`x` and `y` are each a column and its values."""
    (x_name, xs), (y_name, ys) = x, y
    grid = np.full((len(ys), len(xs)), np.nan)
    for line in lines:
        grid[ys.index(line[y_name]), xs.index(line[x_name])] = np.nan if line[score] is None else line[score]
    image = axes.imshow(grid, origin="lower", aspect="auto", **colours)
    for axis, values in ((axes.xaxis, xs), (axes.yaxis, ys)):
        step = math.ceil(len(values) / 12)
        axis.set_ticks(range(0, len(values), step), [text(value) for value in values[::step]])
    if sum(len(text(value)) for value in xs[:12]) > 40:
        axes.tick_params("x", labelrotation=45)
    return image


def heat_maps(lines: list[Line], x: str, y: str, panels: list[str], score: str, path: PathLike) -> Figure:
    xs, ys, groups = distinct(lines, x), distinct(lines, y), split(lines, panels)
    known = [line[score] for line in lines if line[score] is not None]
    # From the baseline up, so that chance is never painted as a finding.
    low = min(line["baseline"] for line in lines)
    high = max([*known, (1 + low) / 2])
    with drawing(path, len(groups), (4.4, 3.5)) as (figure, panes):
        for axes, (title, members) in zip(panes, groups.items(), strict=True):
            image = draw_grid(axes, members, (x, xs), (y, ys), score, cmap="viridis", vmin=low, vmax=high)
            grid = np.ma.filled(image.get_array(), np.nan)
            for (row, column), value in np.ndenumerate(grid if max(grid.shape) <= 10 else np.empty((0, 0))):
                if not np.isnan(value):
                    colour = "black" if value > low + 0.6 * (high - low) else "white"
                    axes.text(column, row, f"{value:.2f}", ha="center", va="center", fontsize=7, color=colour)
            trained = f"test_{y}" == x
            axes.set(
                xlabel=f"tested on {y}" if trained else x,
                ylabel=f"trained on {y}" if trained else y,
                title=title,
            )
        figure.colorbar(
            image,
            ax=panes,
            label=score.replace("r2", "R²"),
            extend="min" if min(known, default=low) < low else "neither",
        )
    return figure


def planes(lines: list[Line], label: str, panels: list[str], notes: list[str], path: PathLike) -> Figure:
    groups = split(lines, panels)
    with drawing(path, len(groups), (3.8, 3.1)) as (figure, panes):
        for axes, (title, members), note in zip(panes, groups.items(), notes, strict=True):
            axes.plot([m["x"] for m in members], [m["y"] for m in members], color="0.75", linewidth=1, zorder=1)
            colours = matplotlib.colormaps["viridis"](np.linspace(0, 0.9, len(members)))
            for m, colour in zip(members, colours, strict=True):
                errors = m["y_high"] - m["y"], m["x_high"] - m["x"]
                axes.errorbar(m["x"], m["y"], *errors, fmt="o", color=colour, markersize=5, elinewidth=0.8)
                axes.annotate(text(m[label]), (m["x"], m["y"]), xytext=(4, 4), textcoords="offset points")
            axes.set(
                xlabel=f"first to last {label} (held-out axis)",
                ylabel="top remaining component",
                title=f"{title}\n{note}".strip(),
            )
            axes.set_aspect("equal", adjustable="datalim")
            axes.margins(0.15)
    return figure


def trade_offs(lines: list[Line], panels: list[str], series: list[str], path: PathLike = None) -> Figure:
    """`retain` against `forget`. On the diagonal, both fade alike."""
    groups = split(lines, panels)
    with drawing(path, len(groups), (3.4 + 0.9 * bool(series), 3.3)) as (figure, panes):
        for axes, (title, members) in zip(panes, groups.items(), strict=True):
            axes.plot([0, 1], [0, 1], color="0.5", linestyle=":", linewidth=1)
            handles = {}
            for (name, points), colour in zip(split(members, series).items(), PALETTE, strict=False):
                x, y, low, high = np.array(
                    sorted(
                        [point[key] for key in ("forget", "retain", "retain_low", "retain_high")] for point in points
                    )
                ).T
                (handles[name.partition(" ")[2]],) = axes.plot(x, y, "o-", color=colour, markersize=3.5, linewidth=1.2)
                axes.vlines(x, low, high, color=colour, linewidth=0.8)
            axes.set(title=title, xlabel="forget score, relative to the start", ylabel="retain score, the same")
        if series:
            figure.legend(handles.values(), handles.keys(), loc="outside right upper")
    return figure
