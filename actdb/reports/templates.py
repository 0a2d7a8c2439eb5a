"""Filling in the HTML templates. Every value is escaped, so a user's text stays text."""

import base64
import io
from functools import cache
from typing import TYPE_CHECKING, Any

from actdb.reports.display import format_cell

if TYPE_CHECKING:
    import jinja2
    from matplotlib.figure import Figure


def render(template: str, **values: Any) -> str:
    """`template` is a path within the package, such as reports/page.html."""
    return _environment().get_template(template).render(values)


@cache
def _environment() -> "jinja2.Environment":
    import jinja2

    environment = jinja2.Environment(loader=jinja2.PackageLoader("actdb", ""), autoescape=True)
    environment.filters.update(cell=format_cell)
    return environment


def as_png(figure: "Figure | None") -> str:
    """In base64, to be put into a page. With no figure, it is empty."""
    picture = io.BytesIO()
    if figure:
        figure.savefig(picture, format="png", dpi=130)
    return base64.b64encode(picture.getvalue()).decode()
