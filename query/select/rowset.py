"""The SQL behind a selection. It gives the same rows every time that it runs."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa

from actdb._util.errors import Error, first_line
from actdb._util.spelling import either
from actdb.query.scan.handles import (
    Handles,
    StoredArray,
    common_width,
    foreign_handle_error,
)
from actdb.query.select.given_rows import EXTENT_ROWS, GivenRows, HeldHandles, extents_in, given_rows
from actdb.query.select.pieces import Extent, Piece, pieces
from actdb.query.select.stretches import Stretches
from actdb.query.sql.catalog import Table
from actdb.query.sql.quoting import between, identifier, inline_table
from actdb.query.sql.session import Session
from actdb.query.sql.snapshot import Snapshot
from actdb.query.sql.views import OF_ARRAYS, activation_columns, activations
from actdb.store.format.arrays import unkept_specs
from actdb.store.format.records import ArraySpec, Run

# A call or a subquery may be random, costly, or read something that changes, so it is evaluated just once.
_UNREPEATABLE = re.compile(r"\b(?!(in|and|or|not)\b)\w+\"?\s*\(|\b(select|from|current_\w+)\b", re.IGNORECASE)
_MANY_VALUES = re.compile(r"^\s*\*|\b(unnest|columns)\s*\(", re.IGNORECASE)
# These can read a column without naming it. A false match costs only speed.
_ANY_COLUMN = re.compile(r"\bcolumns\s*\(|#\s*\d|\bactivations\b(?!\.)|[(.,]\s*\*|u&", re.IGNORECASE)
# With these, one row's value may depend on other rows.
_ACROSS_ROWS = re.compile(r"\bover\b", re.IGNORECASE)
_BLOCK_ROWS = 1024  # matched rows are kept as a string of bits for each block of this many
PIECE_ROWS = 1 << 21  # the most rows that `in_order` reads in one query
_LEAST_ROWS_PER_PROMPT = 4
_MOST_PLANS_BY_PROMPT = 16


@dataclass(frozen=True)
class RowSet:
    """The rows of `activations` in one snapshot, or of a user's relation, that meet some conditions.

    A condition on runs, sites and layers only narrows the snapshot. Other plain conditions stay as SQL text. Anything
    that might give other rows the next time is evaluated once, into one bit for each row.
    """

    session: Session
    snapshot: Snapshot  # narrowed to the arrays that may have rows here
    description: str
    relation: GivenRows | None = None
    matched: Table | None = None  # the rows left by the last condition that had to be evaluated once
    conditions: tuple[str, ...] = ()  # the plain conditions after that one
    # The rows that meet the same conditions, and of which an ingest kept no vectors. A condition may fail on those
    # alone, as one that reads a vector does. That is their `fault`, which only a use of them raises.
    unkept: "RowSet | None" = None
    fault: str = ""

    @classmethod
    def of(cls, session: Session, rows: Any, *, quiet: bool = False) -> "RowSet":
        """`rows` is a condition, a relation, an Arrow table or None. `quiet` gives no notice of incomplete runs."""
        snapshot = session.current()
        if not quiet:
            session.announce(snapshot)
        unkept = snapshot.of_unkept_rows() if any(map(unkept_specs, snapshot.runs)) else None
        found = cls(session, snapshot, "true", unkept=cls(session, unkept, "true") if unkept else None)
        if isinstance(rows, str):
            return replace(found.where(rows), description=rows)._without_unused_runs()
        if isinstance(rows, duckdb.DuckDBPyRelation | pa.Table):
            description = "a table" if isinstance(rows, pa.Table) else rows.sql_query()
            return replace(found, description=description).with_relation(rows)
        if rows is not None:
            raise Error(f"Cannot select from a {type(rows).__name__}. Give a SQL condition, or a relation with `act`.")
        return found

    def with_relation(self, rows: Any) -> "RowSet":
        """The rows of a relation or an Arrow table, in this snapshot."""
        relation = given_rows(self.session, self.snapshot, rows)
        # The relation may have seen a run that is newer than the snapshot.
        snapshot = self.snapshot if relation.extents.keys() <= self.snapshot.arrays.keys() else self.session.current()
        if not relation.extents.keys() <= snapshot.arrays.keys():
            snapshot = snapshot.of_unkept_rows(and_others=True)
        if not relation.extents.keys() <= snapshot.arrays.keys():
            raise foreign_handle_error()
        return RowSet(self.session, snapshot.only_arrays(relation.extents), self.description, relation)

    def _where_or_fault(self, condition: str) -> "RowSet | None":
        """None once no array is left."""
        snapshot, _ = self.session.narrowed(self.snapshot, _checked(condition))
        if not snapshot.arrays:
            return None
        try:
            return replace(self, snapshot=snapshot) if self.fault else self.where(condition)
        except Error as error:
            return replace(self, snapshot=snapshot, fault=str(error))

    @property
    def arrays(self) -> dict[int, tuple[Run, ArraySpec]]:
        """Those that have rows here, by id and in order."""
        return {key: self.snapshot.arrays[key] for key in self._extents} if self.snapshot.arrays else {}

    def only_array(self, key: int) -> "RowSet":
        own = self.where(f"act.array = {key}") if self.relation else self
        return replace(own, snapshot=self.snapshot.only_arrays([key], keep_types=True), unkept=None)

    def _without_unused_runs(self) -> "RowSet":
        """Name only the files of the runs that have rows here, so that removing another run breaks nothing."""
        if len({(run.plan, run.dataset) for run in self.snapshot.runs}) < 2 or not self._extents:
            return self
        return replace(self, snapshot=self.snapshot.only_arrays(self._extents))

    def where(self, condition: str) -> "RowSet":
        checked = _checked(condition)
        result = replace(self, description=f"({self.description}) AND ({condition})")
        if self.unkept:
            result = replace(result, unkept=self.unkept._where_or_fault(condition))
        if not self.relation:  # whose own columns may have any names
            snapshot, is_decided = self.session.narrowed(self.snapshot, checked)
            result = replace(result, snapshot=snapshot)
            if is_decided:
                return result
        is_repeatable = not _UNREPEATABLE.search(condition)
        late = checked if is_repeatable else _checked(self.session.late_condition(checked))
        result = replace(result, conditions=(*self.conditions, late))
        try:
            if is_repeatable:
                self.session.fetch(f"DESCRIBE {result._source([])}")  # refuses a bad condition now
                return result
            return replace(result, matched=result._as_bits(), conditions=())
        except Error as error:
            if "Referenced column" in str(error):  # DuckDB suggests columns of like names, if it sees them all
                self.session.table(f"{result.source} LIMIT 0")
            raise

    @property
    def _bit_keys(self) -> tuple[str, str]:
        """The array and the number of a row in `matched`. A relation's rows go by their own, since handles repeat."""
        return ("0", "_repeat") if self.relation else ("act.array", "act.row")

    def _as_bits(self) -> Table:
        array, number = self._bit_keys
        return self.session.table(f"""
            SELECT {array} AS _in_array, {number} // {_BLOCK_ROWS} AS _block,
                bitstring_agg({number} % {_BLOCK_ROWS}, 0, {_BLOCK_ROWS - 1}) AS _bits
            FROM ({self._source([])}) GROUP BY 1, 2""")

    @property
    def source(self) -> str:
        """A query for every column. `select` is cheaper, since it joins only what it names."""
        return self._source(None)

    def _source(
        self, expressions: list[str] | None, within: dict[str, range] | None = None, *, by_prompt: bool = False
    ) -> str:
        """A query for `act` and the columns that some expressions may read, or with None all.

        A user's relation comes first, and `activations` fills in the rest. `within` bounds `row` and `prompt_id`.
        `by_prompt` gives only each prompt's first row, and `_length`.
        """
        wanted = self._named_in(None if expressions is None else [*expressions, *self.conditions])
        own = {name.lower() for name in self.relation.columns} if self.relation else set()
        wanted = [name for name in wanted if name not in own and name != "act"]
        source = ""
        if wanted or not self.relation:
            source = activations(self.snapshot, wanted, within, self._first_rows if by_prompt else None)
        if self.relation:
            table = f"FROM {self.relation.table}"
            if within:
                table += f" WHERE act.array IN {list(self.snapshot.arrays)} AND act.row {between(within['row'])}"
            joined = f"""
                SELECT t.*, a.* EXCLUDE (act) FROM ({table}) t
                LEFT JOIN ({source}) a ON a.act.array = t.act.array AND a.act.row = t.act.row"""
            source = joined if wanted else table
        if self.matched:
            array, number = self._bit_keys
            source = f"""
                SELECT s.* FROM ({source}) s JOIN {self.matched} m
                ON m._in_array = {array} AND m._block = {number} // {_BLOCK_ROWS}
                WHERE get_bit(m._bits, ({number} % {_BLOCK_ROWS})::INTEGER) = 1"""
        if not self.conditions:
            return source
        return f"SELECT * FROM ({source}) AS activations WHERE {' AND '.join(self.conditions)}"

    def _named_in(self, expressions: list[str] | None) -> list[str]:
        """The columns of `activations`, in lower case, whose names are in some SQL."""
        names = list(activation_columns(self.snapshot))
        text = " ".join(expressions or ()).lower().replace('""', '"')
        if expressions is None or _ANY_COLUMN.search(text):
            return names
        return [name for name in names if name in text and re.search(rf"(?<!\w){re.escape(name)}(?!\w)", text)]

    @cached_property
    def columns(self) -> list[str]:
        own = self.relation.columns if self.relation else []
        taken = {name.lower() for name in own}
        rest = [name for key, name in activation_columns(self.snapshot).items() if key not in taken]
        return [name for name in (*own, *rest) if name.lower() != "act"]

    @cached_property
    def _extents(self) -> dict[int, list[Extent]]:
        """Where the rows lie in each array that has any, by its id and in order."""
        if self.conditions or self.matched:
            found = extents_in(self.session, self._source([]))
        elif self.relation:
            found = self.relation.extents
        else:
            found = {key: _committed(self.snapshot, run) for key, (run, _) in self.snapshot.arrays.items()}
        return {key: found[key] for key in self.snapshot.arrays if found.get(key)}

    @property
    def n_rows(self) -> int:
        return sum(extent.n_rows for extents in self._extents.values() for extent in extents)

    @property
    def stored_arrays(self) -> list[StoredArray]:
        return [self.session.scope.stored_arrays[key] for key in sorted(self._extents)]

    @property
    def width(self) -> int:
        return common_width(self.stored_arrays)

    @cached_property
    def index(self) -> Handles:
        """The result of `read_index`, kept."""
        return self.read_index()

    def read_index(self) -> Handles:
        """Every row's handle, in order."""
        found = [handles for handles, _ in self.in_order([])]
        empty = np.empty(0, np.int64)
        arrays = np.concatenate([empty, *(handles.arrays for handles in found)])
        rows = np.concatenate([empty, *(handles.rows for handles in found)])
        return Handles(self.session.scope.stored_arrays, arrays, rows)

    def require_rows(self) -> None:
        if not self.n_rows:
            remedy = "See what the store holds with: " + either("db.sql('FROM runs')", "actdb ls STORE")
            if re.search(r"\bpos\s*=\s*-\d", self.description):
                remedy = "pos counts from the start. For the last token, write: pos_from_end = 0"
            if self.unkept and self.unkept.snapshot.arrays:
                remedy += " A run that kept only features or attention has rows for what reads those alone."
            raise Error(f"No rows match {self.description!r}. {remedy}")

    def names(self, columns: str | Iterable[str] | None) -> list[str]:
        if columns is None:
            return self.columns
        return [columns] if isinstance(columns, str) else list(columns)

    def kind_if_of_prompts(self, name: str) -> str:
        """The kind of a column that has one value for each prompt, or "" for any other column or expression."""
        key = str(name).lower()
        if self.relation and not {key, "prompt_id"}.isdisjoint(map(str.lower, self.relation.columns)):
            return ""
        if key == "text":
            return "text"
        labels = [file for run in self.snapshot.runs for file in self.snapshot.label_files(run)]
        if key not in self.snapshot.prompt_columns or any(file.token_ids and key in file.columns for file in labels):
            return ""
        kinds = self.snapshot.kinds[key] - {"null"}
        return kinds.pop() if len(kinds) == 1 else ""

    def expression(self, name: str) -> str:
        return expression(name, self.columns)

    def select(self, names: list[str], within: dict[str, range] | None = None) -> str:
        """A query for `_array`, `_row` and `_repeat`, then the names as `c0`, `c1`, ... Its rows are in no order."""
        expressions = [self.expression(name) for name in names]
        values = "".join(f", {expression} AS c{i}" for i, expression in enumerate(expressions))
        handle = f"act.array AS _array, act.row AS _row, {'_repeat' if self.relation else 0} AS _repeat"
        known = {name.lower() for name in ("act", "null", "true", "false", *self.columns)}
        is_mistyped = any(name.isidentifier() and name.lower() not in known for name in names)
        source = self._source(None if is_mistyped else expressions, within)  # so that DuckDB can suggest a column
        return f"SELECT {handle}{values} FROM ({source}) AS activations"

    def select_stretches(self, names: list[str]) -> str:
        """As `select`, but a line may stand for `_length` rows from `_row` on."""
        if not self._goes_by_prompt(names):
            return f"SELECT *, 1::BIGINT AS _length FROM ({self.select(names)})"
        expressions = [self.expression(name) for name in names]
        values = "".join(f", {expression} AS c{i}" for i, expression in enumerate(expressions))
        source = self._source(expressions, by_prompt=True)
        return (
            f"SELECT act.array AS _array, act.row AS _row, 0 AS _repeat{values}, _length FROM ({source}) AS activations"
        )

    def _goes_by_prompt(self, names: list[str]) -> bool:
        """Whether all rows of a prompt are alike in the conditions and these values, and it pays to read only one."""
        snapshot = self.snapshot
        plans = {run.plan: run for run in snapshot.runs}.values()
        n_rows = sum(run.n_rows for run in plans)
        n_prompts = sum(snapshot.contents.datasets[run.dataset].n_prompts for run in plans)
        if self.relation or self.matched or snapshot.incomplete or not 0 < len(plans) <= _MOST_PLANS_BY_PROMPT:
            return False
        # Finding the prompts' rows reads all of a plan once, where a condition might have skipped most of it.
        if n_rows < _LEAST_ROWS_PER_PROMPT * n_prompts or (self.conditions and n_rows > PIECE_ROWS):
            return False
        labels = [file for run in snapshot.runs for file in snapshot.label_files(run) if file.token_ids]
        alike = {*OF_ARRAYS, *snapshot.tags, *snapshot.columns, "prompt_id", "text"} - {"_length"}
        alike.difference_update(*(file.columns for file in labels))
        expressions = [*(self.expression(name) for name in names if str(name).lower() not in alike), *self.conditions]
        return all(self.session.is_decided_by(expression, alike) for expression in expressions)

    @cached_property
    def _first_rows(self) -> dict[str, Table]:
        return self.session.first_rows(self.snapshot)

    def stretches(self, names: list[str]) -> Iterator[Stretches]:
        """The rows in order, with the names as `c0`, `c1`, ..."""
        columns = ["array", "row", *(f"c{i}" for i in range(len(names)))]
        if not self._goes_by_prompt(names):
            yield from (Stretches.of_rows(table.rename_columns(columns)) for _, table in self.in_order(names))
            return
        for batch in self.session.stream(self._in_order_sql(self.select_stretches(names))):
            if len(batch):
                yield Stretches(pa.table(batch.columns, [*columns, "length"]))

    def ordered(self, names: list[str]) -> str:
        """As `select`, without `_repeat`, and in order of run, site, layer and row. `in_order` spares the sort."""
        return self._in_order_sql(self.select(names))

    def _in_order_sql(self, query: str) -> str:
        ids = list(self.snapshot.arrays)
        ranks = inline_table({"array_id": ("BIGINT", ids), "rank": ("INTEGER", list(range(len(ids))))})
        order = "a.rank, s._row, s._repeat" if self.relation else "a.rank, s._row"
        ranked = f"({query}) s LEFT JOIN {ranks} a ON a.array_id = s._array"
        return f"SELECT s.* EXCLUDE (_repeat) FROM {ranked} ORDER BY {order}"

    def in_order(self, names: list[str], n_rows: int = PIECE_ROWS) -> Iterator[tuple[Handles, pa.Table]]:
        """What `stream(ordered(names))` gives, in tables that are not empty. Its memory does not grow with the rows."""
        if _ACROSS_ROWS.search(" ".join(names)):
            yield from ((handles, pa.table(batch)) for handles, batch in self.stream(self.ordered(names)) if len(batch))
            return
        for piece in pieces(self._extents, n_rows):
            table = self._read(names, piece)
            if len(table):
                yield self.handles_in(table), table

    @property
    def _is_whole(self) -> bool:
        """Whether these are all the committed rows of the snapshot's arrays."""
        return not (self.conditions or self.matched or self.relation)

    def _read(self, names: list[str], piece: Piece) -> pa.Table:
        if self._is_whole and not names:
            return self._all_handles(piece)
        if isinstance(self.relation, HeldHandles) and not (names or self.conditions or self.matched):
            return self.relation.within(piece)
        narrowed = replace(self, snapshot=self.snapshot.only_arrays(piece.arrays, keep_types=True))
        return narrowed._sorted(self.session.fetch(narrowed.select(names, narrowed._bounds(names, piece.rows))))

    def _all_handles(self, piece: Piece) -> pa.Table:
        """It takes no query."""
        arrays, rows = [], []
        for key in piece.arrays:
            for extent in self._extents[key]:
                rows.append(np.arange(max(extent.rows.start, piece.rows.start), min(extent.rows.stop, piece.rows.stop)))
                arrays.append(np.full(len(rows[-1]), key))
        return pa.table({"_array": np.concatenate(arrays), "_row": np.concatenate(rows)})

    def _bounds(self, names: list[str], rows: range) -> dict[str, range]:
        """The rows of a piece and, if a join would be large, their prompts. It then builds on those alone."""
        snapshot = self.snapshot
        joined = {"text", *snapshot.columns}.intersection(
            self._named_in([*map(self.expression, names), *self.conditions])
        )
        sizes = [snapshot.contents.datasets[run.dataset].n_prompts for run in snapshot.runs]
        sizes += [run.n_rows for run in snapshot.runs if any(file.token_ids for file in snapshot.label_files(run))]
        if not joined or max(sizes) <= EXTENT_ROWS:
            return {"row": rows}
        lines = activations(snapshot, ["prompt_id"], {"row": rows})
        first, last = self.session.fetch(f"SELECT min(prompt_id), max(prompt_id) FROM ({lines})").columns
        return {"row": rows, "prompt_id": range(first[0].as_py() or 0, (last[0].as_py() or 0) + 1)}

    def _sorted(self, table: pa.Table) -> pa.Table:
        """Put what `select` gave in order. A scan of one array mostly is so already."""
        arrays, rows = table["_array"].to_numpy(), table["_row"].to_numpy()
        keys = [table["_repeat"].to_numpy(), rows] if self.relation else [rows]
        table = table.drop_columns("_repeat")
        if len(self.snapshot.arrays) > 1:
            ids = np.array(list(self.snapshot.arrays))
            by_id = ids.argsort()
            keys.append(by_id[ids[by_id].searchsorted(arrays)])
        elif (rows[1:] > rows[:-1]).all():
            return table
        return table.take(np.lexsort(keys))

    def metadata(self, names: list[str]) -> pa.Table:
        tables = [table for _, table in self.in_order(names)] or [self.session.fetch(f"{self.ordered(names)} LIMIT 0")]
        return pa.concat_tables(tables).drop_columns(["_array", "_row"]).rename_columns(names)

    def stream(self, query: str) -> Iterator[tuple[Handles, pa.RecordBatch]]:
        for batch in self.session.stream(query):
            yield self.handles_in(batch), batch

    def handles_in(self, table: pa.Table | pa.RecordBatch, prefix: str = "") -> Handles:
        """The handles in a result's columns `_array` and `_row`, whose names may have a prefix."""
        return Handles(
            self.session.scope.stored_arrays, table[f"{prefix}_array"].to_numpy(), table[f"{prefix}_row"].to_numpy()
        )


def expression(name: str, columns: list[str]) -> str:
    """SQL for what a user typed: the quoted column if there is one of that name, or else the expression."""
    if not isinstance(name, str):
        raise Error(f"{name!r:.60} is not a column. Give a column's name or a SQL expression.")
    if name.lower() in map(str.lower, columns):
        return identifier(name)
    if _MANY_VALUES.search(name):
        raise Error(f"{name!r} does not give one value for each row. Name each column or expression.")
    return _checked(name)


def _committed(snapshot: Snapshot, run: Run) -> list[Extent]:
    parts = sorted(snapshot.committed[run.id])
    ranges = [range(run.layout.n_rows)] if snapshot.is_complete(run) else [run.layout.rows(part) for part in parts]
    return [Extent(rows, len(rows)) for rows in ranges]


def _checked(expression: str) -> str:
    """One expression, in brackets, where even a trailing comment cannot reach the SQL around it."""
    try:
        duckdb.SQLExpression(expression)
    except (duckdb.Error, TypeError) as error:
        raise Error(f"{expression!r:.200} is not a column or a SQL expression ({first_line(error)}).") from None
    return f"({expression}\n)"
