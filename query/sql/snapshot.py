"""A store's runs, labels and committed parts at one moment, and the share of them that a query names."""

import copy
import json
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from actdb._util.errors import Error
from actdb.query.scan.handles import array_id
from actdb.query.sql.column_types import FileTypes, type_of_kinds
from actdb.query.sql.quoting import literal
from actdb.store.bucket.keys import Location
from actdb.store.contents.annotations import damaged_labels
from actdb.store.format.arrays import unkept_specs
from actdb.store.format.columns import kinds_by_name
from actdb.store.format.records import Annotation, ArraySpec, Column, Dataset, Run, tag_kind
from actdb.store.store import Store


@dataclass(frozen=True)
class ColumnFile:
    """A Parquet file of a user's columns: a dataset's own, or labels that were added to it."""

    path: Location
    columns: dict[str, Column]  # by the name that SQL knows, in lower case
    token_ids: str | None = None  # for labels of tokens, the tokenisation that they apply to


class Snapshot:
    """It is made from records alone. Names of columns and tags are in lower case, since DuckDB ignores case.

    `only` and `only_arrays` give a snapshot of fewer `runs` and `arrays`. It still has every column of the store.
    """

    def __init__(self, store: Store, file_types: FileTypes) -> None:
        self.store, self.file_types = store, file_types
        self.contents = store.contents()
        holders = self.contents.runs | self.contents.attached
        self.committed = dict(zip(holders, store.read_each(store.committed_parts, holders.values()), strict=True))
        # The store gives a sealed run's parts as a range, without listing its commits.
        self.sealed = {run for run, parts in self.committed.items() if isinstance(parts, range)}
        self.runs = sorted(self.contents.runs.values(), key=lambda run: run.name)
        self.typed_runs = self.runs  # those whose files and tags decide the types of columns
        # By id, in the order of a selection.
        self.arrays: dict[int, tuple[Run, ArraySpec]] = {
            array_id(run, spec): (run, spec)
            for run in self.runs
            for spec in sorted(run.arrays, key=lambda spec: (spec.site, spec.layer))
        }
        self._ranks = {key: rank for rank, key in enumerate(self.arrays)}

        by_size = sorted(self.runs, key=lambda run: (-self.contents.plans[run.plan].n_rows, run.plan, run.dataset))
        datasets = {run.dataset: self.contents.datasets[run.dataset] for run in by_size}
        annotations = [labels for labels in self.contents.annotations.values() if labels.dataset in datasets]
        self.prompt_files = {key: self._prompt_file(dataset) for key, dataset in datasets.items()}
        self._label_files: dict[str, list[ColumnFile]] = defaultdict(list)
        for labels in annotations:
            self._label_files[labels.dataset].append(self._label_file(labels))

        self._damaged_labels = damaged_labels(self.contents)

        owners: list[Dataset | Annotation] = [*datasets.values(), *annotations]
        of_prompts = [owner for owner in owners if isinstance(owner, Dataset) or owner.token_ids is None]
        self.columns = _spellings(column.shown_as for owner in owners for column in owner.columns)
        self.prompt_columns = _spellings(column.shown_as for owner in of_prompts for column in owner.columns)
        self.kinds = kinds_by_name(column for owner in owners for column in owner.columns)
        self.tags = _spellings(name for run in self.runs for name in run.tags)
        self._tag_kinds = kinds_by_name(Column(n, n, tag_kind(v)) for run in self.runs for n, v in run.tags.items())

    @property
    def incomplete(self) -> list[Run]:
        return [run for run in self.runs if not self.is_complete(run)]

    def is_complete(self, run: Run) -> bool:
        return len(self.committed[run.id]) == run.layout.n_parts

    def only(self, run_ids: Collection[str]) -> "Snapshot":
        runs = sorted((self.contents.runs[key] for key in set(run_ids)), key=lambda run: run.name)
        narrowed = self.only_arrays([array_id(run, spec) for run in runs for spec in run.arrays])
        narrowed.runs = narrowed.typed_runs = runs  # some may have no arrays
        return narrowed

    def only_arrays(self, ids: Iterable[int], *, keep_types: bool = False) -> "Snapshot":
        narrowed = copy.copy(self)
        known = sorted(self.arrays.keys() & ids, key=self._ranks.__getitem__)
        narrowed.arrays = {key: self.arrays[key] for key in known}
        narrowed.runs = list({run.id: run for run, _ in narrowed.arrays.values()}.values())
        if not keep_types:
            narrowed.typed_runs = narrowed.runs
        return narrowed

    def of_unkept_rows(self, *, and_others: bool = False) -> "Snapshot":
        """The store as if it had arrays where its runs kept only features. The `activations` view never shows those."""
        other = copy.copy(self)
        other.arrays = {}
        for run in sorted(self.contents.runs.values(), key=lambda run: run.name):
            specs = [*unkept_specs(run), *(run.arrays if and_others else ())]
            other.arrays |= {array_id(run, s): (run, s) for s in sorted(specs, key=lambda s: (s.site, s.layer))}
        other._ranks = {key: rank for rank, key in enumerate(other.arrays)}
        return other.only_arrays(other.arrays)

    def of_dataset(self, run: Run) -> str:
        """The condition on the view `prompts` that gives a run's."""
        return f"dataset = {literal(self.contents.datasets[run.dataset].name)}"

    def label_files(self, run: Run) -> list[ColumnFile]:
        """The added labels that apply to a run, oldest first."""
        token_ids = self.contents.plans[run.plan].token_ids
        return [file for file in self._label_files.get(run.dataset, ()) if file.token_ids in (None, token_ids)]

    def check_labels(self, keys: Collection[str]) -> None:
        """Refuse columns that labels with a damaged record may have corrected in these runs."""
        for labels in self._damaged_labels:
            wanted = sorted(labels.columns.intersection(keys))
            if wanted and any(labels.dataset in (None, run.dataset) for run in self.runs):
                raise Error(f"Column {wanted[0]!r} has added labels that cannot be read. {labels.fault}")

    def tag_values(self, run: Run) -> dict[str, object]:
        return {name.lower(): value for name, value in run.tags.items()}

    def tag_type(self, name: str) -> str:
        """The type of this tag's values. Only text can hold them all if they are of several kinds, or inexact."""
        values = [value for run in self.typed_runs for key, value in run.tags.items() if key.lower() == name]
        kinds = {tag_kind(value) for value in values} or self._tag_kinds[name]
        if kinds == {"integer", "float"} and all(float(value) == value for value in values if isinstance(value, int)):
            return "DOUBLE"
        return type_of_kinds(kinds) if len(kinds) == 1 else "VARCHAR"

    def describe(self, run: Run, name: str) -> object:
        """A run's value in a built-in column of the runs view."""
        match name:
            case "run":
                return run.name
            case "checkpoint" | "step" | "edit" | "n_rows" | "n_bytes":
                return getattr(run, name)
            case "dataset":
                return self.contents.datasets[run.dataset].name
            case "sites":
                return sorted({spec.site for spec in run.arrays})
            case "layers":
                return sorted({spec.layer for spec in run.arrays})
            case "n_prompts":
                return self.contents.datasets[run.dataset].n_prompts
            case "n_parts":
                return run.layout.n_parts
            case "n_parts_done":
                return len(self.committed[run.id])
            case "complete":
                return self.is_complete(run)
            case "fingerprint":
                return run.recipe.get("weights")
            case "recipe":
                return json.dumps(run.recipe)
            case "path":
                return str(self.store.folder(run))
            case _:
                return run.recipe.get(name)

    def _prompt_file(self, dataset: Dataset) -> ColumnFile:
        columns = {column.shown_as.lower(): column for column in dataset.columns if column.kind != "null"}
        return ColumnFile(self.store.root / f"datasets/{dataset.id}/prompts.parquet", columns)

    def _label_file(self, labels: Annotation) -> ColumnFile:
        columns = {column.shown_as.lower(): column for column in labels.columns}
        return ColumnFile(self.store.root / f"annotations/{labels.id}/labels.parquet", columns, labels.token_ids)


def _spellings(names: Iterable[str]) -> dict[str, str]:
    """Names that differ only in case are one, which is spelt as it was first."""
    spellings: dict[str, str] = {}
    for name in names:
        spellings.setdefault(name.lower(), name)
    return spellings
