"""Folds and held-out halves follow from DuckDB's `hash`, which DuckDB does not promise to keep."""

from functools import cache

import duckdb

from actdb._util.errors import notify

# Short and long text, numbers, NULL and several arguments each take their own way through the function.
_SAMPLES = "hash('a'), hash(repeat('xy', 20)), hash(-1::BIGINT), hash(1.5::DOUBLE), hash('a', NULL), hash('a', 0)"
_IN_DUCKDB_2_0 = (
    12561829011207016135,
    493127130484998695,
    4939931809569846361,
    1706605666616485939,
    12149695185283952434,
    1712533388725537419,
)


def announce_other_splits() -> None:
    """Give notice if a seed no longer means the split that it meant."""
    if _sample_hashes() != _IN_DUCKDB_2_0:
        notify(
            f"DuckDB {duckdb.__version__} hashes differently from 2.0, so this seed splits the prompts in another way "
            "than it did there. The results are as valid. To repeat earlier ones exactly, install duckdb 2.0."
        )


@cache
def _sample_hashes() -> tuple[int, ...]:
    with duckdb.connect(config={"threads": 1, "memory_limit": "100MB"}) as connection:
        return connection.execute(f"SELECT {_SAMPLES}").fetchall()[0]
