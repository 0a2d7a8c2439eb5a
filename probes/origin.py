"""What a probe knows of the rows that it was trained on. A saved probe keeps it."""

from typing import Any

from actdb._util.errors import listing, notify
from actdb.query.scan.handles import StoredArray
from actdb.query.select.rowset import RowSet
from actdb.query.sql.quoting import literal

_ROWS_FOR_ROLES = 1 << 16
_N_COMPARED_PROMPTS = 64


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


def plain_key(key: dict[str, Any]) -> dict[str, Any]:
    """A group's `by` values, as JSON can hold them."""
    return {name: value if isinstance(value, str | int | float | None) else str(value) for name, value in key.items()}


def roles_of(rows: RowSet) -> list[str] | None:
    """The roles among the first rows. None if they are not of chats."""
    query = f"SELECT DISTINCT c0 FROM ({rows.select(['role::VARCHAR'])} LIMIT {_ROWS_FOR_ROLES}) ORDER BY c0"
    roles: list[Any] = rows.session.fetch(query)["c0"].to_pylist()
    return None if None in roles else roles


def notice_other_roles(roles: list[str], rows: RowSet, whose: str) -> None:
    """A pool's score and threshold hold only for examples like those that it was trained on."""
    if others := sorted(set(roles_of(rows) or ()) - set(roles)):
        notify(
            f"{whose} are tokens of the roles {listing(roles)}, and the rows where {rows.description:.80} also have "
            f"{listing(others)}. Select the same roles, or the scores will differ."
        )


def token_rule(rows: RowSet) -> dict[str, Any]:
    """The `roles`. And `tokens` is "some", if more than those and the run's `tokens` chose the rows."""
    roles, run = roles_of(rows), rows.stored_arrays[0].values.run
    if run.recipe.get("tokens") != "all" or rows.relation:
        is_narrowed = "rows" in run.recipe and not roles
    else:
        first = rows.session.fetch(f"{rows.select(['prompt_id'])} LIMIT 1")["c0"][0].as_py()
        near = f"run = {literal(run.name)} AND prompt_id BETWEEN {first} AND {first + _N_COMPARED_PROMPTS}"
        kept = f"SELECT c0 AS prompt_id, c1 AS pos FROM ({rows.where(near).select(['prompt_id', 'pos'])})"
        of_roles = f"AND role IN ({', '.join(map(literal, roles))})" if roles else ""
        left_out = f"""
            WITH kept AS ({kept}) SELECT pos FROM (SELECT prompt_id, pos FROM tokens WHERE {near} {of_roles})
            SEMI JOIN kept USING (prompt_id) ANTI JOIN kept USING (prompt_id, pos) LIMIT 1"""
        is_narrowed = bool(len(rows.session.fetch(left_out)))
    return {"roles": roles, "tokens": "some"} if is_narrowed else {"roles": roles}
