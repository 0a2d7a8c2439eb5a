"""Making, styling and saving a figure.

Figures are made without pyplot, so they need no display and join no list of open figures. The style is set on each
figure's own artists and not in `rcParams`, which every thread of the process shares.
"""

import io
import math
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.text import Text
from matplotlib.ticker import ScalarFormatter

from actdb._util.errors import Error, notify
from actdb.reports.canvas import Canvas, Output, PathLike
from actdb.reports.colours import NEGATIVE, POSITIVE
from actdb.reports.display import printable
from actdb.reports.labels import untangle
from actdb.store.files import writing_to

DIVERGING = LinearSegmentedColormap.from_list("actdb", [NEGATIVE, "#ffffff", POSITIVE]).with_extremes(bad="0.85")
FONT_SIZE = 9
_MOST_PANELS = 48
_MOST_LABEL_CHARS = 40
_ENTRIES_PER_INCH = 6  # of a legend, beside an inch of its axes
_TRUE_TYPE = 42
_saving_pdf = threading.Lock()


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
    to: Output, n_panels: int = 1, size: tuple[float, float] = (4.4, 3.1)
) -> Iterator[tuple[Figure, list[Axes]]]:
    """A figure and its panels, each of `size` inches. On leaving, it is styled, and saved if there is a path."""
    path, given = (to.path, _given_axes(to.ax)) if isinstance(to, Canvas) else (to, [])
    check_picture_path(path)
    if n_panels > _MOST_PANELS:
        raise Error(
            f"This plot would have {n_panels} panels, and the limit is {_MOST_PANELS}. Select fewer layers or runs."
        )
    n_columns = n_panels if n_panels <= 3 else math.ceil(math.sqrt(n_panels))
    n_rows = math.ceil(n_panels / n_columns)
    own = _Figure(figsize=(size[0] * n_columns, size[1] * n_rows), layout="constrained")
    # Panels that the user has no axes for are drawn where no one sees them.
    panes = [*given[:n_panels], *(own.add_subplot(n_rows, n_columns, i + 1) for i in range(len(given), n_panels))]
    if 0 < len(given) < n_panels:
        notify(f"Of this plot's {n_panels} panels, the first {len(given)} are drawn. For all, give ax a list.")
    figure: Any = panes[0].get_figure(root=True)
    others = [axes for axes in figure.axes if axes not in panes]
    yield figure, panes
    drawn = [axes for axes in figure.axes if axes not in others]  # with any colour bar
    _apply_style(drawn, [*drawn, *own.legends])
    untangle(figure, drawn)
    if path is not None:
        with writing_to(path), _embedding_fonts(path):
            figure.savefig(path, dpi=200)


def _given_axes(ax: Any) -> list[Axes]:
    given = [] if ax is None else list(np.ravel(ax))
    if not all(isinstance(axes, Axes) for axes in given):
        raise Error(f"ax cannot be {ax!r:.60}. Give Matplotlib's Axes, or a list of them.")
    return given


def add_legend(axes: Axes, *entries: Any, title: str | None = None, outside: bool = False) -> None:
    """A legend is spaced by its font size when it is made, so it cannot be styled afterwards."""
    style: dict[str, Any] = {"title": title, "frameon": False, "fontsize": FONT_SIZE, "title_fontsize": FONT_SIZE}
    if not outside:
        axes.legend(*entries, loc="best", **style)
        return
    # A long list goes on in another column, and not off the figure.
    style["ncols"] = math.ceil(len(entries[0]) / max(1, int(axes.bbox.height / axes.figure.dpi * _ENTRIES_PER_INCH)))
    if isinstance(axes.figure, _Figure):
        axes.figure.legend(*entries, loc="outside right upper", **style)
    else:
        axes.legend(*entries, loc="upper left", bbox_to_anchor=(1, 1), **style)


def add_colour_bar(panes: list[Axes], image: Any, label: str | None, **options: Any) -> None:
    shown = [axes for axes in panes if axes.figure is panes[0].figure]
    panes[0].figure.colorbar(ScalarMappable(image.norm, image.cmap), ax=shown, label=label, **options)


def short_text(value: object) -> str:
    """A user's value, fit for a label."""
    text, half = printable("NULL" if value is None else str(value)), _MOST_LABEL_CHARS // 2
    return text if len(text) <= _MOST_LABEL_CHARS else f"{text[: half - 1]}…{text[-half:]}"


def _apply_style(panes: list[Axes], with_text: list[Artist]) -> None:
    for axes in panes:
        axes.spines[["top", "right"]].set_visible(False)
        axes.tick_params(labelsize=FONT_SIZE)
        axes.title.set_fontsize(FONT_SIZE)
        for axis in (axes.xaxis, axes.yaxis):
            axis.label.set_fontsize(FONT_SIZE)
            axis.get_offset_text().set_fontsize(FONT_SIZE)
            formatter = axis.get_major_formatter()
            if isinstance(formatter, ScalarFormatter):  # the user's settings could have it write markup
                formatter.set_usetex(False)
                formatter.set_useMathText(False)
    for text in (text for artist in with_text for text in artist.findobj(Text)):
        text.set(usetex=False, parse_math=False)  # a label with two $ in it is text


@contextmanager
def _embedding_fonts(path: str | os.PathLike[str]) -> Iterator[None]:
    """Many journals refuse Matplotlib's default Type 3 fonts. Only `rcParams` can ask a PDF for TrueType."""
    if Path(path).suffix.lower() != ".pdf":
        yield
        return
    with _saving_pdf:  # or a second thread could take our setting for the user's, and put that back
        usual = matplotlib.rcParams["pdf.fonttype"]
        matplotlib.rcParams["pdf.fonttype"] = _TRUE_TYPE
        try:
            yield
        finally:
            matplotlib.rcParams["pdf.fonttype"] = usual
