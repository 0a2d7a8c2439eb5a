"""Rows of a stored run, the donor, matched to the tokens that they replace.

Each prompt that is edited has a partner: the one prompt of the donor whose rows it takes.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from actdb._util.arrays import NDArray
from actdb._util.errors import Error, first_line
from actdb.store.format.arrays import Array
from actdb.store.format.encodings import decode
from actdb.store.format.records import Run

_POSITION_BITS = 32


@dataclass(frozen=True)
class DonorRows:
    """The rows of one array that meet a SQL condition."""

    run: str
    site: str
    layer: int
    where: str | None


class Lookup(Protocol):
    """The queries that edits and sweeps need. `actdb.lookup` answers them, since `ingest` may not import `query`."""

    def rows(self, chosen: DonorRows) -> pa.Table:
        """Columns row, prompt_id, pos and pos_from_end, sorted by row."""

    def keys(self, chosen: DonorRows, column: str) -> pa.Table:
        """The distinct pairs of prompt_id and `key`, a column's value."""

    def mean(self, chosen: DonorRows) -> NDArray: ...

    def vectors(self, chosen: DonorRows) -> Iterator[NDArray]:
        """In batches of float32."""

    def donor_scores(self, donor: Run, partners: NDArray, completions: Path, scored: list[str]) -> list[float]:
        """The mean of each score of a sweep, had its prompts been their partners. Empty if the donor does not say."""

    def largest_estimates(self, run: str, n: int) -> list[tuple[int, int]]:
        """Each is a place in the run's `sweep`, and the number of a unit there."""


@dataclass(frozen=True)
class Donor:
    """A key is `prompt_id << 32 | pos`, so that one binary search finds a token among all the donor's prompts."""

    array: Array
    keys: NDArray  # of the chosen rows, ascending
    rows: NDArray  # their numbers in the donor
    origins: NDArray  # for each of our prompts, the key that lines up with its position 0
    partner_bounds: NDArray  # [2, prompts]: where in `keys` its partner's rows start and stop
    nearest: bool  # whether a position that the partner lacks takes its nearest row
    rows_after: NDArray | None = None  # for each of our prompts, the one row for all tokens that follow it

    @classmethod
    def of(cls, array: Array, rows: pa.Table, partners: NDArray, lengths: NDArray, align: str | None) -> "Donor":
        """`rows` is from `Lookup.rows`. With no `align`, each prompt must be as long as its partner."""
        row, prompt, pos, from_end = (column.to_numpy().astype(np.int64) for column in rows.columns)
        bounds = np.stack([prompt.searchsorted(partners), prompt.searchsorted(partners, "right")])
        partner_lengths = (pos + from_end + 1)[bounds[0]]
        differs = partner_lengths != lengths
        if not align and differs.any():
            i = differs.argmax()
            raise Error(
                f"Prompt {i} has {lengths[i]} tokens, and its donor, prompt {partners[i]} of run {array.run.name!r}, "
                f"has {partner_lengths[i]}. Say how they line up: align=left or align=right."
            )
        origins = partners << _POSITION_BITS
        if align == "right":
            origins = origins + (partner_lengths - lengths)
        return cls(array, (prompt << _POSITION_BITS) + pos, row, origins, bounds, nearest=False)

    @property
    def partners(self) -> NDArray:
        return np.asarray(self.keys[self.partner_bounds[0]] >> _POSITION_BITS)

    def rows_for(self, prompts: NDArray, positions: NDArray) -> NDArray:
        """Each token's donor row, or -1."""
        wanted = self.origins[prompts] + positions
        start, stop = self.partner_bounds[:, prompts]
        # Of the partner's rows on either side of the wanted key, take the closer.
        right = self.keys.searchsorted(wanted).clip(start, stop - 1)
        left = np.maximum(right - 1, start)
        closest = np.where(wanted - self.keys[left] <= self.keys[right] - wanted, left, right)
        return np.where(self.nearest | (self.keys[closest] == wanted), self.rows[closest], -1)

    def row_at(self, rows: pa.Table, position: int) -> NDArray:
        """Each partner's row at its own position, which counts from its end if it is negative."""
        is_there = pc.field("pos") == position if position >= 0 else pc.field("pos_from_end") == -1 - position
        chosen = rows.filter(is_there)
        partners = self.partners
        found = chosen["row"].take(pc.index_in(partners, chosen["prompt_id"]))
        if found.null_count:
            partner = partners[found.is_null().to_numpy().argmax()]
            raise Error(f"Run {self.array.run.name!r} has no row for position {position} of prompt {partner}. Keep it.")
        return np.asarray(found.to_numpy())

    def n_matched(self, lengths: NDArray) -> NDArray:
        """How many tokens of each prompt have a row."""
        return np.asarray(self.keys.searchsorted(self.origins + lengths) - self.keys.searchsorted(self.origins))

    def read(self, rows: NDArray) -> NDArray:
        """Those rows' vectors, as float32."""
        distinct, inverse = np.unique(rows, return_inverse=True)
        pieces = [self.array.fetch(chunk, offsets)[offsets] for chunk, _, offsets in self.array.by_chunk(distinct)]
        return decode(np.concatenate(pieces), self.array.spec.encoding)[inverse]


def partners_by_column(ours: pa.ChunkedArray, theirs: pa.Table, names: list[str], run: str) -> NDArray:
    """For each of our prompts, the one donor prompt with the same value in a column.

    `theirs` is from `Lookup.keys`. `names` are our column's and theirs, or the one name of both.
    """
    keys, ids = theirs["key"], theirs["prompt_id"].to_numpy()
    try:
        first = pc.index_in(ours, keys.combine_chunks(), skip_nulls=True)
    except pa.ArrowException as error:
        raise Error(f"Column {names[0]!r} cannot be matched with {names[-1]!r} ({first_line(error)}).") from None
    if first.null_count:
        i = first.is_null().to_numpy().argmax()
        raise Error(
            f"Prompt {i} has {names[0]} {ours[i].as_py()!r:.60}, and no chosen prompt of run {run!r} has that "
            f"{names[-1]}. Give each prompt a donor, or pair by another column: pair=COLUMN"
        )
    counts = np.bincount(pc.index_in(keys, keys.combine_chunks()).to_numpy())[first.to_numpy()]
    if (counts > 1).any():
        i = (counts > 1).argmax()
        raise Error(
            f"Prompt {i} has {counts[i]} donors: that many prompts of run {run!r} have {names[-1]} "
            f"{ours[i].as_py()!r:.60}. Choose among them with where=, or pair by another column."
        )
    return np.asarray(ids[first.to_numpy()])


def random_partners(ours: pa.ChunkedArray, theirs: pa.Table, seed: int, run: str) -> NDArray:
    """For each of our prompts, a random donor prompt with another text."""
    theirs = theirs.sort_by([("key", "ascending"), ("prompt_id", "ascending")])
    texts = theirs["key"].combine_chunks().cast(pa.string())
    # Once sorted, the donors with our own text lie together: `n_same` of them, from `starts` on.
    starts = pc.index_in(ours, texts).fill_null(len(texts)).to_numpy()
    n_same = np.bincount(pc.index_in(texts, texts).to_numpy(), minlength=len(texts) + 1)[starts]
    has_no_other = n_same == len(texts)
    if has_no_other.any():
        i = has_no_other.argmax()
        raise Error(f"Run {run!r} has no chosen prompt that differs from prompt {i}. Resample from more prompts.")
    # Draw among the others, and step over those.
    draws = np.random.default_rng(seed).integers(len(texts) - n_same)
    return np.asarray(theirs["prompt_id"].to_numpy()[np.where(draws >= starts, draws + n_same, draws)])
