"""Scoring rows a large block at a time, and keeping the few that can be first in a query's ORDER BY.

DuckDB hands over the rows that meet the query's conditions as a string of bits for each block of an array. It then
sorts what comes back as the query says, so both ends of each block are kept, and some rows that have no score.
"""

from collections.abc import Callable

import numpy as np
import pyarrow as pa

from actdb._util.arrays import NDArray
from actdb.query.scan.handles import HANDLE_TYPE
from actdb.query.scan.tiles import n_threads_for, run_on_threads
from actdb.query.sql.scope import QueryScope

_SAMPLE_STEP = 32


def top_rows(
    scope: QueryScope, blocks: list[pa.Array], block_rows: int, n_top: int, score: Callable[[pa.Array], pa.Array]
) -> pa.Array:
    """For each block, a list of rows' `number` and `score`. `blocks` has their arrays' ids, numbers and bits."""
    arrays, numbers, bits = (column.to_pylist() for column in blocks)
    found: list[pa.Array] = [pa.nulls(0)] * len(arrays)

    def work(thread: int, i: int) -> None:
        # DuckDB's first byte counts the bits of padding, of which there are none.
        rows = np.flatnonzero(np.unpackbits(np.frombuffer(bits[i], np.uint8, offset=1)).view(bool))
        rows += numbers[i] * block_rows
        scores = score(pa.StructArray.from_arrays([np.full(len(rows), arrays[i]), rows], fields=list(HANDLE_TYPE)))
        kept = _ends(scores, n_top)
        found[i] = pa.StructArray.from_arrays([rows[kept], scores.take(kept)], ["number", "score"])

    specs = (scope.shared.stored_arrays[key].values for key in arrays)
    n_values = sum(min(block_rows, values.run.n_rows) * values.spec.width for values in specs)
    run_on_threads(range(len(arrays)), min(len(arrays), n_threads_for(n_values)), work)
    return pa.ListArray.from_arrays(np.cumsum([0, *map(len, found)]), pa.concat_arrays(found))


def _ends(scores: pa.Array, n: int) -> NDArray:
    """The places of the `n` lowest scores, the `n` highest, and up to `n` each of NULL and NaN."""
    values = scores.to_numpy(zero_copy_only=False)  # NULL becomes NaN
    # The n-th from either end of a sample lies no further out than the n-th of all, so few are left to be sorted.
    sample = values[::_SAMPLE_STEP]
    sample = np.sort(sample[~np.isnan(sample)])
    low, high = (sample[n - 1], sample[-n]) if len(sample) >= n else (np.inf, -np.inf)
    outer = np.flatnonzero((values <= low) | (values >= high))
    ordered = outer[values[outer].argsort(kind="stable")]
    missing = np.flatnonzero(np.isnan(values))
    is_null = scores.take(missing).is_null().to_numpy(zero_copy_only=False)
    return np.unique(np.concatenate([ordered[:n], ordered[-n:], missing[is_null][:n], missing[~is_null][:n]]))
