"""The SQL behind the views of runs, prompts, tokens and rows. Each takes a snapshot, and the columns that are wanted.

A view reads the files of its snapshot's runs alone, and joins only what the wanted columns need. In the SQL, `r` is the
plans' rows or tokens, as one Parquet scan, and `a` is a small table of runs or arrays, written into the query.
"""

from collections.abc import Collection, Iterable, Mapping

import pyarrow as pa

from actdb.query.scan.handles import HANDLE
from actdb.query.sql.quoting import between, empty_table, identifier, inline_list, inline_table, parquet, sql_type
from actdb.query.sql.snapshot import Snapshot
from actdb.query.sql.user_columns import UserColumns
from actdb.store.format.columns import BUILT_IN, RUN_COLUMNS
from actdb.store.format.index import ROWS, TOKENS
from actdb.store.format.records import Run

Wanted = Collection[str] | None  # names in lower case, among which may be other tables'; or None for all
OF_ARRAYS = ("run", "checkpoint", "step", "edit", "dataset", "site", "layer")  # what all rows of an array share
_Columns = dict[str, tuple[str, list[object]]]  # of an inline table: each column's type and values


def runs(snapshot: Snapshot, wanted: Wanted = None) -> str:
    names = {name: name for name in RUN_COLUMNS if name not in snapshot.tags} | snapshot.tags
    names = _kept(names, wanted, "run")
    table = {f"c{i}": run_column(snapshot, snapshot.runs, key) for i, key in enumerate(names)}
    if "quantization" in names.keys() & snapshot.tags:
        # The tag is older than the built-in column. It keeps its place, and a run without it shows its recipe's value.
        alias = f"c{list(names).index('quantization')}"
        type_, tags = table[alias]
        if type_ == "VARCHAR":
            own = [snapshot.describe(run, "quantization") for run in snapshot.runs]
            table[alias] = type_, [value if tag is None else tag for tag, value in zip(tags, own, strict=True)]
    return _select(names, dict(zip(names, table, strict=True)), inline_table(table))


def prompts(snapshot: Snapshot, wanted: Wanted = None) -> str:
    names = _kept(
        {name: name for name in ("dataset", "prompt_id", "text")} | snapshot.prompt_columns, wanted, "dataset"
    )
    users = UserColumns(snapshot, _users(snapshot, names), text="text" in names, per_token=False)
    values, joins = users.values_and_joins()
    values |= {"dataset": "a.dataset", "prompt_id": "p.prompt_id", "text": "p.text"}
    datasets = {"dataset": run_column(snapshot, users.indexes, "dataset")}
    lines = users.prompts() if users.indexes else _no_lines(pa.schema({"prompt_id": pa.int64(), "text": pa.string()}))
    return _select(names, values, f"{lines} p {_join_runs(users, users.indexes, datasets, 'p')} {joins}")


def tokens(snapshot: Snapshot, wanted: Wanted = None) -> str:
    names = _kept({name: name for name in ("run", "dataset", *TOKENS.names)} | snapshot.columns, wanted, "run")
    users = UserColumns(snapshot, _users(snapshot, names), text=False, per_token=True)
    values, joins = users.values_and_joins()
    table = {key: run_column(snapshot, snapshot.runs, key) for key in ("run", "dataset")}
    values |= {key: f"a.{key}" for key in table} | {key: f"r.{key}" for key in TOKENS.names}
    lines = _plan_files(snapshot, users.indexes, "tokens", TOKENS)
    return _select(names, values, f"{lines} r {_join_runs(users, snapshot.runs, table, 'r')} {joins}")


def activation_columns(snapshot: Snapshot) -> dict[str, str]:
    """The spelling of each column, in order, by its name in lower case."""
    return {name: name for name in BUILT_IN if name != "act"} | snapshot.columns | snapshot.tags | {"act": "act"}


def activations(
    snapshot: Snapshot,
    wanted: Wanted = None,
    within: Mapping[str, range] | None = None,
    first_rows: Mapping[str, object] | None = None,
) -> str:
    """`within` keeps the rows whose `row` or `prompt_id` lies in a range.

    `first_rows` has the table that `first_rows_of` gives, for each plan. With it there is a line for just the first row
    of each prompt, and `_length` counts the prompt's rows. No column of tokens may then be wanted.
    """
    snapshot = snapshot.only_arrays(snapshot.arrays, keep_types=True)  # without the runs that have no arrays
    names = _kept(activation_columns(snapshot), wanted, "act")
    has_text = "text" in names and bool(snapshot.runs)
    users = UserColumns(snapshot, _users(snapshot, names), text=has_text, per_token=True)
    values, joins = users.values_and_joins()
    values |= {key: f"r.{key}" for key in ROWS.names} | {"text": "p.text" if has_text else "NULL::VARCHAR"}
    owners = [run for run, _ in snapshot.arrays.values()]
    aliases = {key: f"c{i}" for i, key in enumerate(names) if key in OF_ARRAYS or key in snapshot.tags}
    table: _Columns = {"array_id": ("BIGINT", list(snapshot.arrays))}
    table |= {alias: array_column(snapshot, key) for key, alias in aliases.items()}
    if snapshot.incomplete:
        flags = {run.id: _committed_flags(snapshot, run) for run in snapshot.incomplete}
        table["done"] = "BOOLEAN[]", [flags.get(run.id) for run in owners]
        table["rows_per_part"] = "BIGINT", [run.layout.rows_per_part for run in owners]
    if len(owners) == 1:  # its line is written as constants, so that no join stands between a query and the scan
        a, join = {alias: f"{inline_list(*column)}[1]" for alias, column in table.items()}, ""
    else:
        a, join = {alias: f"a.{alias}" for alias in table}, _join_runs(users, owners, table, "r")
    values |= {key: a[alias] for key, alias in aliases.items()}
    values["act"] = f"{{'array': {a['array_id']}, 'row': r.row}}::{HANDLE}"
    conditions = [f"r.{name} {between(numbers)}" for name, numbers in (within or {}).items()]
    if snapshot.incomplete:  # DuckDB counts a list's places from 1
        conditions.append(f"({a['done']} IS NULL OR {a['done']}[r.row // {a['rows_per_part']} + 1])")
    where = f"WHERE {' AND '.join(conditions)}" if conditions else ""
    if first_rows:
        names, values = names | {"_length": "_length"}, values | {"_length": "r._length"}
        tables = (
            f"SELECT {i}::UBIGINT AS index_no, * FROM {first_rows[run.plan]}" for i, run in enumerate(users.indexes)
        )
        lines = f"({' UNION ALL '.join(tables)})"
    else:
        lines = _plan_files(snapshot, users.indexes, "rows", ROWS)
    return _select(names, values, f"{lines} r {join} {joins} {where}")


def first_rows_of(snapshot: Snapshot, plan: str) -> str:
    """Each prompt's first row, and its number of rows, which follow each other."""
    rows = parquet([snapshot.store.root / f"plans/{plan}/rows.parquet"])
    return f'SELECT prompt_id, min("row") AS "row", count(*) AS _length FROM {rows} GROUP BY 1 ORDER BY 1'


def run_column(snapshot: Snapshot, of: list[Run], key: str) -> tuple[str, list[object]]:
    """The type of a tag or of a column of the runs view, and its value for each of some runs."""
    if key in snapshot.tags:
        return snapshot.tag_type(key), [snapshot.tag_values(run).get(key) for run in of]
    return sql_type(RUN_COLUMNS[key]), [snapshot.describe(run, key) for run in of]


def array_column(snapshot: Snapshot, key: str) -> tuple[str, list[object]]:
    """The type of a tag or of one of `OF_ARRAYS`, and its value for each array."""
    if key == "site":
        return "VARCHAR", [spec.site for _, spec in snapshot.arrays.values()]
    if key == "layer":
        return "INTEGER", [spec.layer for _, spec in snapshot.arrays.values()]
    return run_column(snapshot, [run for run, _ in snapshot.arrays.values()], key)


def _committed_flags(snapshot: Snapshot, run: Run) -> list[bool]:
    return [part in snapshot.committed[run.id] for part in range(run.layout.n_parts)]


def _kept(names: dict[str, str], wanted: Wanted, always: str) -> dict[str, str]:
    """One column is `always` kept, since a table cannot have none."""
    return names if wanted is None else {key: name for key, name in names.items() if key in wanted or key == always}


def _users(snapshot: Snapshot, keys: Iterable[str]) -> list[str]:
    return [key for key in keys if key in snapshot.columns]


def _select(names: dict[str, str], values: dict[str, str], source: str) -> str:
    return f"SELECT {', '.join(f'{values[key]} AS {identifier(name)}' for key, name in names.items())} FROM {source}"


def _join_runs(users: UserColumns, owners: list[Run], table: _Columns, lines: str) -> str:
    """Join `lines` to a table that has a line for each of the `owners`. With one index, all lines match all."""
    if len(users.indexes) == 1:
        return f"CROSS JOIN {inline_table(table)} a"
    numbered = table | {"index_no": ("UBIGINT", [users.number(run) for run in owners])}
    return f"JOIN {inline_table(numbered)} a ON a.index_no = {lines}.index_no"


def _plan_files(snapshot: Snapshot, indexes: list[Run], name: str, schema: pa.Schema) -> str:
    if not indexes:
        return _no_lines(schema)
    paths = [snapshot.store.root / f"plans/{run.plan}/{name}.parquet" for run in indexes]
    if len(paths) == 1:
        return parquet(paths)
    plans = [snapshot.contents.plans[run.plan] for run in indexes]
    n_lines = sum(plan.n_rows if name == "rows" else plan.n_tokens for plan in plans)
    files = parquet(paths, {field.name: sql_type(field.type) for field in schema}, n_lines)
    return f"(SELECT file_index AS index_no, * FROM {files})"


def _no_lines(schema: pa.Schema) -> str:
    return empty_table(schema.append(pa.field("index_no", pa.uint64())))
