"""What every way of making a run shares: sizing it, checking the disk, and writing it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from actdb.ingest.encode import BadValue
from actdb.store.errors import Error, format_bytes
from actdb.store.records import Run
from actdb.store.runs import Draft, remove
from actdb.store.store import Store
from actdb.store.writer import Writer


@dataclass(frozen=True, repr=False)
class IngestSummary:
    run: str
    n_prompts: int
    n_tokens: int
    n_rows: int  # in each array
    n_arrays: int
    n_parts: int
    n_parts_to_do: int  # when the call began
    n_bytes: int  # still to write when the call began
    free_bytes: int
    complete: bool = False

    def __repr__(self) -> str:
        if self.complete:
            state = "is complete" if self.n_parts_to_do else "was already complete"
            rows = f"{self.n_rows:,} rows in each of {self.n_arrays} arrays"
            return f"Run {self.run!r} {state}: {self.n_prompts:,} prompts, {rows}."
        return (
            f"Run {self.run!r}: {self.n_prompts:,} prompts, {self.n_tokens:,} tokens, {self.n_rows:,} rows in each "
            f"of {self.n_arrays} arrays. {self.n_parts_to_do:,} of {self.n_parts:,} parts to compute need "
            f"{format_bytes(self.n_bytes)} of disk; {format_bytes(self.free_bytes)} is free."
        )


def summarise(store: Store, run: Run, draft: Draft) -> IngestSummary:
    committed = store.committed_parts(run)
    to_do = [part for part in range(run.layout.n_parts) if part not in committed]
    index_bytes = 0 if store.folder(run).exists() else sum(path.stat().st_size for path in draft.folder.iterdir())
    counts = (
        draft.dataset.n_prompts,
        draft.plan.n_tokens,
        run.layout.n_rows,
        len(run.arrays),
        run.layout.n_parts,
    )
    return IngestSummary(
        run.name, *counts, len(to_do), index_bytes + sum(map(run.part_bytes, to_do)), store.free_bytes()
    )


def check_space(store: Store, summary: IngestSummary) -> None:
    if summary.n_bytes > summary.free_bytes:
        raise Error(
            f"Run {summary.run!r} needs {format_bytes(summary.n_bytes)} of disk space, and {store.root} has "
            f"{format_bytes(summary.free_bytes)} free. Free some, keep fewer --layers or --tokens, or use "
            "--store-dtype bfloat16."
        )


@contextmanager
def writing(store: Store, run: Run) -> Iterator[Writer]:
    try:
        with Writer(store, run) as writer:
            yield writer
    except BadValue as error:
        # This recipe can never finish, and an empty run would only block the name.
        if store.committed_parts(run):
            raise Error(f"{error} First remove the unfinished run: actdb rm STORE {run.name}") from None
        remove(store, [run.name])
        raise
