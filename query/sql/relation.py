"""DuckDB's relations and errors, in actdb's voice."""

import functools
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import duckdb
import pyarrow as pa

from actdb._util.errors import Error, notify
from actdb.query.sql.functions import FUNCTIONS, Scope, usage


@contextmanager
def translating_errors(scope: Scope, *, show_line: bool = False) -> Iterator[None]:
    """Raise what goes wrong in DuckDB as an `Error`, and pass on what the vector functions noticed."""
    try:
        yield
    except (duckdb.Error, pa.ArrowException, OSError) as error:
        scope.notices.clear()
        raise Error(_reworded(str(error), scope, show_line)) from None
    if scope.notices:
        notice, scope.notices = scope.notices[0], []
        notify(notice)


def running(scope: Scope, *, show_line: bool = False) -> AbstractContextManager[None]:
    """Around the start of a query, which reads saved vectors as they are now."""
    scope.vectors.clear()
    return translating_errors(scope, show_line=show_line)


def _reworded(message: str, scope: Scope, show_line: bool) -> str:
    if ours := re.search(r"executing the UDF: Error: (.*?)(\n\nAt:|\Z)", message, re.DOTALL):
        return ours[1]
    if (macro := re.search(r"Macro (\w+)\(\) does not support", message)) and macro[1] in FUNCTIONS:
        return f"{macro[1]}() was given the wrong number of arguments. Write {usage(macro[1])}."
    if 'Function "centroid" is a Macro' in message:
        return "centroid() takes no FILTER, DISTINCT or ORDER BY. To keep some rows, write centroid(act, condition)."
    if "Out of Memory" in message:
        return (
            "The query needs more memory than its budget. Raise it with --memory, or, for centroids over "
            "very many rows, use Selection.moments, which streams."
        )
    if ours := re.search(r"\bUnreachable: (.*?)(\n\nAt:|\Z)", message, re.DOTALL):
        return ours[1]
    if str(scope.store.root) in message and "Binder" not in message:
        return f"{message.splitlines()[0]}\nA run was removed or is damaged; see: actdb verify STORE"
    if 'STRUCT("array" BIGINT' in message and "Binder" in message:
        hint = "act is a handle, not numbers. Use centroid(act), dim(act, i), vec_sub(act, w) or vec(act)."
        return f"{message.splitlines()[0]}\n{hint}"
    message = message if show_line else message.split("\n\nLINE ")[0]
    if column := re.search(r'Referenced column "(.*?)" not found', message):
        usual = "Text goes in single quotes, as in run = 'base'; and prompts are always in the column text."
        return f"{message}\n{'Name your own column with --label.' if column[1] == 'label' else usual}"
    return message


class Relation:
    """A DuckDB relation whose errors are `actdb.Error`s, though it runs long after `Database.sql` returned."""

    def __init__(self, relation: duckdb.DuckDBPyRelation, scope: Scope) -> None:
        self._relation, self._scope = relation, scope

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return duckdb.DuckDBPyRelation

    def __getattr__(self, name: str) -> Any:
        with translating_errors(self._scope, show_line=True):
            member = getattr(self._relation, name)
        return functools.partial(self._call, member) if callable(member) else self._wrapped(member)

    def _call(self, method: Any, *args: Any, **kwargs: Any) -> Any:
        with running(self._scope, show_line=True):
            return self._wrapped(method(*map(unwrapped, args), **{k: unwrapped(v) for k, v in kwargs.items()}))

    def _wrapped(self, value: Any) -> Any:
        return Relation(value, self._scope) if isinstance(value, duckdb.DuckDBPyRelation) else value

    def __dir__(self) -> list[str]:
        return dir(self._relation)


def _forward(name: str) -> Any:
    return lambda self, *args, **kwargs: self._call(getattr(self._relation, name), *args, **kwargs)


# Python looks these up on the class, past __getattr__.
for _name in (
    "__repr__",
    "__str__",
    "__len__",
    "__getitem__",
    "__contains__",
    "__iter__",
    "__arrow_c_stream__",
):
    if hasattr(duckdb.DuckDBPyRelation, _name):
        setattr(Relation, _name, _forward(_name))


def unwrapped(value: Any) -> Any:
    return value._relation if type(value) is Relation else value


def batches(relation: Any) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
    """Stream one of our relations."""
    reader = relation.to_arrow_reader(1 << 14)
    return reader.schema, read_batches(reader, relation._scope)


def read_batches(reader: pa.RecordBatchReader, scope: Scope) -> Iterator[pa.RecordBatch]:
    while True:
        with translating_errors(scope):
            batch = next(reader, None)
        if batch is None:
            return
        yield batch
