"""The SQL behind the views, for one moment in a store's life.

A run's rows are described by its plan's files, and its prompts by its dataset's. Such a pair is an index, which many
runs may share. All plans are one Parquet scan, joined by `index_no` to a small table of arrays. DuckDB passes a filter
on that table down to the scan, so a query opens only the files of the runs it names, and 500 runs bind as fast as one.

In the SQL, `a` is the table of arrays or of runs, `r` a plan's rows or tokens, `p` the prompts, and `t0`, `t1`, ...
the labels that `annotate` added.
"""

import copy
import json
from collections import defaultdict
from collections.abc import Collection

import pyarrow as pa

from actdb.query.scan.handles import HANDLE, array_id
from actdb.query.sql.quoting import empty_table, identifier, literal, parquet
from actdb.store.contents.measures import MEASURES, measure_files
from actdb.store.contents.vectors import VECTORS, vector_paths
from actdb.store.format.columns import BUILT_IN, RUN_COLUMNS, kinds_by_name
from actdb.store.format.index import ROWS, TOKENS
from actdb.store.format.records import Annotation, Column, Run, tag_kind
from actdb.store.store import Store

_KEYS = {"index_no": pa.uint64(), "token_ids": pa.string()}
_NAMES = ("run", "checkpoint", "step", "edit", "dataset")
_ARRAYS = {
    **{name: RUN_COLUMNS[name] for name in _NAMES},
    "site": pa.string(),
    "layer": pa.int32(),
    **dict.fromkeys(("array_id", "rank", "rows_per_part"), pa.int64()),
    **_KEYS,
    "done": pa.list_(pa.bool_()),  # whether each part is committed, or NULL if all are
}
_NO_PROMPTS = pa.schema({"_index_no": pa.uint64(), "prompt_id": pa.int64(), "text": pa.string()})
_KIND_TYPES = {"float": "DOUBLE", "integer": "BIGINT", "text": "VARCHAR", "bool": "BOOLEAN"}
_Index = tuple[str, str]  # the ids of a plan and a dataset
_Added = dict[str, list[tuple[Annotation, Column]]]  # added labels by lower-case column name, oldest first


class Snapshot:
    """A store's runs and committed parts at one moment. A method named after a view gives that view's SQL."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.contents = store.contents()
        parts_by_run = store.read_each(store.committed_parts, self.contents.runs.values())
        self.committed = dict(zip(self.contents.runs, parts_by_run, strict=True))
        # The store gives a sealed run's parts as a range, without listing its commits.
        self.sealed = {run for run, parts in self.committed.items() if isinstance(parts, range)}
        self.runs: list[Run] = []
        self.incomplete: list[Run] = []
        self._indexes: dict[_Index, int] = {}
        self._indexes_by_columns: dict[tuple[Column, ...], list[_Index]] = {}
        self._annotations: list[Annotation] = []
        self._include(self.committed)
        self._columns = self._columns_with(self._annotations)
        self._kinds = kinds_by_name(self._columns)
        self._tags = _tag_types(self.runs)

    @property
    def has_several_indexes(self) -> bool:
        return len(self._indexes) > 1

    def only(self, run_ids: Collection[str]) -> "Snapshot":
        """The same columns, from the files of some runs alone."""
        narrowed = copy.copy(self)
        narrowed._include(run_ids)
        return narrowed

    def _include(self, run_ids: Collection[str]) -> None:
        self.runs = sorted((run for run in self.contents.runs.values() if run.id in run_ids), key=lambda run: run.name)
        self.incomplete = [run for run in self.runs if len(self.committed[run.id]) < run.layout.n_parts]
        # An index has one number, which is its file's place in both the scan of plans and the scans of datasets. If
        # they were numbered apart, DuckDB might join every plan to every dataset first. Datasets with the same columns
        # share a scan. The largest plan goes first, since DuckDB estimates a scan's size from its first file.
        plans, datasets = self.contents.plans, self.contents.datasets
        pairs = {(run.plan, run.dataset) for run in self.runs}
        by_columns: dict[tuple[Column, ...], list[_Index]] = defaultdict(list)
        for plan, dataset in sorted(pairs, key=lambda pair: (-plans[pair[0]].n_rows, pair)):
            by_columns[datasets[dataset].columns].append((plan, dataset))
        self._indexes_by_columns = by_columns
        in_order = [pair for group in by_columns.values() for pair in group]
        self._indexes = {pair: number for number, pair in enumerate(in_order)}
        used = {dataset for _, dataset in pairs}
        self._annotations = [a for a in self.contents.annotations.values() if a.dataset in used]

    def runs_table(self) -> pa.Table:
        return self._with_tags([self._describe(run) for run in self.runs], RUN_COLUMNS | _KEYS)

    def _with_tags(self, lines: list[dict[str, object]], columns: dict[str, pa.DataType]) -> pa.Table:
        """Tags are columns `tag0`, `tag1`, ... here, since a tag's own name may clash with a column of ours."""
        tags = {f"tag{i}": type_ for i, type_ in enumerate(self._tags.values())}
        return pa.Table.from_pylist(lines, pa.schema(columns | tags))

    def _tag_columns(self) -> list[str]:
        return [f"a.tag{i} AS {identifier(name)}" for i, name in enumerate(self._tags)]

    def runs_view(self, runs: str) -> str:
        return f"SELECT {', '.join([*RUN_COLUMNS, *self._tag_columns()])} FROM {runs} a"

    def arrays_table(self) -> pa.Table:
        """A line for each run, site and layer. `rank` is its place in the order of a selection."""
        lines: list[dict[str, object]] = []
        for run in self.runs:
            parts = self.committed[run.id]
            shared = {
                **self._names(run),
                "rows_per_part": run.layout.rows_per_part,
                "done": None if len(parts) == run.layout.n_parts else [p in parts for p in range(run.layout.n_parts)],
            }
            for spec in sorted(run.arrays, key=lambda spec: (spec.site, spec.layer)):
                own = {
                    "site": spec.site,
                    "layer": spec.layer,
                    "array_id": array_id(run, spec),
                    "rank": len(lines),
                }
                lines.append(shared | own)
        return self._with_tags(lines, _ARRAYS)

    def activations(self, arrays: str) -> str:
        """`arrays` is a table with some or all of the lines of `arrays_table`."""
        own = {name: f"a.{name}" for name in (*_NAMES, "site", "layer")}
        own |= {"text": "p.text", "act": f"{{'array': a.array_id, 'row': r.row}}::{HANDLE}"}
        *built_in, act = [f"{own.get(name, f'r.{name}')} AS {identifier(name)}" for name in BUILT_IN]
        values, joins = self._token_labels()
        # This hides the rows of parts that are not committed. DuckDB counts a list's places from 1.
        done = "WHERE a.done IS NULL OR a.done[r.row // a.rows_per_part + 1]" if self.incomplete else ""
        return f"""
            SELECT {", ".join([*built_in, *values, *self._tag_columns(), act])}
            FROM {self._plan_files("rows", ROWS)} r JOIN {arrays} a ON a.index_no = r.index_no
            JOIN ({self._prompts()}) p ON p._index_no = a.index_no AND p.prompt_id = r.prompt_id
            {joins} {done}"""

    def tokens(self, runs: str) -> str:
        values, joins = self._token_labels()
        return f"""
            SELECT {", ".join(["a.run", "a.dataset", *(f"r.{name}" for name in TOKENS.names), *values])}
            FROM {self._plan_files("tokens", TOKENS)} r
            JOIN {runs} a ON a.index_no = r.index_no
            JOIN ({self._prompts()}) p ON p._index_no = a.index_no AND p.prompt_id = r.prompt_id {joins}"""

    def prompts(self, runs: str) -> str:
        return f"""
            SELECT a.dataset, p.* EXCLUDE (_index_no) FROM ({self._prompts()}) p
            JOIN (SELECT dataset, min(index_no) AS index_no FROM {runs} GROUP BY ALL) a ON a.index_no = p._index_no"""

    def vectors(self) -> str:
        paths = vector_paths(self.store)
        source = parquet(paths) if paths else empty_table(VECTORS)
        return f"SELECT name, component, len(vector) AS width, vector, bias, origin FROM {source}"

    def measures(self) -> str:
        files = [file for file in measure_files(self.store) if file.run_id in self.contents.runs]
        if not files:
            return f"FROM {empty_table(pa.schema([('run', pa.string()), *MEASURES]))}"
        names = ", ".join(f"({i}, {literal(self.contents.runs[file.run_id].name)})" for i, file in enumerate(files))
        return f"""
            SELECT r.run, m.* EXCLUDE (n) FROM (SELECT file_index AS n, * FROM {parquet(file.path for file in files)}) m
            JOIN (VALUES {names}) r(n, run) USING (n)"""

    def _names(self, run: Run) -> dict[str, object]:
        tags = {name.lower(): value for name, value in run.tags.items()}
        return {
            "run": run.name,
            "checkpoint": run.checkpoint,
            "step": run.step,
            "edit": run.edit,
            "dataset": self.contents.datasets[run.dataset].name,
            "index_no": self._indexes[run.plan, run.dataset],
            "token_ids": self.contents.plans[run.plan].token_ids,
            **{f"tag{i}": tags.get(name.lower()) for i, name in enumerate(self._tags)},
        }

    def _describe(self, run: Run) -> dict[str, object]:
        n_done = len(self.committed[run.id])
        return {
            **self._names(run),
            "sites": sorted({spec.site for spec in run.arrays}),
            "layers": sorted({spec.layer for spec in run.arrays}),
            **{key: run.recipe.get(key) for key in ("tokens", "dtype", "store_dtype")},
            "n_prompts": self.contents.datasets[run.dataset].n_prompts,
            "n_rows": run.n_rows,
            "n_bytes": run.n_bytes,
            "n_parts": run.layout.n_parts,
            "n_parts_done": n_done,
            "complete": n_done == run.layout.n_parts,
            "fingerprint": run.recipe.get("weights"),
            "recipe": json.dumps(run.recipe),
            "path": str(self.store.folder(run)),
        }

    def _plan_files(self, name: str, schema: pa.Schema) -> str:
        if not self._indexes:
            return empty_table(pa.schema([("index_no", pa.uint64()), *schema]))
        files = parquet(self.store.root / "plans" / plan / f"{name}.parquet" for plan, _ in self._indexes)
        return f"(SELECT file_index AS index_no, * FROM {files})"

    def _prompts(self) -> str:
        """Every dataset's prompts and columns, with the labels that were added per prompt."""
        scans = []
        for columns, group in self._indexes_by_columns.items():
            values = [f"{self._value(c)} AS {identifier(c.shown_as)}" for c in columns if c.kind != "null"]
            files = parquet(self.store.root / "datasets" / dataset / "prompts.parquet" for _, dataset in group)
            number = f"file_index + {self._indexes[group[0]]}::UBIGINT AS _index_no"
            scans.append(f"SELECT {', '.join([number, 'prompt_id', 'text', *values])} FROM {files}")
        filled = {c.shown_as.lower() for columns in self._indexes_by_columns for c in columns if c.kind != "null"}
        added = self._added_labels(per_token=False)
        names = self._prompt_columns()
        values, joins = self._overlay(names, filled, added, "t._index_no = p._index_no AND t.prompt_id = p.prompt_id")
        union = " UNION ALL BY NAME ".join(scans) if scans else f"FROM {empty_table(_NO_PROMPTS)}"
        return f"SELECT {', '.join(['p._index_no', 'p.prompt_id', 'p.text', *values])} FROM ({union}) p {joins}"

    def _token_labels(self) -> tuple[list[str], str]:
        """The user's columns, with labels per token in place. Those apply only to runs with the same token ids."""
        keys = "t._index_no = a.index_no AND t._token_ids = a.token_ids"
        keys += " AND t.prompt_id = r.prompt_id AND t.pos = r.pos"
        names = _spellings(self._columns)
        return self._overlay(names, self._prompt_columns().keys(), self._added_labels(per_token=True), keys)

    def _prompt_columns(self) -> dict[str, str]:
        return _spellings(self._columns_with([a for a in self._annotations if a.token_ids is None]))

    def _columns_with(self, annotations: list[Annotation]) -> list[Column]:
        own = [column for columns in self._indexes_by_columns for column in columns]
        return own + [column for annotation in annotations for column in annotation.columns]

    def _added_labels(self, *, per_token: bool) -> _Added:
        added = defaultdict(list)
        for annotation in self._annotations:
            if per_token != (annotation.token_ids is not None):
                continue
            for column in annotation.columns:
                added[column.shown_as.lower()].append((annotation, column))
        return added

    def _overlay(
        self,
        names: dict[str, str],
        present: Collection[str],
        added: _Added,
        keys: str,
    ) -> tuple[list[str], str]:
        """Select expressions that put the newest added label in place of each value of `p`, and the joins for them.

        `names` maps lower-case names to their spellings, `present` has those that `p` holds, and `keys` is the
        condition on which labels, called `t`, are joined.
        """
        values, joins = [], []
        for i, (key, name) in enumerate(names.items()):
            value = f"p.{identifier(name)}" if key in present else self._null(key)
            if key in added:
                scans = " UNION ALL ".join(self._labels(order, *pair) for order, pair in enumerate(added[key]))
                newest = f"SELECT * EXCLUDE (value, n), arg_max_null(value, n) AS value FROM ({scans}) GROUP BY ALL"
                joins.append(f"LEFT JOIN ({newest}) t{i} ON {keys.replace('t.', f't{i}.')}")
                value = f"CASE WHEN t{i}.prompt_id IS NULL THEN {value} ELSE t{i}.value END"
            values.append(f"{value} AS {identifier(name)}")
        return values, " ".join(joins)

    def _labels(self, order: int, annotation: Annotation, column: Column) -> str:
        """One added column, repeated for each index of its dataset. `order` is larger for newer labels."""
        place = f"'{annotation.token_ids}' AS _token_ids, pos::INTEGER AS pos, " if annotation.token_ids else ""
        file = parquet([self.store.root / "annotations" / annotation.id / "labels.parquet"])
        numbers = [number for (_, dataset), number in self._indexes.items() if dataset == annotation.dataset]
        number = f"unnest({numbers})::UBIGINT AS _index_no"
        return f"SELECT {number}, prompt_id, {place}{self._value(column)} AS value, {order} AS n FROM {file}"

    def _null(self, key: str) -> str:
        """A NULL of the type that this column has elsewhere."""
        return next((f"NULL::{type_}" for kind, type_ in _KIND_TYPES.items() if kind in self._kinds[key]), "NULL")

    def _value(self, column: Column) -> str:
        if column.kind == "null":
            return "NULL"
        if self._kinds[column.shown_as.lower()] >= {"integer", "float"}:
            # In a union of integers with floats, DuckDB would narrow BIGINT to FLOAT.
            return f"{identifier(column.name)}::DOUBLE"
        return identifier(column.name)


def _spellings(columns: list[Column]) -> dict[str, str]:
    """DuckDB ignores case, so columns that differ only in that are one. It is spelt as it was first."""
    names: dict[str, str] = {}
    for column in columns:
        names.setdefault(column.shown_as.lower(), column.shown_as)
    return names


def _tag_types(runs: list[Run]) -> dict[str, pa.DataType]:
    """Where runs give a tag values of several kinds, the most general kind wins."""
    tags = [Column(name, name, tag_kind(value)) for run in runs for name, value in run.tags.items()]
    types = {"text": pa.string(), "float": pa.float64(), "integer": pa.int64(), "bool": pa.bool_()}
    kinds = kinds_by_name(tags)
    return {name: next(types[k] for k in types if k in kinds[key]) for key, name in _spellings(tags).items()}
