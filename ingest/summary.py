"""What every way of making a run shares: sizing it, checking the disk, and writing it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from actdb._util.errors import Error, format_bytes, listing
from actdb.ingest.engines.encode import BadValue
from actdb.store.contents.runs import Draft
from actdb.store.format.records import Run
from actdb.store.store import Store
from actdb.store.upkeep.remove import remove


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
    _ran: bool = False

    @property
    def complete(self) -> bool:
        return not self.n_parts_left

    def __add__(self, other: "IngestSummary") -> "IngestSummary":
        sums = {name: value + getattr(other, name) for name, value in vars(self).items() if name.startswith("n_")}
        return replace(self, runs=self.runs + other.runs, **sums)

    def __repr__(self) -> str:
        one = len(self.runs) == 1
        name = f"Run {self.runs[0]!r}" if one else f"Runs {listing(self.runs, 8)}"
        each = f" in each of {self.n_arrays} arrays" * (self.n_arrays > 1)
        rows = f", {self.n_rows:,} rows{each}" if one and self.n_arrays else ""
        if self._ran and not self.complete:
            return (
                f"{name}: this shard is done, and {self.n_parts_left:,} of {self.n_parts:,} parts are left to others."
            )
        if self._ran:
            verb = ("is" if one else "are") if self.n_parts_to_do else ("was already" if one else "were already")
            return f"{name} {verb} complete: {self.n_prompts:,} prompts{rows if one else ' in all'}."
        free = "" if self.free_bytes is None else f"; {format_bytes(self.free_bytes)} is free"
        return (
            f"{name}: {self.n_prompts:,} prompts, {self.n_tokens:,} tokens{rows}. {self.n_parts_to_do:,} of "
            f"{self.n_parts:,} parts to compute need {format_bytes(self.n_bytes)} of disk{free}."
        )


def summarise(store: Store, run: Run, draft: Draft, share: range) -> IngestSummary:
    committed = store.committed_parts(run)
    to_do = [part for part in share if part not in committed]
    index_bytes = 0 if store.holds(store.folder(run)) else sum(path.stat().st_size for path in draft.folder.iterdir())
    counts = (draft.dataset.n_prompts, draft.plan.n_tokens, run.n_rows, len(run.arrays), run.layout.n_parts)
    n_bytes = index_bytes + sum(map(run.part_bytes, to_do))
    return IngestSummary(
        (run.name,), *counts, len(to_do), n_bytes, store.free_bytes(), run.layout.n_parts - len(committed)
    )


def check_space(store: Store, summary: IngestSummary) -> None:
    if summary.free_bytes is not None and summary.n_bytes > summary.free_bytes:
        raise Error(
            f"Run {summary.runs[0]!r} needs {format_bytes(summary.n_bytes)} of disk space, and {store.root} has "
            f"{format_bytes(summary.free_bytes)} free. Free some, keep fewer --layers or --tokens, or use "
            "--store-dtype bfloat16."
        )


@contextmanager
def writing(store: Store, run: Run) -> Iterator[None]:
    """Around all of a call's writers. Were each to do this, one's removal would hide its error behind another's."""
    try:
        yield
    except BadValue as error:
        # This recipe can never finish, and an empty run would only block the name.
        if store.committed_parts(run):
            raise Error(f"{error} First remove the unfinished run: actdb rm STORE {run.name}") from None
        remove(store, [run.name])
        raise
