"""The joins that give a view the text of prompts, and the user's own columns. Only the wanted ones are read.

A column's value is the first that there is of: the newest label of the token, the newest label of the prompt, and the
dataset's own. In the SQL, those are `t`, `l` and `p`, and the wanted columns are `c0`, `c1`, ...
"""

from collections import defaultdict
from dataclasses import dataclass

from actdb.query.sql.column_types import NO_VALUES, UNREADABLE, common_type, holds, type_of_kinds
from actdb.query.sql.quoting import identifier, literal, parquet
from actdb.query.sql.snapshot import ColumnFile, Snapshot
from actdb.store.format.records import Run

_Shape = tuple[tuple[str, str, str], ...]  # of a file's wanted columns: each one's key, name in the file, and type


@dataclass(frozen=True)
class _Wanted:
    name: str
    alias: str
    type: str
    is_exact: bool  # whether `type` is sure to hold the values of all files

    def converted(self, column: str, type_: str) -> str:
        """A file's column in the common type. If that may change values, each comes with whether it did."""
        if self.is_exact:
            return column if type_ == self.type else f"{column}::{self.type}"
        value = f"TRY_CAST({column} AS {self.type})"
        return f"{{'value': {value}, 'changed': TRY_CAST({value} AS {type_}) IS DISTINCT FROM {column}}}"

    def checked(self, converted: str) -> str:
        """The check comes last, so that a value that the query does not use cannot fail it."""
        if self.is_exact:
            return converted
        message = (
            f"Column {self.name!r} has several types here, and as {self.type} one of its values would change. "
            "Name only runs in which it has one type, as in: WHERE run = 'base'. To join such runs, first copy each "
            "with CREATE TABLE AS."
        )
        return f"CASE WHEN ({converted}).changed THEN error({literal(message)}) ELSE ({converted}).value END"


class UserColumns:
    """For the columns `keys` of a snapshot's runs. Without `per_token`, a view has a line for each prompt.

    A run's plan and dataset are its index, which many runs may share. `indexes` has one run of each, and `number` gives
    its place there. That is its file's place in the scan of plans too, so DuckDB can skip the files of other runs.
    """

    def __init__(self, snapshot: Snapshot, keys: list[str], *, text: bool, per_token: bool) -> None:
        self._snapshot, self._text, self._per_token = snapshot, text, per_token
        snapshot.check_labels(keys)
        self._wanted = self._with_types(keys)
        by_shape: dict[_Shape, list[Run]] = defaultdict(list)
        for run in {self._index(run): run for run in snapshot.runs}.values():
            by_shape[self._shape(snapshot.prompt_files[run.dataset])].append(run)
        self._runs_by_shape = by_shape
        self.indexes = [run for runs in by_shape.values() for run in runs]
        self._numbers = {self._index(run): number for number, run in enumerate(self.indexes)}
        self._own = {key for shape in by_shape for key, _, _ in shape}

    def number(self, run: Run) -> int:
        return self._numbers[self._index(run)]

    def _index(self, run: Run) -> tuple[str, str]:
        return run.plan if self._per_token else "", run.dataset

    def prompts(self) -> str:
        """A subquery with `index_no`, `prompt_id`, and the wanted columns of the datasets themselves."""
        fixed = {"prompt_id": "BIGINT", "text": "VARCHAR"} if self._text else {"prompt_id": "BIGINT"}
        scans = []
        for shape, runs in self._runs_by_shape.items():
            paths = [self._snapshot.prompt_files[run.dataset].path for run in runs]
            n_prompts = sum(self._snapshot.contents.datasets[run.dataset].n_prompts for run in runs)
            columns = fixed | {name: type_ for _, name, type_ in shape if type_ != UNREADABLE}
            files = parquet(paths, columns if len(self.indexes) > 1 else None, n_prompts)
            first = self.number(runs[0])
            number = f"file_index + {first}::UBIGINT" if first else "file_index"
            values = [f"{self._converted(*column)} AS {self._wanted[column[0]].alias}" for column in shape]
            scans.append(f"SELECT {', '.join([f'{number} AS index_no', *fixed, *values])} FROM {files}")
        return f"({' UNION ALL BY NAME '.join(scans)})"

    def values_and_joins(self) -> tuple[dict[str, str], str]:
        """Each column's SQL, by key, and the joins that it needs. They follow `r` and `a`, or else `p`."""
        joins = []
        if self._per_token and (self._own or self._text):
            joins.append(f"JOIN {self.prompts()} p ON {self._same('p', ['prompt_id'])}")
        values = {key: f"p.{self._wanted[key].alias}" for key in self._own}
        joins.append(self._overlay("l", ["prompt_id"], values))
        if self._per_token:
            joins.append(self._overlay("t", ["prompt_id", "pos"], values))
        found = {
            key: wanted.checked(values[key]) if key in values else f"NULL::{wanted.type}"
            for key, wanted in self._wanted.items()
        }
        return found, " ".join(joins)

    def _same(self, table: str, keys: list[str]) -> str:
        same = [f"{table}.{key} = {'r' if self._per_token else 'p'}.{key}" for key in keys]
        return " AND ".join([*same, f"{table}.index_no = a.index_no"] if len(self.indexes) > 1 else same)

    def _overlay(self, table: str, keys: list[str], values: dict[str, str]) -> str:
        """Put the labels that have these keys over `values`, and return their join. All share one."""
        files = [
            (number, file)
            for number, run in enumerate(self.indexes)
            for file in self._snapshot.label_files(run)
            if (file.token_ids is not None) == ("pos" in keys) and not file.columns.keys().isdisjoint(self._wanted)
        ]
        if not files:
            return ""
        labelled = {key: self._wanted[key].alias for _, file in files for key in file.columns if key in self._wanted}
        has_rivals = len({number for number, _ in files}) < len(files)
        # A label may be NULL, and still hide an older value. So where there is one to hide, labels come in boxes.
        boxed = {key for key in labelled if has_rivals or key in values}
        labels = self._labels(files, keys, boxed)
        if has_rivals:
            newest = ", ".join(f"arg_max({alias}, age) AS {alias}" for alias in labelled.values())
            labels = f"SELECT index_no, {', '.join(keys)}, {newest} FROM ({labels}) GROUP BY ALL"
        for key, alias in labelled.items():
            label = f"{table}.{alias}.label" if key in boxed else f"{table}.{alias}"
            values[key] = f"if({table}.{alias} IS NULL, {values[key]}, {label})" if key in values else label
        return f"LEFT JOIN ({labels}) {table} ON {self._same(table, keys)}"

    def _labels(self, files: list[tuple[int, ColumnFile]], keys: list[str], boxed: set[str]) -> str:
        """The lines of files, each given with its index's number. Their `age` is larger the newer they are."""
        ages_by_shape: dict[_Shape, list[int]] = defaultdict(list)
        for age, (_, file) in enumerate(files):
            ages_by_shape[self._shape(file)].append(age)
        scans = []
        for shape, ages in ages_by_shape.items():
            values = [f"{_by_file([files[age][0] for age in ages])}::UBIGINT AS index_no", f"{_by_file(ages)} AS age"]
            for key, name, type_ in shape:
                value = self._converted(key, name, type_)
                values.append(
                    f"{f'struct_pack(label := {value})' if key in boxed else value} AS {self._wanted[key].alias}"
                )
            scans.append(f"SELECT {', '.join([*keys, *values])} FROM {parquet(files[age][1].path for age in ages)}")
        return " UNION ALL BY NAME ".join(scans)

    def _converted(self, key: str, name: str, type_: str) -> str:
        wanted = self._wanted[key]
        if type_ == NO_VALUES:
            return wanted.converted(f"NULL::{wanted.type}", wanted.type)
        if type_ == UNREADABLE:
            message = f"Column {wanted.name!r} could not be read from a file in {self._snapshot.store.root}."
            return wanted.converted(f"error({literal(message)})::{wanted.type}", wanted.type)
        return wanted.converted(identifier(name), type_)

    def _shape(self, file: ColumnFile) -> _Shape:
        """Files of one shape can share a scan."""
        wanted = [(key, column) for key, column in file.columns.items() if key in self._wanted]
        return tuple((key, column.name, self._snapshot.file_types.of(file.path, column)) for key, column in wanted)

    def _with_types(self, keys: list[str]) -> dict[str, _Wanted]:
        """A column's type comes from the runs that the query names, so no other run can change it."""
        snapshot = self._snapshot
        types: dict[str, set[str]] = {key: set() for key in keys}
        for run in {self._index(run): run for run in snapshot.typed_runs}.values() if keys else ():
            labels = [file for file in snapshot.label_files(run) if self._per_token or file.token_ids is None]
            for file in (snapshot.prompt_files[run.dataset], *labels):
                for key, column in file.columns.items():
                    if key in types:
                        types[key].add(snapshot.file_types.of(file.path, column))
        wanted = {}
        for i, (key, found) in enumerate(types.items()):
            found -= {NO_VALUES, UNREADABLE}
            common = common_type(found) if found else type_of_kinds(snapshot.kinds[key])
            wanted[key] = _Wanted(snapshot.columns[key], f"c{i}", common, all(holds(common, type_) for type_ in found))
        return wanted


def _by_file(numbers: list[int]) -> str:
    """SQL for one of these numbers, by the place of a line's file in its scan."""
    return str(numbers[0]) if len(set(numbers)) == 1 else f"{numbers}[file_index::BIGINT + 1]"
