"""The figure of a probe of two classes: its ROC curve, and the distributions of its scores."""

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from actdb.probes.tables import Line
from actdb.reports.canvas import Output
from actdb.reports.colours import PALETTE
from actdb.reports.figures import add_legend, drawing, short_text
from actdb.reports.plots import group_lines

_LINEAR_BELOW = 0.01  # the rate up to which the axis is not logarithmic, so that it can show 0


def roc_and_distributions(lines: list[Line], points: list[Line], bins: list[Line], by: list[str], to: Output) -> Figure:
    """One panel with every probe's curve, and then a panel for each probe's scores."""
    curves, histograms, probes = (group_lines(own, by) for own in (points, bins, lines))
    with drawing(to, 1 + len(curves), (4.2, 3.2)) as (figure, (axes, *panes)):
        for i, (title, members) in enumerate(curves.items()):
            recalls, colour = [point["recall"] for point in members], PALETTE[i % len(PALETTE)]
            for name, label, style in (("false_positive_rate", "negatives", "-"), ("control_rate", "control", "--")):
                if members[0][name] is not None:
                    rates = [point[name] for point in members]
                    axes.plot(rates, recalls, color=colour, linestyle=style, label=f"{title} {label}".strip())
            _draw_distributions(panes[i], histograms[title], probes[title][0], title)
        axes.set_xscale("symlog", linthresh=_LINEAR_BELOW, linscale=0.5)
        axes.set_xticks([0, 0.01, 0.1, 1], ["0", "1%", "10%", "100%"])
        axes.set(xlim=(0, 1), ylim=(-0.02, 1.02), xlabel="share above the threshold")
        axes.set_ylabel(f"recall of {short_text(lines[0].get('positive'))}")
        if 0 < len(axes.lines) <= len(PALETTE):
            add_legend(axes)
    return figure


def _draw_distributions(axes: Axes, bins: list[Line], line: Line, title: str) -> None:
    edges = [bins[0]["score_from"], *(one["score_to"] for one in bins)]
    labels = {
        "negative": "negatives",
        "positive": f"positives ({short_text(line.get('positive'))})",
        "control": "control",
    }
    for (name, label), colour in zip(labels.items(), (PALETTE[0], PALETTE[1], "0.4"), strict=True):
        if bins[0][name] is not None:
            axes.stairs([one[name] for one in bins], edges, color=colour, linewidth=1.3, label=label)
    if line.get("threshold") is not None:
        axes.axvline(line["threshold"], color="black", linestyle=":", linewidth=1, label="threshold")
    axes.set(xlabel="score", ylabel="share", title=title, ylim=(0, 1.5 * axes.get_ylim()[1]))  # room for the legend
    add_legend(axes)
