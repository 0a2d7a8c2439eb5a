"""What a screen is made of. The templates show these, and escape every text in them."""

from collections.abc import Callable
from dataclasses import dataclass, field

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from actdb.explorer.reader import Reader
from actdb.probes.tables import Line
from actdb.reports.page import Legend, Page
from actdb.reports.templates import as_png


@dataclass(frozen=True)
class Link:
    text: object
    href: str
    key: str = ""  # which follows it, when pressed
    is_current: bool = False


@dataclass(frozen=True)
class Field:
    """A part of the form: a list to choose from if it has `options`, which are values with their labels."""

    name: str
    label: str
    value: object
    options: dict[str, str] | None = None
    kind: str = "text"  # or number, hidden, or lines
    hint: str = ""
    only_with: str = ""  # it shows only while the field `by` starts with one of these words


@dataclass(frozen=True)
class Spot:
    """A place in a plot that leads somewhere, in the units of the data. With no size, it is a point."""

    x: float
    y: float
    link: Link
    size: float = 0


@dataclass(frozen=True)
class Picture:
    png: str
    width: float
    height: float
    boxes: list[tuple[float, float, float, float, Link]]  # each one's left, top, width and height

    @classmethod
    def of(cls, figure: Figure, spots: list[Spot]) -> "Picture":
        """The spots lie in the figure's first axes."""
        png = as_png(figure)  # first, since that lays the figure out
        (width, height), axes = figure.bbox.size, figure.axes[0]
        return cls(png, width, height, [(*_box(axes, spot, height), spot.link) for spot in spots])


def _box(axes: Axes, spot: Spot, height: float) -> tuple[float, float, float, float]:
    half, margin = spot.size / 2, 0 if spot.size else 3
    (left, bottom), (right, top) = axes.transData.transform(
        [(spot.x - half, spot.y - half), (spot.x + half, spot.y + half)]
    )
    return left - margin, height - top - margin, right - left + 2 * margin, top - bottom + 2 * margin


@dataclass
class Card:
    """A result, with the `sql` or `python` that makes it."""

    text: str = ""
    title: str = ""
    lines: list[Line] = field(default_factory=list)
    prompts: list[Line] = field(default_factory=list)  # each with a `caption`, coloured `pieces` and perhaps an `href`
    is_side_by_side: bool = False
    legend: Legend = field(default_factory=list)
    picture: Picture | None = None
    png: str = ""
    page: Page | None = None
    links: list[Link] = field(default_factory=list)
    sql: str = ""
    python: str = ""


@dataclass(frozen=True)
class Panel:
    title: str
    make: Callable[[Reader], list[Card]]
    most_seconds: float | None = None


@dataclass
class Screen:
    title: str
    panels: list[Panel] = field(default_factory=list)
    fields: list[Field] = field(default_factory=list)
    links: dict[str, list[Link]] = field(default_factory=dict)  # rows of them, each after its label
    text: str = ""
    is_live: bool = False  # whether the page keeps asking for it anew
