"""A run that replaces another copies what that has for the same prompts, and computes only the rest."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from typing import Any

import numpy as np
import pyarrow as pa

from actdb._util.arrays import NDArray, expand_ranges
from actdb.ingest.engines.interface import Advance, Engine, Variant
from actdb.ingest.plans.work import Work
from actdb.store.files import open_parquet
from actdb.store.format.arrays import Array, all_arrays
from actdb.store.format.encodings import chunk_type
from actdb.store.format.parts import Block
from actdb.store.format.records import Audit, Run
from actdb.store.format.tables import TABLES, table_path
from actdb.store.store import Store
from actdb.store.upkeep.verify import part_faults

_HELD_TABLES = 64  # of the old run's parts


@dataclass(frozen=True)
class Reuse:
    """The prompts of a new run that the old one has, in spells of prompts that follow each other in both.

    Spell `i` has the new ids from `starts[i]` up to `stops[i]`. Its shifts lead from new ids and rows to the old ones.
    """

    old: Run
    starts: NDArray
    stops: NDArray
    prompt_shifts: NDArray
    row_shifts: NDArray

    @classmethod
    def of(cls, old: Run, ids: NDArray, prompt_shifts: NDArray, row_shifts: NDArray) -> "Reuse":
        """From one or more prompts, in order."""
        goes_on = (np.diff(ids) == 1) & (np.diff(prompt_shifts) == 0) & (np.diff(row_shifts) == 0)
        firsts, lasts = np.append(True, ~goes_on), np.append(~goes_on, True)
        return cls(old, ids[firsts], ids[lasts] + 1, prompt_shifts[firsts], row_shifts[firsts])

    @property
    def n_prompts(self) -> int:
        return int((self.stops - self.starts).sum())


class Copier:
    """Stands before an engine, which is given only those prompts of a window that cannot be copied."""

    def __init__(self, engine: Engine, store: Store, reuse: Reuse) -> None:
        self._engine, self._reuse, self._folder = engine, reuse, store.folder(reuse.old)
        # A copy gets new checksums, which would hide the damage. So a damaged part is computed instead.
        self._is_whole = cache(lambda part: not any(part_faults(store, reuse.old, part)))
        self._table = lru_cache(_HELD_TABLES)(self._read_table)

    def prepare(self, first_row: int, work: Work, variants: list[Variant]) -> Any:
        reuse, n_rows = self._reuse, np.diff(work.row_bounds)
        spells = reuse.starts.searchsorted(work.prompt_ids, "right") - 1
        is_copied = (spells >= 0) & (work.prompt_ids < reuse.stops[spells])
        old_rows = first_row + np.arange(work.n_rows) + reuse.row_shifts[spells].repeat(n_rows)
        parts = old_rows // reuse.old.layout.rows_per_part
        damaged = [part for part in np.unique(parts[is_copied.repeat(n_rows)]).tolist() if not self._is_whole(part)]
        is_copied &= ~np.logical_or.reduceat(np.isin(parts, damaged), work.row_bounds[:-1])

        # A prompt's lines are in the part that has its last row.
        owned = np.flatnonzero(is_copied[: work.n_owned])
        ids, old_parts = work.prompt_ids[owned], parts[work.row_bounds[owned + 1] - 1]
        tables = {
            name: self._lines(name, ids, ids + reuse.prompt_shifts[spells[owned]], old_parts, variants[0].name)
            for name in reuse.old.tables
        }
        places = np.flatnonzero(is_copied.repeat(n_rows))
        arrays = [_read(array, old_rows[places], places, work.n_rows) for array in all_arrays(reuse.old, self._folder)]
        block = Block(arrays[:-1], arrays[-1], tables) if arrays else Block.without_vectors(work.n_rows, tables)
        if reuse.old.recipe["engine"] == "torch":  # whose commits all have an audit, if only of no prompts
            block = replace(block, audit=Audit())
        prepared = None if is_copied.all() else self._engine.prepare(work.only(~is_copied), variants)
        return block, np.flatnonzero(~is_copied.repeat(n_rows)), prepared

    def start(self, prepared: Any, advance: Advance) -> Callable[[], Block]:
        block, gaps, rest = prepared
        if rest is None:
            return lambda: block
        computed = self._engine.start(rest, advance)
        return lambda: _filled(block, gaps, computed())

    def _lines(self, name: str, ids: NDArray, old_ids: NDArray, old_parts: NDArray, edit: str | None) -> pa.Table:
        found = [TABLES[name].empty_table()]
        for part in np.unique(old_parts).tolist():
            table, is_here = self._table(name, part), old_parts == part
            owners = table["prompt_id"].to_numpy()
            lines, of_line = expand_ranges(*(owners.searchsorted(old_ids[is_here], side) for side in ("left", "right")))
            # The same edit may have been spelt otherwise.
            keys = [pa.repeat(pa.scalar(edit, pa.string()), len(lines)), ids[is_here][of_line]]
            found.append(pa.table([*keys, *table.take(lines).columns[2:]], schema=TABLES[name]))
        return pa.concat_tables(found).sort_by("prompt_id")

    def _read_table(self, name: str, part: int) -> pa.Table:
        with open_parquet(table_path(self._folder, name, part)) as file:
            return file.read().sort_by("prompt_id")


def _read(array: Array, rows: NDArray, places: NDArray, n_rows: int) -> NDArray:
    """Room for `n_rows`, with some stored rows at these places."""
    out = np.empty((n_rows, array.spec.n_columns), chunk_type(array.spec.encoding))
    order = rows.argsort(kind="stable")
    for chunk, share, offsets in array.by_chunk(rows[order]):
        out[places[order[share]]] = array.fetch(chunk, offsets)[offsets]
    return out


def _filled(block: Block, gaps: NDArray, computed: Block) -> Block:
    for rows, more in zip([*block.values, block.norms], [*computed.values, computed.norms], strict=True):
        rows[gaps] = more
    tables = dict(block.tables)
    for name, more in computed.tables.items():
        tables[name] = pa.concat_tables([tables[name], more]).sort_by("prompt_id")
    return Block(block.values, block.norms, tables, computed.audit or block.audit)
