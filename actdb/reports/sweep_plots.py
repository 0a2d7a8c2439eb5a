"""Figures of a sweep. Each takes the lines of its main score, and shows estimates under that name alone."""

import re
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from actdb.probes.tables import Line
from actdb.reports.canvas import Output
from actdb.reports.change_plots import change_label, draw_intervals, varying
from actdb.reports.colours import PALETTE
from actdb.reports.figures import DIVERGING, add_colour_bar, add_legend, drawing, short_text
from actdb.reports.plots import distinct, draw_grid, estimates, group_lines

_MOST_UNITS = 20
_MOST_NAMED_HEADS = 3


def across_of(lines: list[Line]) -> str | None:
    """The column that lies across the layers in a sweep's map, if it has one."""
    names = (name for name in ("position", "head", "pos") if all(line.get(name) is not None for line in lines))
    return next(names, None)


def map_axes(lines: list[Line], across: str) -> tuple[list[Any], list[Any]]:
    """The values along a map's two sides. Named positions keep the order in which they were given."""
    xs = list(dict.fromkeys(line[across] for line in lines)) if across == "position" else distinct(lines, across)
    return xs, distinct(lines, "layer")


def sweep_figure(lines: list[Line], tokens: dict[int, str], to: Output) -> Figure:
    """`tokens` are those of the first prompt, by position."""
    column = "estimate" if "estimate" in lines[0] else "change"
    across, is_of_units = across_of(lines), "neuron" in lines[0] or "feature" in lines[0]
    groups = group_lines(lines, varying(lines, ["run"])) if across or is_of_units else {"": lines}
    confirmed = [line for line in lines if column == "estimate" and line["change"] is not None and not is_of_units]
    size = (max(4.8, 0.17 * len(distinct(lines, across)) + 1.6) if across else 5.6, 3.6)
    with drawing(to, len(groups) + bool(confirmed), (min(size[0], 12), size[1])) as (figure, panes):
        reach = max(abs(line[column]) for line in lines) or 1
        for axes, (title, members) in zip(panes, groups.items(), strict=False):
            if across:
                image = _draw_map(axes, members, across, column, tokens, reach)
            elif is_of_units:
                _draw_largest(axes, members, column)
            else:
                _draw_points(axes, members, column)
            axes.set_title(title)
        if across:
            add_colour_bar(panes[: len(groups)], image, change_label(lines, column))
        if confirmed:
            _draw_agreement(panes[-1], confirmed)
    return figure


def _draw_map(axes: Axes, lines: list[Line], across: str, column: str, tokens: dict[int, str], reach: float) -> object:
    xs, ys = map_axes(lines, across)
    image = draw_grid(axes, lines, (across, xs), ("layer", ys), column, cmap=DIVERGING, vmin=-reach, vmax=reach)
    axes.set(xlabel="head" if across == "head" else "position", ylabel="layer")
    if across == "pos" and tokens:
        shown = [xs[int(tick)] for tick in axes.get_xticks()]
        axes.set_xticks(axes.get_xticks(), [f"{short_text(tokens.get(pos, ''))} {pos}" for pos in shown])
        axes.set_xlabel("position, with the first prompt's token")
    return image


def _draw_points(axes: Axes, lines: list[Line], column: str) -> None:
    if "scale" in lines[0]:
        draw_intervals(axes, lines, "scale", varying(lines, ["run", "layer"]), column)
    elif lines[0]["layer"] is None:
        labels = _set_labels([line["edit"] for line in lines])
        named = [line | {"heads": labels[line["edit"]]} for line in lines]
        draw_intervals(axes, named, "heads", varying(lines, ["run"]), column)
    else:
        draw_intervals(axes, lines, "layer", varying(lines, ["run"]), column)


def _set_labels(edits: list[str]) -> dict[str, str]:
    """Each set's first heads, and how many more it has. Sets that would then look alike are numbered."""
    labels = {}
    for edit in edits:
        heads = re.findall(r"heads=([^:=]*?)(?: to |$)", edit)[-1].replace(" ", "").split(",")
        more = len(heads) - _MOST_NAMED_HEADS
        labels[edit] = ",".join(heads[:_MOST_NAMED_HEADS]) + (f" +{more}" if more > 0 else "")
    if len(set(labels.values())) < len(labels):
        return {edit: f"{i}: {label}" for i, (edit, label) in enumerate(labels.items(), 1)}
    return labels


def _draw_largest(axes: Axes, lines: list[Line], column: str) -> None:
    """A map of thousands of units would show none of them."""
    top = sorted(sorted(lines, key=lambda line: -abs(line[column]))[:_MOST_UNITS], key=lambda line: line[column])
    axes.axhline(0, color="0.6", linewidth=0.8)
    for name, label, marker, colour in (("estimate", "estimated", "x", "0.4"), ("change", "measured", "o", PALETTE[0])):
        places = [i for i, line in enumerate(top) if line.get(name) is not None]
        if places:
            ys, lows, highs = estimates([top[i] for i in places], name)
            xs = [i + (0.15 if name == "change" else -0.15) * (column == "estimate") for i in places]
            axes.plot(xs, ys, marker, color=colour, markersize=4, label=label)
            axes.vlines(xs, lows, highs, color=colour, linewidth=0.8)
    unit = "neuron" if "neuron" in top[0] else "feature"
    names = [f"{line['layer']}.{line[unit]}" if unit == "neuron" else str(line[unit]) for line in top]
    axes.set_xticks(range(len(top)), names)
    axes.set(
        xlabel=f"{unit}: the {len(top)} largest of {len(lines):,}", ylabel=f"{change_label(lines)}\n(95% interval)"
    )
    add_legend(axes, *axes.get_legend_handles_labels(), outside=True)


def _draw_agreement(axes: Axes, lines: list[Line]) -> None:
    axes.axline((0, 0), slope=1, color="0.6", linestyle=":", linewidth=1)
    axes.plot(*([line[name] for line in lines] for name in ("estimate", "change")), "o", color=PALETTE[0], markersize=4)
    axes.set(xlabel="estimated change", ylabel="measured change", title=f"the {len(lines)} that were confirmed")
