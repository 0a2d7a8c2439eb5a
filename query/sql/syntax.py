"""SQL as the trees that DuckDB's parser gives: dicts and lists, as `json_serialize_sql` writes them."""

import json
import re
import threading
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import duckdb

Node = dict[str, Any]
# DuckDB gives trees of queries alone. These are the statements that only say where a query's rows go.
_NAME = r"""(?:\w+|"[^"]*"|\.)+"""
_BEFORE_QUERY = re.compile(
    rf"""\s*(?:explain(?:\s+analyze)?
        |create\s+(?:or\s+replace\s+)?(?:temp\s+|temporary\s+)?(?:table|view)\s+(?>{_NAME})\s+as
        |insert\s+into\s+(?>{_NAME}))\s""",
    re.IGNORECASE | re.VERBOSE,
)
_COPY = re.compile(r"(\s*copy\s*\()(.*)(\)\s*to\s+'.*)", re.IGNORECASE | re.DOTALL)


class Parser:
    """Turns text into trees and back, for any thread. It has a cursor of its own, so it never waits for a query."""

    def __init__(self, cursor: duckdb.DuckDBPyConnection) -> None:
        self._cursor = cursor
        self._lock = threading.Lock()
        self._call = lru_cache(64)(self._call_now)

    def tree(self, query: str) -> Node | None:
        """A new tree of one query, or None if the text is anything else."""
        statements = json.loads(self._call("json_serialize_sql", query)).get("statements", [])
        return statements[0]["node"] if len(statements) == 1 else None

    def syntax_error(self, query: str) -> str | None:
        found = json.loads(self._call("json_serialize_sql", query))
        return found["error_message"] if found.get("error_type") == "parser" else None

    def text(self, tree: Node) -> str:
        return self._call("json_deserialize_sql", json.dumps({"error": False, "statements": [{"node": tree}]}))

    def expression(self, text: str) -> Node:
        """The tree of an expression that is known to be valid."""
        tree = self.tree(f"SELECT {text}")
        assert tree is not None
        expression: Node = tree["select_list"][0]
        return expression

    def expression_text(self, expression: Node) -> str:
        tree = self.tree("SELECT 1")
        assert tree is not None
        return self.text(tree | {"select_list": [expression]}).removeprefix("SELECT ")

    def _call_now(self, function: str, argument: str) -> str:
        with self._lock:
            return str(self._cursor.execute(f"SELECT system.{function}(?)", [argument]).fetchall()[0][0])


def around_query(statement: str) -> tuple[str, str, str]:
    """Cut a statement such as CREATE TABLE AS into what comes before its query, the query, and what comes after."""
    if match := _BEFORE_QUERY.match(statement):
        return match[0], statement[match.end() :], ""
    if match := _COPY.fullmatch(statement):
        return match[1], match[2], match[3]
    return "", statement, ""


def nodes(tree: Any, *, skip: str = "") -> Iterator[Node]:
    """Every dict in a tree, but for those under the key `skip`."""
    waiting = [tree]
    while waiting:
        item = waiting.pop()
        if isinstance(item, list):
            waiting += item
        elif isinstance(item, dict):
            yield item
            waiting += [value for key, value in item.items() if key != skip and isinstance(value, dict | list)]


def conjuncts(condition: Node | None) -> list[Node]:
    """The parts of a condition that AND joins."""
    if condition is None:
        return []
    if condition["type"] != "CONJUNCTION_AND":
        return [condition]
    return [part for child in condition["children"] for part in conjuncts(child)]


def joined(operator: str, conditions: list[Node]) -> Node:
    """One or more conditions, with "AND" or "OR" between them."""
    if len(conditions) == 1:
        return conditions[0]
    return {"class": "CONJUNCTION", "type": f"CONJUNCTION_{operator}", "alias": "", "children": conditions}


def without_places(tree: Any) -> Any:
    """A tree without its nodes' places in the text, so that it can be compared with another."""
    if isinstance(tree, list):
        return [without_places(item) for item in tree]
    if isinstance(tree, dict):
        return {key: without_places(value) for key, value in tree.items() if not key.startswith("query_location")}
    return tree
