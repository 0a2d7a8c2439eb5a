"""Maps by layer: of the heads' direct effects, of their kinds, and of what the lens reads at each token."""

from matplotlib.figure import Figure

from actdb.probes.tables import Line
from actdb.reports.canvas import Output
from actdb.reports.figures import DIVERGING, add_colour_bar, drawing, short_text
from actdb.reports.plots import distinct, draw_grid, group_lines
from actdb.store.format.attention import HEAD_SCORES

_CELL_CHARS = 9
_CELL_INCHES = (0.72, 0.26)


def direct_maps(lines: list[Line], panel_by: list[str], to: Output) -> Figure:
    """Each layer's MLP stands after its heads."""
    heads = [head for head in distinct(lines, "head") if head is not None]
    lines = [line | {"unit": "MLP" if line["head"] is None else line["head"]} for line in lines]
    lines = [line for line in lines if line["site"] in ("attn_heads", "mlp_out")]
    groups, reach = group_lines(lines, panel_by), max(abs(line["value"]) for line in lines) or 1
    xs, ys = ("unit", [*heads, "MLP"]), ("layer", distinct(lines, "layer"))
    with drawing(to, len(groups), (5.2, 3.6)) as (figure, panes):
        for axes, (title, members) in zip(panes, groups.items(), strict=True):
            image = draw_grid(axes, members, xs, ys, "value", cmap=DIVERGING, vmin=-reach, vmax=reach)
            axes.axvline(len(heads) - 0.5, color="0.5", linewidth=0.8)
            axes.set(xlabel="head", ylabel="layer", title=f"{title}\nof {members[0]['logit']:.3g} in all".strip())
        add_colour_bar(panes, image, "direct share of the logit")
    return figure


def head_maps(lines: list[Line], panel_by: list[str], to: Output) -> Figure:
    groups = group_lines(lines, panel_by)
    xs, ys = ("head", distinct(lines, "head")), ("layer", distinct(lines, "layer"))
    panels = [(title, members, score) for title, members in groups.items() for score in HEAD_SCORES]
    with drawing(to, len(panels), (3.9, 3.0)) as (figure, panes):
        for axes, (title, members, score) in zip(panes, panels, strict=True):
            top = max(line[score] for line in lines) or 1
            image = draw_grid(axes, members, xs, ys, score, cmap="viridis", vmin=0, vmax=top)
            axes.set(xlabel="head", ylabel="layer", title=f"{score} {title}".strip())
            add_colour_bar([axes], image, "nats" if score == "entropy" else "mean weight")
    return figure


def lens_grid(cells: list[Line], to: Output) -> Figure:
    """Each cell has the likeliest token, and is coloured by the probability of the answer, or else the next token."""
    tokens, layers = {cell["pos"]: cell["token"] for cell in cells}, distinct(cells, "layer")
    xs = sorted(tokens)
    size = (2 + _CELL_INCHES[0] * len(xs), 1.4 + _CELL_INCHES[1] * len(layers))
    with drawing(to, size=size) as (figure, (axes,)):
        image = draw_grid(axes, cells, ("pos", xs), ("layer", layers), "p", cmap="viridis", vmin=0, vmax=1)
        axes.set_xticks(range(len(xs)), [short_text(tokens[pos])[:_CELL_CHARS] for pos in xs])
        # In axes that the user gave, a cell may be smaller than ours.
        room = min(axes.bbox.width / len(xs) / 0.5, axes.bbox.height / len(layers) / 0.13) / figure.dpi
        for cell in cells:
            colour = "white" if cell["p"] < 0.6 else "black"  # also for NaN, whose cell is blank
            place, text = (xs.index(cell["pos"]), layers.index(cell["layer"])), short_text(cell["top"])[:_CELL_CHARS]
            axes.text(*place, text, ha="center", va="center", fontsize=7 * min(room, 1), color=colour)
        axes.set(xlabel="token", ylabel="layer")
        add_colour_bar([axes], image, "probability of the right token")
    return figure
