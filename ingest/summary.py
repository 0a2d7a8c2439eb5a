"""What every way of making a run shares: sizing it, checking the disk, and writing it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow.parquet as pq

from actdb._util.errors import Error, format_bytes, listing
from actdb._util.spelling import how_to_remove, option
from actdb.ingest.engines.encode import BadValue
from actdb.store.contents.runs import Draft
from actdb.store.format.feature_tables import BYTES_PER_VALUE
from actdb.store.format.records import Run, usual_active
from actdb.store.store import Store
from actdb.store.upkeep.remove import remove

_RUNS_NAMED = 8
_ESTIMATE_BYTES = 4


@dataclass(frozen=True, repr=False)
class IngestSummary:
    """What one call did. The counts are summed over its runs."""

    runs: tuple[str, ...]
    n_prompts: int
    n_tokens: int
    n_rows: int  # in each array
    n_arrays: int
    n_parts: int
    n_parts_to_do: int  # by this call, when it began
    n_bytes: int  # of vectors and index, still to write when the call began
    free_bytes: int | None  # None in a bucket
    n_parts_left: int  # now, of all shards
    n_prompts_reused: int = 0  # whose rows the run that was replaced had already
    _ran: bool = False  # False after a dry run
    # For each dictionary that encoded a run: its `features_per_row` and `variance_explained`, with where that was.
    features: tuple[dict[str, Any], ...] = field(default=(), hash=False)

    @property
    def complete(self) -> bool:
        return not self.n_parts_left

    def __add__(self, other: "IngestSummary") -> "IngestSummary":
        sums = {name: value + getattr(other, name) for name, value in vars(self).items() if name.startswith("n_")}
        return replace(self, runs=self.runs + other.runs, features=self.features + other.features, **sums)

    def __repr__(self) -> str:
        lines = [self._state()]
        for line in self.features:
            if line["n_rows"]:
                explained = line["variance_explained"]
                lines.append(
                    f"{line['dictionary']!r} on {line['site']} {line['layer']} of {line['run']!r}: "
                    f"{line['n_rows']:,} rows, {line['features_per_row']:,.1f} features a row, variance explained "
                    + ("unknown." if explained is None else f"{explained:.1%}.")
                )
        return "\n".join(lines)

    def _state(self) -> str:
        is_one = len(self.runs) == 1
        name = f"Run {self.runs[0]!r}" if is_one else f"Runs {listing(self.runs, _RUNS_NAMED)}"
        rows = ""
        if is_one and self.n_arrays:
            rows = f", {self.n_rows:,} rows"
            if self.n_arrays > 1:
                rows += f" in each of {self.n_arrays} arrays"
        if self.n_prompts_reused:
            rows += f" ({self.n_prompts_reused:,} prompts are copied from the old run)"
        if not self._ran:
            free = "" if self.free_bytes is None else f"; {format_bytes(self.free_bytes)} is free"
            return (
                f"{name}: {self.n_prompts:,} prompts, {self.n_tokens:,} tokens{rows}. {self.n_parts_to_do:,} of "
                f"{self.n_parts:,} parts to compute need {format_bytes(self.n_bytes)} of disk{free}."
            )
        if not self.complete:
            return (
                f"{name}: this shard is done, and {self.n_parts_left:,} of {self.n_parts:,} parts are left to others."
            )
        if is_one:
            verb = "is" if self.n_parts_to_do else "was already"
            return f"{name} {verb} complete: {self.n_prompts:,} prompts{rows}."
        verb = "are" if self.n_parts_to_do else "were already"
        return f"{name} {verb} complete: {self.n_prompts:,} prompts in all."


def summarise(store: Store, run: Run, draft: Draft, share: range) -> IngestSummary:
    """What is left to do of the parts in `share`, which are this shard's."""
    committed = store.committed_parts(run)
    to_do = [part for part in share if part not in committed]
    index_bytes = 0 if store.holds(store.folder(run)) else sum(path.stat().st_size for path in draft.folder.iterdir())
    n_rows_to_do = sum(len(run.layout.rows(part)) for part in to_do)
    table_bytes = _table_bytes(run, draft) * n_rows_to_do // run.layout.n_rows if to_do else 0
    return IngestSummary(
        runs=(run.name,),
        n_prompts=draft.dataset.n_prompts,
        n_tokens=draft.plan.n_tokens,
        n_rows=run.n_rows,
        n_arrays=len(run.arrays),
        n_parts=run.layout.n_parts,
        n_parts_to_do=len(to_do),
        n_bytes=index_bytes + sum(map(run.part_bytes, to_do)) + table_bytes,
        free_bytes=store.free_bytes(),
        n_parts_left=run.layout.n_parts - len(committed),
    )


def _table_bytes(run: Run, draft: Draft) -> int:
    """About what the tables that can be large will take."""
    n_estimates = sum(edit.n_units or 1 for edit in run.sweep) if "estimates" in run.tables else 0
    n_bytes = run.layout.n_rows * (BYTES_PER_VALUE * usual_active(run.feature_sets) + _ESTIMATE_BYTES * n_estimates)
    if run.attention:
        with pq.ParquetFile(draft.folder / "rows.parquet") as file:
            for batch in file.iter_batches(columns=["pos", "pos_from_end"]):
                n_bytes += run.attention.disk_bytes(*(column.to_numpy() for column in batch.columns))
    return n_bytes


def check_space(store: Store, summary: IngestSummary) -> None:
    if summary.free_bytes is not None and summary.n_bytes > summary.free_bytes:
        raise Error(
            f"Run {summary.runs[0]!r} needs {format_bytes(summary.n_bytes)} of disk space, and {store.root} has "
            f"{format_bytes(summary.free_bytes)} free. Free some, keep less with {option('layers')} or "
            f"{option('tokens')}, or use {option('store_dtype', 'bfloat16')}."
        )


@contextmanager
def removed_if_unstorable(store: Store, run: Run) -> Iterator[None]:
    """Remove a run that meets a value which cannot be stored, unless it has committed parts.

    This goes around all writers at once. If each did it, the others would fail on the missing run and hide the cause.
    """
    try:
        yield
    except BadValue as error:
        # This recipe can never finish, and an empty run would only block the name.
        name = run.id if run.id not in store.contents().runs else run.name  # the run that it was to replace stays
        if store.committed_parts(run):
            raise Error(f"{error} First remove the unfinished run: {how_to_remove(name)}") from None
        remove(store, [name])
        raise
