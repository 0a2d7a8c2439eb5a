"""Checking that labels name each prompt or token once, and only those that a run has, in bounded memory."""

from pathlib import Path

import duckdb

from actdb._util.errors import Error, first_line
from actdb._util.scratch import scratch_database
from actdb._util.spelling import how_to_verify
from actdb.store.contents.shared_drafts import copy_file
from actdb.store.files import duckdb_path, writing_to
from actdb.store.format.records import Run
from actdb.store.store import Store


def check_keys(store: Store, run: Run, labels: Path, *, per_token: bool) -> None:
    """`labels` is a Parquet file in a temporary folder, where DuckDB also puts what does not fit in its memory."""
    names = ["prompt_id", "pos"] if per_token else ["prompt_id"]
    keys, folder = ", ".join(names), labels.parent
    index = f"plans/{run.plan}/tokens.parquet" if per_token else f"datasets/{run.dataset}/prompts.parquet"
    with writing_to(folder):
        copy_file(store.root / index, folder / "index.parquet")
    files = [duckdb_path(labels), duckdb_path(folder / "index.parquet")]
    with scratch_database(folder) as connection:

        def first_key(query: str, params: list[str]) -> dict[str, int] | None:
            try:
                found = connection.execute(f"{query} ORDER BY ALL LIMIT 1", params).fetchone()
            except duckdb.Error as error:
                raise Error(f"The labels cannot be checked ({first_line(error)}). See: {how_to_verify()}") from None
            return dict(zip(names, found, strict=True)) if found else None

        if key := first_key(f"SELECT {keys} FROM read_parquet(?) GROUP BY ALL HAVING count(*) > 1", files[:1]):
            raise Error(f"The labels name {key} more than once. Keep one line for it.")
        if key := first_key(f"SELECT {keys} FROM read_parquet(?) l ANTI JOIN read_parquet(?) i USING ({keys})", files):
            raise Error(f"Run {run.name!r} has nothing at {key}. Both count from 0; see the prompts and tokens views.")
