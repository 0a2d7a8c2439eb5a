"""Two changes to users' queries. Neither changes a result: they decide which rows the vector functions are called on.

Late filters. DuckDB moves each condition as near to the scan as it can: below joins, subqueries and other conditions.
There `dot` would read rows of other runs, and fail on their width. But a condition that holds a subquery stays above
the whole FROM clause and above earlier subqueries, while the other conditions sink past it. So they are given one.

Top rows. DuckDB calls a function on 2,048 rows at a time, and each call costs more than the arithmetic. So
`ORDER BY dot(act, 'v') LIMIT 20` gets one more condition, which finds those rows in far larger steps: see top_rows.py.
"""

import re

from actdb.query.sql.functions import FUNCTIONS, TOP_BLOCK_ROWS
from actdb.query.sql.needs import is_about
from actdb.query.sql.syntax import Node, Parser, around_query, conjuncts, joined, nodes, without_places

_MAY_CALL = re.compile(rf"""\b({"|".join(FUNCTIONS)})"?\s*\(""", re.IGNORECASE)
_MAY_CHANGE = re.compile(r"\b(where|limit)\b", re.IGNORECASE)
_LATE = "CASE WHEN true IN (SELECT true) THEN true END"
# The functions that rows can be ranked by, with the kind of constant that each takes after `act`.
_SCORES = {
    **dict.fromkeys(("dot", "cosine", "distance", "decision"), ("STRING",)),
    **dict.fromkeys(("norm", "relative_norm"), ()),
    "dim": ("INTEGER",),
}
_MAX_TOP = 1000
_OF_ONE_ROW = {*FUNCTIONS, "token_class", "abs", "round"} - {"centroid"}
_AMONG_TOP = f"""
    "row" IN (SELECT _found.number FROM (
        SELECT unnest(_top_rows(_array, _block, _bits, {{arguments}})) AS _found FROM (
            SELECT act.array AS _array, "row" // {TOP_BLOCK_ROWS} AS _block,
                bitstring_agg("row" % {TOP_BLOCK_ROWS}, 0, {TOP_BLOCK_ROWS - 1}) AS _bits
            FROM _the_table GROUP BY 1, 2))
    ORDER BY _found.score LIMIT {{limit}})"""


def rewritten(parser: Parser, statement: str) -> str:
    if not _MAY_CALL.search(statement) or not _MAY_CHANGE.search(statement):
        return statement
    before, query, after = around_query(statement)
    try:
        tree = parser.tree(query)
        if tree is None or not _rewrite(parser, tree):
            return statement
        text = parser.text(tree)
        # DuckDB does not promise to print every tree faithfully, and another meaning would be worse than no change.
        is_faithful = without_places(parser.tree(text)) == without_places(tree)
    except RecursionError:
        return statement
    return before + text + after if is_faithful else statement


def late_condition(parser: Parser, condition: str) -> str:
    """The late filter of a condition on its own."""
    start = "SELECT 1 WHERE "
    query = f"{start}({condition}\n)"
    changed = rewritten(parser, query)
    return condition if changed == query else changed.removeprefix(start)


def _rewrite(parser: Parser, tree: Node) -> bool:
    """Change a tree in place, and say whether anything changed."""
    aliases = {node["alias"].lower() for node in nodes(tree) if "class" in node and node["alias"] and _calls(node)}
    named = {entry["key"].lower() for node in nodes(tree) if "cte_map" in node for entry in node["cte_map"]["map"]}
    n_tops = 0 if "activations" in named else sum(_add_top_rows(parser, select) for select in _selects(tree))
    filtered = [select for select in _selects(tree) if _calls(select["where_clause"], aliases)]
    for select in filtered:
        parts = conjuncts(select["where_clause"])
        late = parser.expression(_LATE)
        late["case_checks"][0]["then_expr"] = joined("AND", [part for part in parts if _calls(part, aliases)])
        select["where_clause"] = joined("AND", [*(part for part in parts if not _calls(part, aliases)), late])
    return bool(n_tops or filtered)


def _selects(tree: Node) -> list[Node]:
    return [node for node in nodes(tree) if node.get("type") == "SELECT_NODE"]


def _calls(expression: Node | None, aliases: set[str] | None = None) -> bool:
    """Whether it calls a vector function outside any subquery, or names one of the `aliases` of such calls."""
    for node in nodes(expression, skip="subquery"):
        if node.get("function_name", "").lower() in FUNCTIONS:
            return True
        if aliases and node.get("class") == "COLUMN_REF" and node["column_names"][-1].lower() in aliases:
            return True
    return False


def _add_top_rows(parser: Parser, select: Node) -> bool:
    """If a SELECT keeps the top rows of `activations` by one score, add the condition that a row is among those."""
    if [modifier["type"] for modifier in select["modifiers"]] != ["ORDER_MODIFIER", "LIMIT_MODIFIER"]:
        return False
    orders, limit = select["modifiers"][0]["orders"], select["modifiers"][1]
    if len(orders) > 1 or limit["offset"] or limit["limit_type"] != "ROW_COUNT" or not _is_row_by_row(select):
        return False
    score = _score(select, orders[0]["expression"])
    if score is None or _constant_kind(limit["limit"]) != "INTEGER":
        return False
    n_top = limit["limit"]["literal"]["text"]
    if not n_top.isdecimal() or not 0 < int(n_top) <= _MAX_TOP:
        return False
    constants = [parser.expression_text(argument["expression"]) for argument in score["arguments"][1:]] or ["0"]
    arguments = f"{n_top}, '{score['function_name'].lower()}', {constants[0]}"
    among_top = parser.expression(_AMONG_TOP.format(arguments=arguments, limit=n_top))
    outermost, _, innermost = _selects(among_top)
    innermost["from_table"] = select["from_table"]
    innermost["where_clause"] = select["where_clause"]
    outermost["modifiers"][0]["orders"][0] |= {key: orders[0][key] for key in ("type", "null_order")}
    select["where_clause"] = joined("AND", [*conjuncts(select["where_clause"]), among_top])
    return True


def _is_row_by_row(select: Node) -> bool:
    """Whether a SELECT gives a line for each row of `activations` that meets a condition, which can be tried twice."""
    table = select["from_table"]
    if table["type"] != "BASE_TABLE" or table["table_name"].lower() != "activations":
        return False
    if table["sample"] or table["column_name_alias"] or select["aggregate_handling"] != "STANDARD_HANDLING":
        return False
    if any(select[clause] for clause in ("group_sets", "having", "qualify", "sample")):
        return False
    name = (table["alias"] or "activations").lower()
    aliases = {item["alias"].lower() for item in select["select_list"]}
    values = [
        item for item in select["select_list"] if item["class"] != "STAR" or item["replace_list"] or item["rename_list"]
    ]
    return all(is_about(value, lambda column: True, name, _OF_ONE_ROW) for value in values) and all(
        is_about(part, lambda column: column not in aliases, name, _OF_ONE_ROW)
        for part in conjuncts(select["where_clause"])
    )


def _score(select: Node, key: Node) -> Node | None:
    """The call that a SELECT is ordered by, if it is one of `_SCORES`."""
    if key["class"] == "COLUMN_REF" and len(key["column_names"]) == 1:
        named = [item for item in select["select_list"] if item["alias"].lower() == key["column_names"][0].lower()]
        key = named[0] if len(named) == 1 else key
    if key["class"] != "FUNCTION" or key["schema"] or not key.get("arguments"):
        return None
    act, *constants = (argument["expression"] for argument in key["arguments"])
    if tuple(map(_constant_kind, constants)) != _SCORES.get(key["function_name"].lower()):
        return None
    is_hidden = any(item["alias"].lower() == "act" for item in select["select_list"])
    is_act = act["class"] == "COLUMN_REF" and [name.lower() for name in act["column_names"]] == ["act"]
    return key if is_act and not is_hidden else None


def _constant_kind(expression: Node | None) -> str:
    return str(expression["literal"]["kind"]) if expression and expression["class"] == "CONSTANT" else ""
