"""Finding the prompts of one plan in another: those that a model would be given alike, and that keep the same rows."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import xxhash

from actdb._util.arrays import NDArray
from actdb.ingest.plans.work import PlanReader, Work
from actdb.store.bucket.keys import Location
from actdb.store.format.records import Plan

_AT_ONCE = 1 << 20  # rows, and tokens
_KEY = np.dtype("S16")


@dataclass(frozen=True)
class KeyedPrompts:
    """A plan's prompts that have rows, in order. Each has the rows from `first_rows` up to the next one's."""

    keys: NDArray
    ids: NDArray
    first_rows: NDArray

    @classmethod
    def of(cls, folder: Location, plan: Plan, *, skip_special: bool) -> "KeyedPrompts":
        reader = PlanReader(folder, plan.longest, scored=bool(plan.completions), skip_special=skip_special)
        keys, ids, first_rows = [], [], []
        for first_row, work in reader.windows(range(plan.n_rows), _AT_ONCE, _AT_ONCE):
            keys.append(np.fromiter(_keys(work), _KEY))
            ids.append(work.prompt_ids)
            first_rows.append(first_row + work.row_bounds[:-1])
        return cls(np.concatenate(keys), np.concatenate(ids), np.concatenate(first_rows))

    def places_of(self, other: "KeyedPrompts") -> NDArray:
        """For each of another plan's prompts, its place among these, or -1."""
        order = self.keys.argsort(kind="stable")
        places = order[self.keys[order].searchsorted(other.keys).clip(max=len(order) - 1)]
        places = np.where(self.keys[places] == other.keys, places, -1)
        # Of equal prompts, take the one in the same place, so that the old rows are read in order.
        n_shared = min(len(self.keys), len(other.keys))
        unmoved = np.flatnonzero(self.keys[:n_shared] == other.keys[:n_shared])
        places[unmoved] = unmoved
        return places


def _keys(work: Work) -> Iterator[bytes]:
    """A hash of all that decides each prompt's rows and its lines in tables."""
    is_skipped = np.zeros_like(work.token_ids)
    is_skipped[work.skipped] = 1
    types = np.zeros_like(work.token_ids) if work.token_types is None else work.token_types
    tokens = np.column_stack([work.token_ids, types, is_skipped])
    prompt_starts = work.bounds[:-1].repeat(np.diff(work.row_bounds))
    spans = np.column_stack([work.row_starts - prompt_starts, work.row_stops - prompt_starts])
    completions = [b""] * len(work.prompt_ids)
    for completion in work.completions:
        completions[completion.place] += repr((completion.name, completion.token_ids.tolist())).encode()
    bounds, row_bounds = work.bounds.tolist(), work.row_bounds.tolist()
    for i, scored in enumerate(completions):
        parts = (
            tokens[bounds[i] : bounds[i + 1]].tobytes(),
            spans[row_bounds[i] : row_bounds[i + 1]].tobytes(),
            scored,
        )
        yield xxhash.xxh3_128_digest(b"".join(map(xxhash.xxh3_128_digest, parts)))
