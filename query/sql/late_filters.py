"""Making a WHERE clause call vector functions last, so that they never read a row that the rest of it leaves out.

DuckDB moves each condition as near to the scan as it can: below joins, subqueries and other conditions. There `dot`
would read rows of other runs, and fail on their width. But a condition that holds a subquery stays above the whole
FROM clause and above earlier subqueries, while the other conditions sink past it. So such conditions are given one.
"""

import re

from actdb.query.sql.functions import FUNCTIONS
from actdb.query.sql.syntax import Node, Parser, around_query, conjuncts, joined, nodes, without_places

_MAY_CALL = re.compile(rf"""\b({"|".join(FUNCTIONS)})"?\s*\(""", re.IGNORECASE)
_LATE = "CASE WHEN true IN (SELECT true) THEN true END"


def with_late_filters(parser: Parser, statement: str) -> str:
    """The same statement, with its WHERE clauses rewritten if they call vector functions."""
    if not _MAY_CALL.search(statement) or "where" not in statement.lower():
        return statement
    before, query, after = around_query(statement)
    tree = parser.tree(query)
    if tree is None:
        return statement
    aliases = {node["alias"].lower() for node in nodes(tree) if "class" in node and node["alias"] and _calls(node)}
    selects = [node for node in nodes(tree) if _calls(node.get("where_clause"), aliases)]
    if not selects:
        return statement
    for select in selects:
        parts = conjuncts(select["where_clause"])
        late = parser.expression(_LATE)
        late["case_checks"][0]["then_expr"] = joined("AND", [part for part in parts if _calls(part, aliases)])
        select["where_clause"] = joined("AND", [*(part for part in parts if not _calls(part, aliases)), late])
    rewritten = parser.text(tree)
    # DuckDB does not promise to print every tree faithfully, and another meaning would be worse than an error.
    is_faithful = without_places(parser.tree(rewritten)) == without_places(tree)
    return before + rewritten + after if is_faithful else statement


def late_condition(parser: Parser, condition: str) -> str:
    """The same for a condition on its own."""
    start = "SELECT 1 WHERE "
    query = f"{start}({condition}\n)"
    rewritten = with_late_filters(parser, query)
    return condition if rewritten == query else rewritten.removeprefix(start)


def _calls(expression: Node | None, aliases: set[str] | None = None) -> bool:
    """Whether it calls a vector function outside any subquery, or names one of the `aliases` of such calls."""
    for node in nodes(expression, skip="subquery"):
        if node.get("function_name", "").lower() in FUNCTIONS:
            return True
        if aliases and node.get("class") == "COLUMN_REF" and node["column_names"][-1].lower() in aliases:
            return True
    return False
