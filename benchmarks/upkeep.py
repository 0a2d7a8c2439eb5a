"""Living with a store: the memory of large imports and labellings, the cost of replacing a run, and what int8 does.

python -m benchmarks.upkeep [memory] [replacing] [int8]
"""

import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import actdb
from benchmarks import billion
from benchmarks.common import in_own_process, paragraphs, race, verdict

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
    with tempfile.TemporaryDirectory() as folder:
        with pq.ParquetWriter(Path(folder, "labels.parquet"), SCHEMA) as writer:
            for batch in token_labels(n_rows):
                writer.write_batch(batch)
        for job in ("import_batches", "import_with_file", "label_from_file", "label_from_reader"):
            seconds, peak = in_own_process("upkeep", job, folder, n_rows)
            verdict(f"{job}, {n_rows:,} rows in {seconds:.0f} s", peak / 1e9, 1, at_most=True, unit=" GB")


def replacing():
    """The model is loaded and warm. The 1% are spread through the prompts."""
    texts, model = [text for _, text in paragraphs(1010)], actdb.load_model("EleutherAI/pythia-70m")
    seconds = {}
    with tempfile.TemporaryDirectory() as folder:
        db = actdb.open(folder)
        db.ingest(texts[:20], model, run="warm", layers=3, progress=False)
        for name, prompts in {
            "first": [t for i, t in enumerate(texts) if i % 101],
            "grown": texts,
            "copy": texts[1:],
        }.items():
            started = time.perf_counter()
            db.ingest(prompts, model, layers=3, replace=True, progress=False)
            seconds[name] = time.perf_counter() - started
    print(f"\n{len(texts):,} paragraphs:", ", ".join(f"{name} {value:.2f} s" for name, value in seconds.items()))
    share = 100 * (seconds["grown"] - seconds["copy"]) / seconds["first"]
    verdict("1% more prompts, beyond a replacement that only copies", share, 1.5, at_most=True, unit="% of the first")


def int8():
    from benchmarks import probes, query

    print("\nint8 against float32, on real rows")
    with tempfile.TemporaryDirectory() as folder:
        exact, small = probes.activations(), actdb.open(Path(folder, "int8"))
        exact.copy_to(small.path, store_dtype="int8", progress=False)
        for where, label in (
            ("run = 'tokens'", probes.LABEL),
            ("run = 'wide'", probes.LABEL),
            ("run = 'gpt2' AND layer = 6", "label"),
        ):
            compare_stores(exact, small, where, label)
        stores = {dtype: query.make_store(Path(folder, "scans"), "float16", dtype)[0] for dtype in ("float16", "int8")}
        for title, ask in {
            "top 20": lambda db: db.sql(
                "SELECT dot(act, 'v') AS s FROM activations ORDER BY s DESC LIMIT 20"
            ).fetchall(),
            "grouped mean": lambda db: list(db.select().moments(by="label")),
        }.items():
            seconds, _ = race({dtype: lambda db=db, ask=ask: ask(db) for dtype, db in stores.items()}, 11)
            verdict(
                f"{title} of 1M x 512, in {seconds['int8']:.3f} s, against float16",
                seconds["float16"] / seconds["int8"],
                1,
            )


def compare_stores(exact, small, where, label):
    def errors(found, expected):
        return 100 * np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)

    x, rounded = (db.select(where).numpy() for db in (exact, small))
    accuracies = [db.probe(where, label, C=0.1).table["accuracy"][0].as_py() for db in (exact, small)]
    means = [np.array([one.mean for one in db.select(where).moments(by=label)]) for db in (exact, small)]
    directions = np.random.default_rng(0).normal(size=(100, x.shape[1])).astype(np.float32)
    usual = np.linalg.norm(x, axis=1) < 4 * np.median(np.linalg.norm(x, axis=1))
    scores, found = (directions @ rows[usual].T for rows in (x, rounded))
    # By value, since the same token behind the same text gives rows that tie.
    picked = np.take_along_axis(scores, np.argpartition(found, -20)[:, -20:], 1)
    n_right = (picked >= np.partition(scores, -20)[:, -20, None]).sum(1)
    ((n_bytes,),) = small.sql(
        f"SELECT n_bytes / n_rows / len(layers) - 4 FROM runs WHERE {where.split(' AND')[0]}"
    ).fetchall()
    print(
        f"  {where}, {x.shape[0]:,} x {x.shape[1]:,}: {50 * n_bytes / x.shape[1]:.1f}% of the bytes of 16 bits\n"
        f"    a row's error: median {np.median(errors(rounded, x)):.2f}%, worst {errors(rounded, x).max():.2f}%\n"
        f"    a probe's accuracy: {accuracies[0]:.4f} and {accuracies[1]:.4f}\n"
        f"    a centroid's error: {errors(*means[::-1]).max():.3f}%, and of the two's difference "
        f"{errors(*(np.diff(own, axis=0) for own in means[::-1]))[0]:.3f}%\n"
        f"    of a top 20, by 100 directions: {n_right.mean():.1f} are right on average, and {n_right.min()} at worst"
    )


if __name__ == "__main__":
    warnings.simplefilter("ignore", actdb.Notice)
    parts = {part.__name__: part for part in (memory, replacing, int8)}
    for part in sys.argv[1:] or parts:
        parts[part]()
