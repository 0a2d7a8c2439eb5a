"""The shape of a result table, which probes, analyses, reports and studies share."""

from typing import Any

Line = dict[str, Any]  # one line of a result table, by column name; a "row" is always a stored vector
Estimate = tuple[float, float, float]  # a value, and the low and high ends of its 95% interval
ESTIMATE_SUFFIXES = ("", "_low", "_high")


def interval_columns(name: str, estimate: Estimate | None) -> dict[str, float | None]:
    """The columns `name`, `name_low` and `name_high`, which are NULL if there is no estimate."""
    values = (None, None, None) if estimate is None else map(float, estimate)
    return {name + suffix: value for suffix, value in zip(ESTIMATE_SUFFIXES, values, strict=True)}
