"""What a query needs of the views: which of their columns, and under which conditions.

    SELECT label FROM activations WHERE run = 'a' AND pos > 3

needs the columns label, run and pos of the lines that meet both conditions. The catalog then tries those conditions
that are about runs alone, and builds the view from the runs that pass. The query still applies all its conditions, so
to need too much costs only time. Whatever is not understood here therefore needs everything.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from actdb.query.sql.syntax import Node, conjuncts, joined, nodes

# An expression made of these alone has the same value whenever and wherever it is computed.
_STEADY_CLASSES = {
    *("COLUMN_REF", "CONSTANT", "PARAMETER"),
    *("COMPARISON", "CONJUNCTION", "OPERATOR", "BETWEEN", "CAST", "CASE"),
}
_STEADY_FUNCTIONS = {
    *("contains", "list_contains", "list_value", "row", "lower", "upper"),
    *("starts_with", "ends_with", "prefix", "suffix", "regexp_matches", "regexp_full_match"),
}
# For each type of join, the sides from which a WHERE clause's conditions can remove lines before it.
_FILTERED_SIDES = {"INNER": ("left", "right"), "LEFT": ("left",), "SEMI": ("left",), "ANTI": ("left",)}


@dataclass(frozen=True)
class Need:
    """One mention of a table or view. Names are in lower case."""

    table: str
    columns: frozenset[str] | None = None  # None for all. Some may be other tables'.
    conditions: tuple[Node, ...] = ()  # every line that is needed meets all of these


def needs_of(tree: Node, conditions: Collection[Node] = ()) -> list[Need]:
    """Only those lines of the query's result are used that meet `conditions`."""
    reader = _Reader(tree)
    reader.query(tree, {}, list(conditions), all_columns=True)
    return reader.needs


def about(conditions: Collection[Node], has_column: Callable[[str], bool], table: str = "") -> list[Node]:
    """What follows from some conditions for some columns alone. In the result, no name has `table.` before it."""
    found = (_about(condition, has_column, table) for condition in conditions)
    return [condition for condition in found if condition is not None]


def is_about(
    condition: Node, has_column: Callable[[str], bool], table: str = "", functions: Collection[str] = ()
) -> bool:
    """Whether these columns alone decide an expression. It may also call `functions`."""
    for node in nodes(condition):
        kind = node.get("class")
        if kind == "COLUMN_REF":
            *qualifiers, name = (part.lower() for part in node["column_names"])
            if qualifiers not in ([], [table]) or not has_column(name):
                return False
        elif kind == "FUNCTION":
            is_steady = node["is_operator"] or node["function_name"].lower() in (*_STEADY_FUNCTIONS, *functions)
            if not is_steady or node["schema"] not in ("", "main"):
                return False
        elif kind is not None and kind not in _STEADY_CLASSES:
            return False
    return True


def _about(condition: Node, has_column: Callable[[str], bool], table: str) -> Node | None:
    if condition["class"] == "CONJUNCTION":
        parts = about(condition["children"], has_column, table)
        if condition["type"] == "CONJUNCTION_AND":
            return joined("AND", parts) if parts else None
        return joined("OR", parts) if len(parts) == len(condition["children"]) else None
    if not is_about(condition, has_column, table):
        return None
    is_qualified = any(len(node.get("column_names", ())) > 1 for node in nodes(condition))
    return _unqualified(condition) if is_qualified else condition


def _unqualified(tree: Any) -> Any:
    if isinstance(tree, list):
        return [_unqualified(item) for item in tree]
    if isinstance(tree, dict):
        return {key: value[-1:] if key == "column_names" else _unqualified(value) for key, value in tree.items()}
    return tree


@dataclass(frozen=True)
class _Named:
    """A query of a WITH clause, and the others that it can see."""

    query: Node
    has_own_names: bool  # whether its columns are named anew, by position
    visible: "dict[str, _Named]"


class _Reader:
    """Walks down a query, carrying the conditions of the WHERE clauses above, and whether all columns show."""

    def __init__(self, tree: Node) -> None:
        self.needs: list[Need] = []
        self._names = frozenset(name.lower() for node in nodes(tree) for name in _column_names(node))
        references = [node["column_names"] for node in nodes(tree) if node.get("class") == "COLUMN_REF"]
        self._last_names = {reference[-1].lower() for reference in references}
        self._unused: dict[int, _Named] = {}
        self._read: set[tuple[int, bool, tuple[int, ...]]] = set()
        self._conditions: list[list[Node]] = []  # kept alive, so that the ids in `_read` stay theirs

    def query(self, node: Node, named: dict[str, _Named], conditions: list[Node], *, all_columns: bool) -> None:
        own = []
        for entry in node["cte_map"]["map"]:
            own.append(_Named(entry["value"]["query_node"], bool(entry["value"].get("aliases")), named))
            self._unused[id(own[-1])] = own[-1]
            named = {**named, entry["key"].lower(): own[-1]}
        if node["type"] == "SELECT_NODE":
            self._select(node, named, conditions, all_columns)
            self._anywhere([value for key, value in node.items() if key not in ("cte_map", "from_table")], named)
        else:
            self._anywhere([value for key, value in node.items() if key != "cte_map"], named)
        for query in reversed(own):
            if id(query) in self._unused:  # DuckDB may bind it all the same
                self._named(query, [], all_columns=True)

    def _select(self, node: Node, named: dict[str, _Named], outer: list[Node], all_columns: bool) -> None:
        conditions = conjuncts(node["where_clause"])
        if _keeps_lines(node):
            conditions += about(outer, lambda name: _passes_on(node, name))
        if node["sample"]:  # it is drawn before the WHERE clause
            conditions = []
        self._table(node["from_table"], named, conditions, _reads_all_columns(node, all_columns))

    def _table(self, node: Node, named: dict[str, _Named], conditions: list[Node], all_columns: bool) -> None:
        kind = node["type"]
        alias = (node["alias"] or node.get("table_name", "")).lower()
        # A table's name can stand for a whole line, and columns can be named anew by position.
        all_columns = all_columns or bool(node.get("column_name_alias")) or alias in self._last_names
        if node.get("column_name_alias") or node["sample"]:
            conditions = []
        if kind == "JOIN":
            sides = _FILTERED_SIDES.get(node["join_type"], ())
            if node["ref_type"] not in ("REGULAR", "CROSS", "NATURAL") or alias:
                sides = ()
            if sides == ("left", "right"):
                conditions = conditions + conjuncts(node["condition"])
            rest = [value for key, value in node.items() if key not in ("left", "right")]
            all_columns = all_columns or node["ref_type"] == "NATURAL" or _has_wildcard(rest)
            # A function on the right can read the left side's columns.
            all_on_left = all_columns or (node["right"]["type"] == "TABLE_FUNCTION" and _has_wildcard(node["right"]))
            self._table(node["left"], named, conditions if "left" in sides else [], all_on_left)
            self._table(node["right"], named, conditions if "right" in sides else [], all_columns)
            self._anywhere(rest, named)
            return
        conditions = about(conditions, lambda name: True, alias)
        if kind == "SUBQUERY":
            self.query(node["subquery"]["node"], named, conditions, all_columns=all_columns)
        elif kind == "BASE_TABLE":
            name = node["table_name"].lower()
            if name in named and len(node["qualified_name"]["path"]) == 1:
                self._named(named[name], conditions, all_columns=all_columns)
            else:
                self.needs.append(Need(name, None if all_columns else self._names, tuple(conditions)))
        else:
            self._anywhere(list(node.values()), named)

    def _named(self, named: _Named, conditions: list[Node], *, all_columns: bool) -> None:
        self._unused.pop(id(named), None)
        if named.has_own_names:
            conditions, all_columns = [], True
        # Without this, queries that each mention the one before twice would take exponential time.
        key = (id(named.query), all_columns, tuple(map(id, conditions)))
        if key not in self._read:
            self._read.add(key)
            self._conditions.append(conditions)
            self.query(named.query, named.visible, conditions, all_columns=all_columns)

    def _anywhere(self, tree: Any, named: dict[str, _Named]) -> None:
        """Find the queries and tables within anything else. Nothing above them narrows what they need."""
        if isinstance(tree, list):
            for item in tree:
                self._anywhere(item, named)
        elif isinstance(tree, dict):
            if "cte_map" in tree:
                self.query(tree, named, [], all_columns=True)
            elif tree.get("type") == "BASE_TABLE":
                self._table(tree, named, [], True)
            else:
                self._anywhere([value for value in tree.values() if isinstance(value, dict | list)], named)


def _column_names(node: Node) -> list[str]:
    """The names in one node that may be columns'. In `a.b` either may."""
    if node.get("class") == "COLUMN_REF":
        return list(node["column_names"])
    if node.get("class") == "STAR":
        return [node["relation_name"], *node["exclude_list"], *(entry["key"] for entry in node["replace_list"])]
    if node.get("class") == "FUNCTION":  # in `text.lower()`, the column looks like a schema
        return list(node["qualified_name"]["path"][:-1])
    return [*node.get("using_columns", ()), *([node["column"]] if isinstance(node.get("column"), str) else [])]


def _has_wildcard(tree: Any) -> bool:
    return any(node.get("class") in ("STAR", "POSITIONAL_REFERENCE") for node in nodes(tree, skip="subquery"))


def _is_plain_star(item: Node) -> bool:
    return item["class"] == "STAR" and not item["columns"] and not item["expr"]


def _reads_all_columns(select: Node, all_show: bool) -> bool:
    """Whether a SELECT's result depends on columns that nothing names."""
    stars = [item for item in select["select_list"] if _is_plain_star(item)]
    others = [item for item in select["select_list"] if not _is_plain_star(item)]
    orders = [order["expression"] for modifier in select["modifiers"] for order in modifier.get("orders", ())]
    is_ordered_by_all = len(orders) == 1 and orders[0]["class"] == "STAR" and not orders[0]["expr"]
    clauses = [select[key] for key in ("where_clause", "group_expressions", "having", "qualify")]
    replacements = [star["replace_list"] for star in stars]
    if _has_wildcard([others, replacements, clauses, [] if is_ordered_by_all else select["modifiers"]]):
        return True
    is_ordered_by_place = is_ordered_by_all or any(order["class"] not in ("COLUMN_REF", "FUNCTION") for order in orders)
    is_distinct = any(modifier["type"] == "DISTINCT_MODIFIER" for modifier in select["modifiers"])
    return bool(stars) and (all_show or is_ordered_by_place or is_distinct or _is_grouped(select))


def _is_grouped(select: Node) -> bool:
    return bool(select["group_sets"] or select["having"]) or select["aggregate_handling"] != "STANDARD_HANDLING"


def _keeps_lines(select: Node) -> bool:
    """Whether each line of a SELECT's result comes from one line of one table, whatever other lines that has."""
    if _is_grouped(select) or select["qualify"] or select["from_table"]["type"] == "JOIN":
        return False
    if any(modifier["type"] != "ORDER_MODIFIER" for modifier in select["modifiers"]):
        return False
    return not any(node.get("class") == "WINDOW" for node in nodes([select["select_list"], select["modifiers"]]))


def _passes_on(select: Node, name: str) -> bool:
    """Whether a SELECT's column of this name can only be its table's."""
    is_shown = False
    for item in select["select_list"]:
        if _is_plain_star(item) and not item["rename_list"] and not item["qualified_exclude_list"]:
            if name in map(str.lower, _column_names(item)) or item["relation_name"]:
                return False
            is_shown = True
        elif item["class"] == "COLUMN_REF" and not item["alias"] and item["column_names"][-1].lower() == name:
            if len(item["column_names"]) > 1:
                return False
            is_shown = True
        elif item["alias"].lower() == name or _may_give_many_columns(item):
            return False
    return is_shown


def _may_give_many_columns(item: Node) -> bool:
    return _has_wildcard(item) or any(node.get("function_name", "").lower() == "unnest" for node in nodes(item))
