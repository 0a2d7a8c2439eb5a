"""SQL that can read the store and nothing else, as the explorer's must.

There are two fences. A query's tree may hold only what reads the views. And DuckDB itself opens no file outside the
store, loads no extension and changes no setting. That alone would not do, since it would still write within the store.
"""

import re
from collections.abc import Collection, Iterator
from typing import Any

import duckdb

from actdb._util.errors import Error, listing
from actdb.query.sql.quoting import literal
from actdb.query.sql.syntax import Node, Parser
from actdb.store.files import duckdb_path
from actdb.store.store import Store

_QUERIES = {"SELECT_NODE", "SET_OPERATION_NODE", "RECURSIVE_CTE_NODE", "CTE_NODE"}  # a WITH could also hold a COPY
_TABLE_FUNCTIONS = {"range", "generate_series", "unnest", "json_each", "json_tree"}
# These read settings, plan other SQL, change the connection, or cannot be interrupted. Those with _ are actdb's own.
_OTHER_FUNCTIONS = re.compile(
    r"_.*|pg_.*|current_setting|getenv|getvariable|json_serialize_plan|write_log|set(seed|val)|nextval|sleep_ms"
)


def confine(connection: duckdb.DuckDBPyConnection, store: Store) -> None:
    # DuckDB is given a file's name as a pattern, and then opens it by the plain name.
    folders = ", ".join(map(literal, dict.fromkeys([duckdb_path(store.root), str(store.root)])))
    connection.execute(f"""
        SET enable_progress_bar = true; SET enable_progress_bar_print = false;
        SET autoload_known_extensions = false; SET allow_community_extensions = false;
        SET allowed_directories = [{folders}]; SET enable_external_access = false; SET lock_configuration = true""")


def check_only_reads(parser: Parser, query: str, views: Collection[str]) -> None:
    tree = parser.tree(query)
    if tree is None:
        if message := parser.syntax_error(query):
            raise Error(f"That is not SQL: {message}.")
        raise _refusal(
            "is not one query (a PIVOT needs its IN list)" if "pivot" in query.lower() else "is not one query"
        )
    for node, tables in _with_scopes(tree, frozenset(map(_folded, views))):
        if reason := _objection(node, tables):
            raise _refusal(reason, views)


def _with_scopes(tree: Node, views: frozenset[bytes]) -> Iterator[tuple[Node, frozenset[bytes]]]:
    """Every node, with the tables that it may name. Outside its scope, a WITH's name would mean a file or a catalog."""
    waiting: list[tuple[Any, frozenset[bytes]]] = [(tree, views)]
    while waiting:
        item, tables = waiting.pop()
        if isinstance(item, list):
            waiting += [(one, tables) for one in item]
        elif isinstance(item, dict):
            yield item, tables
            for entry in item.get("cte_map", {}).get("map", ()):
                waiting.append((entry["value"], tables))
                tables |= {_folded(entry["key"])}
            for key, value in item.items():
                if (item.get("type"), key) == ("RECURSIVE_CTE_NODE", "right"):
                    waiting.append((value, tables | {_folded(item["cte_name"])}))
                elif key != "cte_map":
                    waiting.append((value, views if item.get("type") == "SHOW_REF" else tables))


def _folded(name: str) -> bytes:
    """As DuckDB compares names: only ASCII letters have two cases."""
    return name.encode().lower()


def _objection(node: Node, tables: Collection[bytes]) -> str | None:
    kind = str(node.get("type"))
    if kind.endswith("_NODE") and kind not in _QUERIES:
        return "writes"
    if kind == "BASE_TABLE":
        name = ".".join(filter(None, (node["catalog_name"], node["schema_name"], node["table_name"])))
        return None if _folded(name) in tables else f"reads {name!r}"
    if kind == "SHOW_REF" and not node.get("query"):
        return "shows a setting or a catalog"
    if kind == "TABLE_FUNCTION":
        name = node["function"].get("function_name", "")
        return None if name.lower() in _TABLE_FUNCTIONS else f"calls {name}"
    name = node.get("function_name", "")
    return f"calls {name}" if _OTHER_FUNCTIONS.fullmatch(name.lower()) else None


def _refusal(reason: str, views: Collection[str] = ()) -> Error:
    known = f" The views are {listing(views, len(views))}." if reason.startswith("reads") else ""
    return Error(f"Here SQL may only read the store's views, and this {reason}.{known} For more, use: actdb sql")
