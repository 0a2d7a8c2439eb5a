"""Rows of a stored run, matched to the tokens that they replace."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from actdb._util.arrays import NDArray
from actdb._util.errors import Error, first_line
from actdb.store.format.arrays import Array
from actdb.store.format.encodings import decode

_POSITION_BITS = 32


@dataclass(frozen=True)
class DonorRows:
    """The rows of one array that meet a SQL condition."""

    run: str
    site: str
    layer: int
    where: str | None


class Lookup(Protocol):
    """The queries that edits need. The front door answers them, since ingest runs no SQL on a store."""

    def rows(self, chosen: DonorRows) -> pa.Table:
        """Columns row, prompt_id, pos and pos_from_end, sorted by row."""

    def keys(self, chosen: DonorRows, column: str) -> pa.Table:
        """The distinct pairs of prompt_id and `key`, a column's value."""

    def mean(self, chosen: DonorRows) -> NDArray: ...


@dataclass(frozen=True)
class Donor:
    array: Array
    places: NDArray  # each chosen row's prompt and position, as one ascending number
    rows: NDArray
    origins: NDArray  # for each of our prompts, the place that lines up with its position 0
    spans: NDArray  # [2, prompts]: where the rows of its partner start and stop
    nearest: bool  # a position that the partner lacks takes its nearest row
    later: NDArray | None = None  # for each of our prompts, the row for every token after it

    @classmethod
    def of(cls, array: Array, rows: pa.Table, partners: NDArray, lengths: NDArray, align: str | None) -> "Donor":
        """With no `align`, partners must be equally long."""
        row, prompt, pos, from_end = (column.to_numpy().astype(np.int64) for column in rows.columns)
        spans = np.stack([prompt.searchsorted(partners), prompt.searchsorted(partners, "right")])
        longer = (pos + from_end + 1)[spans[0]] - lengths
        for i in () if align else np.flatnonzero(longer):
            raise Error(
                f"Prompt {i} has {lengths[i]} tokens, and its donor, prompt {partners[i]} of run {array.run.name!r}, "
                f"has {lengths[i] + longer[i]}. Say how they line up: align=left or align=right."
            )
        origins = (partners << _POSITION_BITS) + longer * (align == "right")
        return cls(array, (prompt << _POSITION_BITS) + pos, row, origins, spans, False)

    def rows_for(self, prompts: NDArray, positions: NDArray) -> NDArray:
        """Each token's donor row, or -1."""
        wanted = self.origins[prompts] + positions
        found = self.places.searchsorted(wanted).clip(self.spans[0, prompts], self.spans[1, prompts] - 1)
        before = np.maximum(found - 1, self.spans[0, prompts])
        found = np.where(wanted - self.places[before] <= self.places[found] - wanted, before, found)
        return np.where(self.nearest | (self.places[found] == wanted), self.rows[found], -1)

    def row_at(self, rows: pa.Table, position: int) -> NDArray:
        """Each partner's row at its own position, which counts from its end if it is negative."""
        chosen = rows.filter(
            pc.field("pos") == position if position >= 0 else pc.field("pos_from_end") == -1 - position
        )
        partners = self.places[self.spans[0]] >> _POSITION_BITS
        found = chosen["row"].take(pc.index_in(partners, chosen["prompt_id"]))
        for i in np.flatnonzero(found.is_null().to_numpy()):
            raise Error(
                f"Run {self.array.run.name!r} has no row for position {position} of prompt {partners[i]}. Keep it."
            )
        return np.asarray(found.to_numpy())

    def n_matched(self, lengths: NDArray) -> NDArray:
        """How many tokens of each prompt have a row."""
        return np.asarray(self.places.searchsorted(self.origins + lengths) - self.places.searchsorted(self.origins))

    def read(self, rows: NDArray) -> NDArray:
        """As float32."""
        distinct, inverse = np.unique(rows, return_inverse=True)
        pieces = [self.array.fetch(chunk, offsets)[offsets] for chunk, _, offsets in self.array.by_chunk(distinct)]
        return decode(np.concatenate(pieces), self.array.spec.encoding)[inverse]


def paired(ours: pa.ChunkedArray, theirs: pa.Table, names: list[str], run: str) -> NDArray:
    """For each of our prompts, the one donor prompt with the same key."""
    keys, ids = theirs["key"], theirs["prompt_id"].to_numpy()
    try:
        first = pc.index_in(ours, keys.combine_chunks(), skip_nulls=True)
    except pa.ArrowException as error:
        raise Error(f"Column {names[0]!r} cannot be matched with {names[-1]!r} ({first_line(error)}).") from None
    for i in np.flatnonzero(first.is_null().to_numpy()):
        raise Error(
            f"Prompt {i} has {names[0]} {ours[i].as_py()!r:.60}, and no chosen prompt of run {run!r} has that "
            f"{names[-1]}. Give each prompt a donor, or pair by another column: pair=COLUMN"
        )
    counts = np.bincount(pc.index_in(keys, keys.combine_chunks()).to_numpy())[first.to_numpy()]
    for i in np.flatnonzero(counts > 1):
        raise Error(
            f"Prompt {i} has {counts[i]} donors: that many prompts of run {run!r} have {names[-1]} "
            f"{ours[i].as_py()!r:.60}. Choose among them with where=, or pair by another column."
        )
    return np.asarray(ids[first.to_numpy()])


def drawn(ours: pa.ChunkedArray, theirs: pa.Table, seed: int, run: str) -> NDArray:
    """For each of our prompts, a random donor prompt with another text."""
    theirs = theirs.sort_by([("key", "ascending"), ("prompt_id", "ascending")])
    texts = theirs["key"].combine_chunks().cast(pa.string())
    starts = pc.index_in(ours, texts).fill_null(len(texts)).to_numpy()
    n_same = np.bincount(pc.index_in(texts, texts).to_numpy(), minlength=len(texts) + 1)[starts]
    for i in np.flatnonzero(n_same == len(texts)):
        raise Error(f"Run {run!r} has no chosen prompt that differs from prompt {i}. Resample from more prompts.")
    draws = np.random.default_rng(seed).integers(len(texts) - n_same)
    return np.asarray(theirs["prompt_id"].to_numpy()[draws + n_same * (draws >= starts)])
