"""Living with a store: the memory of large imports and labellings.

python -m benchmarks.upkeep memory [N_ROWS]
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import actdb
from benchmarks import billion
from benchmarks.common import in_own_process, verdict

SCHEMA = pa.schema({"prompt_id": pa.int64(), "pos": pa.int64(), "mark": pa.int64()})


def token_labels(n_rows):
    for start in range(0, n_rows, billion.BATCH_ROWS):
        rows = np.arange(start, min(start + billion.BATCH_ROWS, n_rows))
        yield pa.record_batch([*np.divmod(rows, billion.PROMPT_TOKENS), rows % 7], schema=SCHEMA)


def import_batches(folder, n_rows):
    billion.build(Path(folder, "batches"), n_rows)


def import_with_file(folder, n_rows):
    vectors = (rows for rows, _ in billion.batches(int(n_rows)))
    actdb.open(Path(folder, "file")).import_activations(vectors, Path(folder, "labels.parquet"), run="rows")


def label_from_file(folder, n_rows):
    actdb.open(Path(folder, "batches")).annotate(Path(folder, "labels.parquet"))


def label_from_reader(folder, n_rows):
    actdb.open(Path(folder, "batches")).annotate(pa.RecordBatchReader.from_batches(SCHEMA, token_labels(int(n_rows))))


def memory(n_rows=20_000_000):
    n_rows = int(float(n_rows))
    with tempfile.TemporaryDirectory() as folder:
        with pq.ParquetWriter(Path(folder, "labels.parquet"), SCHEMA) as writer:
            for batch in token_labels(n_rows):
                writer.write_batch(batch)
        for job in ("import_batches", "import_with_file", "label_from_file", "label_from_reader"):
            seconds, peak = in_own_process("upkeep", job, folder, n_rows)
            verdict(f"{job}, {n_rows:,} rows in {seconds:.0f} s", peak / 1e9, 1, at_most=True, unit=" GB")


if __name__ == "__main__":
    {"memory": memory}[sys.argv[1]](*sys.argv[2:])
