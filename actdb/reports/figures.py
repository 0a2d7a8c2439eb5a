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
from matplotlib.axes import Axes
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure
from matplotlib.text import Text
from matplotlib.ticker import ScalarFormatter

from actdb._util.errors import Error
from actdb.reports.display import printable
from actdb.store.files import writing_to

PathLike = str | os.PathLike[str] | None
# Okabe and Ito's colours, which colour-blind readers can tell apart.
PALETTE = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#F0E442"]
FONT_SIZE = 9
_MOST_PANELS = 48
_MOST_LABEL_CHARS = 40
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
    path: PathLike, n_panels: int = 1, size: tuple[float, float] = (4.4, 3.1)
) -> Iterator[tuple[Figure, list[Axes]]]:
    """A figure and its panels, each of `size` inches. On leaving, it is styled, and saved if there is a path."""
    check_picture_path(path)
    if n_panels > _MOST_PANELS:
        raise Error(
            f"This plot would have {n_panels} panels, and the limit is {_MOST_PANELS}. Select fewer layers or runs."
        )
    n_columns = n_panels if n_panels <= 3 else math.ceil(math.sqrt(n_panels))
    n_rows = math.ceil(n_panels / n_columns)
    figure = _Figure(figsize=(size[0] * n_columns, size[1] * n_rows), layout="constrained")
    yield figure, [figure.add_subplot(n_rows, n_columns, i + 1) for i in range(n_panels)]
    _apply_style(figure)
    if path is not None:
        with writing_to(path), _embedding_fonts(path):
            figure.savefig(path, dpi=200)


def add_legend(parent: Figure | Axes, *entries: Any, title: str | None = None) -> None:
    """A legend is spaced by its font size when it is made, so it cannot be styled afterwards."""
    place = "outside right upper" if isinstance(parent, Figure) else "best"
    style: dict[str, Any] = {"loc": place, "frameon": False, "fontsize": FONT_SIZE, "title_fontsize": FONT_SIZE}
    parent.legend(*entries, title=title, **style)


def short_text(value: object) -> str:
    """A user's value, fit for a label."""
    return printable("NULL" if value is None else str(value))[:_MOST_LABEL_CHARS]


def _apply_style(figure: Figure) -> None:
    for axes in figure.axes:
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
    for text in figure.findobj(Text):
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
