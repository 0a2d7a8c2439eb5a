"""The SQL behind the views, for one moment in a store's life.

All plans are one scan, joined to a small table of arrays. DuckDB passes a filter on that table down to
the scan, so a query opens only the files of the runs it names, and a store of 500 runs binds as fast as one.
"""

import copy
import json
from collections import defaultdict
from collections.abc import Collection

import pyarrow as pa

from actdb.query.handles import HANDLE, array_id
from actdb.query.quoting import identifier, parquet
from actdb.store.columns import BUILT_IN, kinds_by_name
from actdb.store.index import ROWS, TOKENS
from actdb.store.records import Annotation, Column, Dataset, Run
from actdb.store.store import Store
from actdb.store.vectors import vector_paths

_RUNS = pa.schema(
    {
        **dict.fromkeys(("run", "checkpoint", "dataset"), pa.string()),
        "sites": pa.list_(pa.string()),
        "layers": pa.list_(pa.int32()),
        **dict.fromkeys(("tokens", "dtype", "store_dtype"), pa.string()),
        **dict.fromkeys(("n_prompts", "n_rows", "n_bytes", "n_parts", "n_parts_done"), pa.int64()),
        "complete": pa.bool_(),
        **dict.fromkeys(("fingerprint", "recipe", "path"), pa.string()),
    }
)
_ARRAYS = pa.schema(
    {
        **dict.fromkeys(("run", "checkpoint", "dataset", "site"), pa.string()),
        "layer": pa.int32(),
        **dict.fromkeys(("array_id", "rank", "rows_per_part"), pa.int64()),
        **dict.fromkeys(("plan_no", "dataset_no"), pa.uint64()),
        "token_ids": pa.string(),
        "done": pa.list_(pa.bool_()),
    }
)
_SQL_TYPES = {pa.int64(): "BIGINT", pa.int32(): "INTEGER", pa.string(): "VARCHAR", pa.bool_(): "BOOLEAN"}
_KIND_TYPES = {"float": "DOUBLE", "integer": "BIGINT", "text": "VARCHAR", "bool": "BOOLEAN"}
_Added = dict[str, list[tuple[Annotation, Column]]]  # by lower-case name, oldest first


class Snapshot:
    def __init__(self, store: Store) -> None:
        self.store = store
        self.contents = store.contents()
        self.committed = {run.id: store.committed_parts(run) for run in self.contents.runs.values()}
        self._include(self.committed)
        self._columns = self._columns_with(self._annotations)
        self._kinds = kinds_by_name(self._columns)

    @property
    def has_several_indexes(self) -> bool:
        return max(len(self._plans), len(self._datasets)) > 1

    def only(self, run_ids: Collection[str]) -> "Snapshot":
        """The same columns, from the files of some runs alone."""
        narrowed = copy.copy(self)
        narrowed._include(run_ids)
        return narrowed

    def _include(self, run_ids: Collection[str]) -> None:
        self.runs = sorted((run for run in self.contents.runs.values() if run.id in run_ids), key=lambda run: run.name)
        self.incomplete = [run for run in self.runs if len(self.committed[run.id]) < run.layout.n_parts]
        # Largest first: DuckDB sizes a scan by its first file, and must not hash a large one.
        plans = sorted({run.plan for run in self.runs}, key=lambda plan: (-self.contents.plans[plan].n_rows, plan))
        self._plans = {plan: number for number, plan in enumerate(plans)}
        used = {run.dataset for run in self.runs}
        alike: dict[tuple[Column, ...], list[Dataset]] = defaultdict(list)
        for dataset in sorted((self.contents.datasets[i] for i in used), key=lambda d: (-d.n_prompts, d.id)):
            alike[dataset.columns].append(dataset)
        self._alike = list(alike.values())
        self._datasets = {d.id: number for number, d in enumerate(d for group in self._alike for d in group)}
        self._annotations = [a for a in self.contents.annotations.values() if a.dataset in used]

    def runs_table(self) -> pa.Table:
        return pa.Table.from_pylist([self._describe(run) for run in self.runs], _RUNS)

    def arrays_table(self) -> pa.Table:
        lines: list[dict[str, object]] = []
        for run in self.runs:
            parts = self.committed[run.id]
            shared = {
                **self._names(run),
                "rows_per_part": run.layout.rows_per_part,
                "plan_no": self._plans[run.plan],
                "dataset_no": self._datasets[run.dataset],
                "token_ids": self.contents.plans[run.plan].token_ids,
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
        return pa.Table.from_pylist(lines, _ARRAYS)

    def activations(self, arrays: str) -> str:
        """`arrays` is a table with some or all of the lines of `arrays_table`."""
        own = {name: f"a.{name}" for name in ("run", "checkpoint", "dataset", "site", "layer")}
        own |= {"text": "p.text", "act": f"{{'array': a.array_id, 'row': r.row}}::{HANDLE}"}
        built_in = [f"{own.get(name, f'r.{name}')} AS {identifier(name)}" for name in BUILT_IN]
        values, joins = self._token_labels()
        done = "WHERE a.done IS NULL OR a.done[r.row // a.rows_per_part + 1]" if self.incomplete else ""
        return f"""
            SELECT {", ".join([*built_in[:-1], *values, built_in[-1]])}
            FROM {self._plan_files("rows", ROWS)} r JOIN {arrays} a ON a.plan_no = r.plan_no
            JOIN ({self._prompts()}) p ON p._dataset_no = a.dataset_no AND p.prompt_id = r.prompt_id
            {joins} {done}"""

    def tokens(self, arrays: str) -> str:
        values, joins = self._token_labels()
        return f"""
            SELECT {", ".join(["a.run", "a.dataset", *(f"r.{name}" for name in TOKENS.names), *values])}
            FROM {self._plan_files("tokens", TOKENS)} r
            JOIN (SELECT DISTINCT run, dataset, plan_no, dataset_no, token_ids FROM {arrays}) a ON a.plan_no = r.plan_no
            JOIN ({self._prompts()}) p ON p._dataset_no = a.dataset_no AND p.prompt_id = r.prompt_id {joins}"""

    def prompts(self, arrays: str) -> str:
        return f"""
            SELECT a.dataset, p.* EXCLUDE (_dataset_no) FROM ({self._prompts()}) p
            JOIN (SELECT DISTINCT dataset, dataset_no FROM {arrays}) a ON a.dataset_no = p._dataset_no"""

    def vectors(self) -> str:
        paths = vector_paths(self.store)
        columns = {
            "name": "VARCHAR",
            "component": "INTEGER",
            "vector": "DOUBLE[]",
            "bias": "DOUBLE",
            "origin": "VARCHAR",
        }
        source = parquet(paths) if paths else _nothing(columns)
        return f"SELECT name, component, len(vector) AS width, vector, bias, origin FROM {source}"

    def _names(self, run: Run) -> dict[str, object]:
        return {
            "run": run.name,
            "checkpoint": run.checkpoint,
            "dataset": self.contents.datasets[run.dataset].name,
        }

    def _describe(self, run: Run) -> dict[str, object]:
        n_done = len(self.committed[run.id])
        return {
            **self._names(run),
            "sites": sorted({spec.site for spec in run.arrays}),
            "layers": sorted({spec.layer for spec in run.arrays}),
            **{key: run.recipe.get(key) for key in ("tokens", "dtype", "store_dtype")},
            "n_prompts": self.contents.datasets[run.dataset].n_prompts,
            "n_rows": run.layout.n_rows,
            "n_bytes": run.n_bytes,
            "n_parts": run.layout.n_parts,
            "n_parts_done": n_done,
            "complete": n_done == run.layout.n_parts,
            "fingerprint": run.recipe.get("weights"),
            "recipe": json.dumps(run.recipe),
            "path": str(self.store.folder(run)),
        }

    def _plan_files(self, name: str, schema: pa.Schema) -> str:
        if not self._plans:
            return _nothing({"plan_no": "UBIGINT", **{field.name: _SQL_TYPES[field.type] for field in schema}})
        files = parquet(self.store.root / "plans" / plan / f"{name}.parquet" for plan in self._plans)
        return f"(SELECT file_index AS plan_no, * FROM {files})"

    def _prompts(self) -> str:
        """Every dataset's prompts and columns, with the labels that were added per prompt."""
        scans = [f"FROM {_nothing({'_dataset_no': 'UBIGINT', 'prompt_id': 'BIGINT', 'text': 'VARCHAR'})}"]
        for group in self._alike:
            values = [f"{self._value(c)} AS {identifier(c.shown_as)}" for c in group[0].columns if c.kind != "null"]
            files = parquet(self.store.root / "datasets" / d.id / "prompts.parquet" for d in group)
            number = f"file_index + {self._datasets[group[0].id]}::UBIGINT AS _dataset_no"
            scans.append(f"SELECT {', '.join([number, 'prompt_id', 'text', *values])} FROM {files}")
        filled = {c.shown_as.lower() for group in self._alike for c in group[0].columns if c.kind != "null"}
        added = self._labelled(per_token=False)
        names = self._prompt_columns()
        values, joins = self._overlay(
            names, filled, added, "t._dataset_no = p._dataset_no AND t.prompt_id = p.prompt_id"
        )
        union = " UNION ALL BY NAME ".join(scans[1:] or scans)
        return f"SELECT {', '.join(['p._dataset_no', 'p.prompt_id', 'p.text', *values])} FROM ({union}) p {joins}"

    def _token_labels(self) -> tuple[list[str], str]:
        keys = "t._dataset_no = a.dataset_no AND t._token_ids = a.token_ids"
        keys += " AND t.prompt_id = r.prompt_id AND t.pos = r.pos"
        names = _spellings(self._columns)
        return self._overlay(names, self._prompt_columns().keys(), self._labelled(per_token=True), keys)

    def _prompt_columns(self) -> dict[str, str]:
        return _spellings(self._columns_with([a for a in self._annotations if a.token_ids is None]))

    def _columns_with(self, annotations: list[Annotation]) -> list[Column]:
        own = [column for group in self._alike for column in group[0].columns]
        return own + [column for annotation in annotations for column in annotation.columns]

    def _labelled(self, *, per_token: bool) -> _Added:
        added = defaultdict(list)
        for annotation in self._annotations:
            for column in annotation.columns if per_token == (annotation.token_ids is not None) else ():
                added[column.shown_as.lower()].append((annotation, column))
        return added

    def _overlay(
        self,
        names: dict[str, str],
        below: Collection[str],
        added: _Added,
        keys: str,
    ) -> tuple[list[str], str]:
        """Each column of `p`, with the newest added label in place of its value."""
        values, joins = [], []
        for i, (key, name) in enumerate(names.items()):
            value = f"p.{identifier(name)}" if key in below else self._null(key)
            if key in added:
                scans = " UNION ALL ".join(self._labels(order, *pair) for order, pair in enumerate(added[key]))
                newest = f"SELECT * EXCLUDE (value, n), arg_max_null(value, n) AS value FROM ({scans}) GROUP BY ALL"
                joins.append(f"LEFT JOIN ({newest}) t{i} ON {keys.replace('t.', f't{i}.')}")
                value = f"CASE WHEN t{i}.prompt_id IS NULL THEN {value} ELSE t{i}.value END"
            values.append(f"{value} AS {identifier(name)}")
        return values, " ".join(joins)

    def _labels(self, order: int, annotation: Annotation, column: Column) -> str:
        place = f"'{annotation.token_ids}' AS _token_ids, pos::INTEGER AS pos, " if annotation.token_ids else ""
        file = parquet([self.store.root / "annotations" / annotation.id / "labels.parquet"])
        number = f"{self._datasets[annotation.dataset]}::UBIGINT AS _dataset_no"
        return f"SELECT {number}, prompt_id, {place}{self._value(column)} AS value, {order} AS n FROM {file}"

    def _null(self, key: str) -> str:
        return next((f"NULL::{type_}" for kind, type_ in _KIND_TYPES.items() if kind in self._kinds[key]), "NULL")

    def _value(self, column: Column) -> str:
        if column.kind == "null":
            return "NULL"
        # Left to itself, DuckDB would narrow BIGINT to FLOAT.
        return identifier(column.name) + "::DOUBLE" * (self._kinds[column.shown_as.lower()] >= {"integer", "float"})


def _spellings(columns: list[Column]) -> dict[str, str]:
    names: dict[str, str] = {}
    for column in columns:
        names.setdefault(column.shown_as.lower(), column.shown_as)
    return names


def _nothing(columns: dict[str, str]) -> str:
    return f"(SELECT {', '.join(f'NULL::{type_} AS {identifier(name)}' for name, type_ in columns.items())} LIMIT 0)"
