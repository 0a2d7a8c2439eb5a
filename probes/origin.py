"""What a probe knows of the rows that it was trained on. A saved probe keeps it."""

from typing import Any

from actdb.query.scan.handles import StoredArray
from actdb.query.select.rowset import RowSet

_ROWS_FOR_ROLES = 1 << 16


def place_of(stored_arrays: list[StoredArray]) -> dict[str, Any]:
    """Each fact is None where the arrays differ in it."""
    facts = [
        {
            "model": one.values.run.checkpoint,
            "weights": one.values.run.recipe.get("weights"),
            "site": one.values.spec.site,
            "layer": one.values.spec.layer,
            "tokens": one.values.run.recipe.get("tokens"),
        }
        for one in stored_arrays
    ]
    return {name: value if all(own[name] == value for own in facts) else None for name, value in facts[0].items()}


def roles_of(rows: RowSet) -> list[str] | None:
    """The roles among the first rows. None if they are not of chats."""
    query = f"SELECT DISTINCT c0 FROM ({rows.select(['role::VARCHAR'])} LIMIT {_ROWS_FOR_ROLES}) ORDER BY c0"
    roles: list[Any] = rows.session.fetch(query)["c0"].to_pylist()
    return None if None in roles else roles
