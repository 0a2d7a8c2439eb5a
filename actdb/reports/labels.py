"""Keeping labels off one another, by measuring them once the figure is laid out."""

from itertools import count, pairwise

from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.text import Annotation, Text
from matplotlib.ticker import FixedLocator
from matplotlib.transforms import Bbox

_GAP = 1.5  # pixels around a label
_STEP = 11  # points by which a note moves away from its place


def untangle(figure: Figure, panes: list[Axes]) -> None:
    """Ticks that Matplotlib chose fit already. Named ones are turned upright, and then thinned."""
    named = [axis for axes in panes for axis in (axes.xaxis, axes.yaxis) if _has_named_ticks(axis)]
    noted = [axes for axes in panes if any(isinstance(text, Annotation) for text in axes.texts)]
    if not named and not noted:
        return
    figure.draw_without_rendering()
    crowded = [axis for axis in named if axis is axis.axes.xaxis and _overlap(_boxes(axis))]
    for across in crowded:
        for label in across.get_ticklabels():
            label.set(rotation=90, ha="center")
    if crowded:
        figure.draw_without_rendering()
    for axis in named:
        boxes = _boxes(axis)
        step = next(step for step in count(1) if not _overlap(boxes[::step]))
        for i, label in enumerate(axis.get_ticklabels()):
            label.set_visible(i % step == 0)
    for axes in noted:
        _spread_notes(axes)


def _has_named_ticks(axis: Axis) -> bool:
    return isinstance(axis.get_major_locator(), FixedLocator)


def _boxes(axis: Axis) -> list[Bbox]:
    return [label.get_window_extent().padded(_GAP) for label in axis.get_ticklabels()]


def _overlap(boxes: list[Bbox]) -> bool:
    return any(one.overlaps(other) for one, other in pairwise(boxes))


def _spread_notes(axes: Axes) -> None:
    """Each note takes the nearest free place around its point. One that had to go far gets a line to it."""
    taken: list[Bbox] = []
    for note in (text for text in axes.texts if isinstance(text, Annotation)):
        note.set_in_layout(False)  # or moving it would move the axes, and every other note with them
        for attempt in count():
            distance, (right, up) = 4 + _STEP * (attempt // 4), [(1, 1), (1, -1), (-1, 1), (-1, -1)][attempt % 4]
            note.set(position=(4 * right, distance * up), ha="left" if right > 0 else "right")
            note.set_verticalalignment("bottom" if up > 0 else "top")
            box = Text.get_window_extent(_placed(note)).padded(_GAP)
            if not any(box.overlaps(other) for other in taken):
                break
        if note.arrow_patch:
            note.arrow_patch.set_visible(attempt >= 4)
        taken.append(box)


def _placed(note: Annotation) -> Annotation:
    note.get_window_extent()  # which works out where its point lies now
    return note
