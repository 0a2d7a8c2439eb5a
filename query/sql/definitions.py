"""What statements need of actdb's views, also by way of the user's own views, macros and prepared statements."""

import re
import weakref
from collections import defaultdict
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from actdb.query.sql.needs import Need, needs_of
from actdb.query.sql.syntax import Node, Parser, around_query, nodes

# These can read or describe a view without naming it.
_SEES_ALL = re.compile(
    r"\b(information_schema|duckdb_columns|pg_attribute|show\s+all|query(_table)?\s*\(|json_execute_\w+)", re.IGNORECASE
)


@dataclass(frozen=True, eq=False)
class Statement:
    """SQL, and the values of its parameters as far as they are known."""

    text: str
    params: list[Any] | dict[str, Any] | None = None


@dataclass(frozen=True)
class _Reading:
    """What one statement's own text reads."""

    needs: list[Need]
    functions: Collection[str] | None  # those that it calls. None if it was not understood, and may reach any name


class Definitions:
    def __init__(self, parser: Parser, views: Collection[str]) -> None:
        """`views` are actdb's."""
        self._parser, self._views = parser, views
        # A view's name, unless it is an alias or a file's.
        self._mention = re.compile(rf"(?<!\) AS )\b({'|'.join(views)})\b(?!\.parquet)", re.IGNORECASE)
        self._by_name: dict[str, list[Statement]] = {}
        self._relations: list[Statement] = []  # which definitions may read, though their SQL does not show it
        self._readings: weakref.WeakKeyDictionary[Statement, _Reading] = weakref.WeakKeyDictionary()

    def renew(self, definitions: Iterable[tuple[str, str]], relations: Iterable[Statement]) -> None:
        """Take the name and SQL of all that the user has defined, and more relations that those may read."""
        by_name = defaultdict(list)
        for name, sql in definitions:
            by_name[name.lower()].append(Statement(sql))
        self._by_name = dict(by_name)
        self._relations += relations

    def needs_by_view(self, statements: Iterable[Statement]) -> dict[str, list[tuple[Need, Any]]] | None:
        """Each need comes with the parameters of its conditions. None if the statements may read anything."""
        by_name, found = self._by_name, defaultdict(list)
        # A statement, the conditions on its result with their parameters, and the user's views that led to it.
        waiting: list[tuple[Statement, tuple[Node, ...], Any, tuple[str, ...]]]
        waiting = [(statement, (), statement.params, ()) for statement in statements]
        taken_whole: set[Statement] = set()
        while waiting:
            statement, conditions, params, path = waiting.pop()
            if _SEES_ALL.search(statement.text):
                return None
            names = [name for name in by_name if _may_name(statement.text, name)]
            if not names and not self._mention.search(statement.text):
                continue
            reading = self._reading(statement, conditions)
            whole = []
            for need in reading.needs:
                if need.table in self._views:
                    found[need.table].append((need, params))
                if need.table in path:  # another schema's view of the same name
                    whole += by_name[need.table]
                elif need.table in names:
                    # The conditions on a user's view hold within it too, as they do in a subquery.
                    waiting += [(one, need.conditions, params, (*path, need.table)) for one in by_name[need.table]]
                    whole += self._relations
            for name in names:
                if reading.functions is None or name in reading.functions:
                    whole += [*by_name[name], *self._relations]
            waiting += [(one, (), one.params, ()) for one in set(whole) - taken_whole]
            taken_whole.update(whole)
        return found

    def _reading(self, statement: Statement, conditions: tuple[Node, ...]) -> _Reading:
        if conditions:
            return self._read(statement.text, conditions)
        if statement not in self._readings:
            self._readings[statement] = self._read(statement.text, ())
        return self._readings[statement]

    def _read(self, text: str, conditions: tuple[Node, ...]) -> _Reading:
        with suppress(RecursionError):
            tree = self._parser.tree(around_query(text)[1])
            if tree is not None and not any(node.get("type") == "SHOW_REF" for node in nodes(tree)):
                functions = {node["function_name"].lower() for node in nodes(tree) if "function_name" in node}
                return _Reading(needs_of(tree, conditions), functions)
        return _Reading([Need(name) for name in set(map(str.lower, self._mention.findall(text)))], None)


def _may_name(text: str, name: str) -> bool:
    if '"' in name:  # which SQL spells otherwise
        return True
    return name in text.lower() and bool(re.search(rf"(?<!\w){re.escape(name)}(?!\w)", text.lower()))
