"""Queries over stored rows, against zarr + NumPy, TensorStore, and DuckDB over a Parquet list column.

python -m benchmarks.query [scans] [access] [opening] [memory]

Linux only. `memory` needs 45 GB of temporary disk.
"""

import os
import re
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import tensorstore
import torch
import zarr

import actdb
from actdb.ingest.external import given_runs
from benchmarks.common import in_own_process, race, verdict

N, WIDTH, PROMPT, LABELS = 1_000_000, 512, 50, 10
PROMPTS = np.arange(N) // PROMPT
LABEL = np.random.default_rng(0).integers(LABELS, size=N // PROMPT)[PROMPTS]
VECTOR = np.random.default_rng(1).normal(size=WIDTH).astype(np.float32)


def make_store(folder, dtype, store_dtype=None):
    rows = torch.randn(N, WIDTH, generator=torch.Generator().manual_seed(0)).to(getattr(torch, dtype))
    db = actdb.open(folder / (store_dtype or dtype))
    db.import_activations(rows, {"prompt_id": PROMPTS, "label": LABEL}, run="base", store_dtype=store_dtype)
    db.save_vector("v", VECTOR)
    return db, rows


def array_folder(db):
    return Path(db.sql("SELECT path FROM runs").fetchall()[0][0], "acts.zarr/resid_post/0")


def evict(folder):
    """Drop a folder's files from the page cache. Mapped pages would stay, so actdb's maps go first."""
    actdb.store.format.maps.open_maps.release()
    for path in folder.rglob("*"):
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        os.close(descriptor)


def read_files(folder):
    """The disk's rate: plain reads of the same files, four at a time."""

    def read(paths):
        buffer = bytearray(4 << 20)
        for path in paths:
            with path.open("rb", buffering=0) as file:
                while file.readinto(buffer):
                    pass

    paths = sorted(folder.glob("c/*/0"))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(read, [paths[i::4] for i in range(4)]))


def as_float32(values):
    return (
        (values.astype(np.uint32) << 16).view(np.float32)
        if values.dtype == np.uint16
        else values.astype(np.float32, copy=False)
    )


def open_tensorstore(folder, **spec):
    return tensorstore.open({"driver": "zarr3", "kvstore": {"driver": "file", "path": str(folder)}, **spec}).result()


def readers(folder):
    """Each peer as a stream of (first row, float32 rows), a chunk at a time. TensorStore reads ahead."""
    array, store = zarr.open_array(folder, mode="r"), open_tensorstore(folder)
    step = array.chunks[0]

    def with_tensorstore():
        ahead = [store[start : min(start + step, N)].read() for start in range(0, 4 * step, step)]
        for start in range(0, N, step):
            if (later := start + 4 * step) < N:
                ahead.append(store[later : min(later + step, N)].read())
            yield start, as_float32(ahead.pop(0).result())

    return {
        "zarr + NumPy": lambda: ((s, as_float32(array[s : s + step])) for s in range(0, N, step)),
        "TensorStore": with_tensorstore,
    }


def top_of(stream):
    scores = np.concatenate([rows @ VECTOR for _, rows in stream()])
    return np.sort(scores[np.argpartition(scores, -20)[-20:]])[::-1]


def centroids_of(stream):
    sums = sum(
        (np.arange(LABELS)[:, None] == LABEL[s : s + len(rows)]).astype(np.float32) @ rows for s, rows in stream()
    )
    return sums / np.bincount(LABEL)[:, None]


def scans(folder):
    for dtype in ("float16", "bfloat16", "float32"):
        scan(folder, dtype)


def scan(folder, dtype):
    db, rows = make_store(folder, dtype)
    arrays, parquet, n_bytes = array_folder(db), folder / "rows.parquet", rows.nbytes
    lists = pa.FixedSizeListArray.from_arrays(rows.float().numpy().reshape(-1), WIDTH)  # DuckDB has no 16-bit float
    pq.write_table(pa.table({"label": LABEL, "v": lists}), parquet, 16_384, compression="none", use_dictionary=False)
    del lists
    as_float = rows.view(torch.float32)

    def last(relation):
        return np.array([line[-1] for line in relation.fetchall()])

    top = {name: lambda stream=stream: top_of(stream) for name, stream in readers(arrays).items()}
    query = f"SELECT label, list_dot_product(v, $v::FLOAT[]) AS s FROM '{parquet}' ORDER BY s DESC LIMIT 20"
    top["DuckDB lists"] = lambda: last(duckdb.sql(query, params={"v": VECTOR.tolist()}))
    top["actdb"] = lambda: last(
        db.sql("SELECT prompt_id, pos, dot(act, 'v') AS s FROM activations ORDER BY s DESC LIMIT 20")
    )
    means = {name: lambda stream=stream: centroids_of(stream) for name, stream in readers(arrays).items()}
    cells = f"SELECT label, unnest(v) AS x, unnest(range({WIDTH})) AS i FROM '{parquet}'"
    unnested = f"SELECT label, i, avg(x) AS x FROM ({cells}) GROUP BY ALL"
    means["DuckDB lists"] = lambda: last(
        duckdb.sql(f"SELECT list(x ORDER BY i) FROM ({unnested}) GROUP BY label ORDER BY label")
    )
    means["actdb"] = lambda: last(db.sql("SELECT label, centroid(act) FROM activations GROUP BY ALL ORDER BY label"))
    for title, sides in (("Top 20 by dot product", top), ("Centroids by label", means)):
        print(f"\n{title}, {N:,} x {WIDTH} {dtype}")
        race({"actdb": sides["actdb"]}, 1)
        slow, _ = race({"DuckDB lists": sides.pop("DuckDB lists")}, 1, parquet.read_bytes)
        warm, results = race(sides, 3)
        cold, _ = race(sides, 1, lambda: evict(arrays))
        cold |= race({"actdb": sides["actdb"], "disk": lambda: read_files(arrays)}, 3, lambda: evict(arrays))[0]
        np.testing.assert_allclose(results["actdb"], results["TensorStore"], atol=1e-4)
        for name, seconds in (slow | warm).items():
            print(f"  {name:14} warm {seconds:6.3f} s" + (f"   cold {cold[name]:6.3f} s" if name in cold else ""))
        verdict(
            "warm, against the best peer",
            min(s for name, s in (slow | warm).items() if name != "actdb") / warm["actdb"],
            8,
        )
        verdict(
            f"cold, of the disk's {n_bytes / cold['disk'] / 1e9:.1f} GB/s",
            100 * cold["disk"] / cold["actdb"],
            80,
            unit="%",
        )
    seconds, _ = race({"ceiling": as_float.sum, "mean": lambda: list(db.select().moments(by="label"))}, 7)
    print(f"\nA selection's grouped mean, {dtype}: {n_bytes / seconds['mean'] / 1e9:.1f} GB/s")
    verdict(
        f"of the memory's {n_bytes / seconds['ceiling'] / 1e9:.1f} GB/s",
        100 * seconds["ceiling"] / seconds["mean"],
        60,
        unit="%",
    )
    db.remove("base")


def bytes_read():
    return int(re.search(r"read_bytes: (\d+)", Path("/proc/self/io").read_text())[1])


def sharded_peers(folder, rows, wanted):
    """TensorStore reading the wanted rows, from each of three layouts that suit scattered reads."""
    sides = {}
    for inner in (1, 8, 64):
        codec = {"name": "sharding_indexed", "configuration": {"chunk_shape": [inner, WIDTH], "codecs": ["bytes"]}}
        grid = {"name": "regular", "configuration": {"chunk_shape": [16_384, WIDTH]}}
        metadata = {"shape": [N, WIDTH], "data_type": "float16", "chunk_grid": grid, "codecs": [codec]}
        store = open_tensorstore(folder / f"sharded{inner}", metadata=metadata, create=True)
        store.write(rows.numpy()).result()
        sides[f"TensorStore, {inner}-row chunks"] = lambda store=store: store[wanted].read().result()
    return sides


def access(folder):
    db, rows = make_store(folder, "float16")
    arrays, wanted = array_folder(db), np.sort(np.random.default_rng(2).choice(N, 2000, replace=False))
    array = zarr.open_array(arrays, mode="r")
    sides = {"zarr oindex": lambda: array.oindex[wanted]} | sharded_peers(folder, rows, wanted)
    condition = f"row IN ({', '.join(map(str, wanted))})"
    selection = db.select()  # like the peers' arrays, it is opened once
    sides |= {"actdb, a new SQL filter": lambda: db.select(condition).numpy(), "actdb": lambda: selection[wanted]}
    seconds, results = race(sides, 9)
    np.testing.assert_array_equal(results["actdb"], results["zarr oindex"])
    print("\n2,000 scattered rows, warm")
    for name, value in seconds.items():
        print(f"  {name:28} {1000 * value:6.1f} ms")
    verdict("against oindex", seconds["zarr oindex"] / seconds["actdb"], 10)
    verdict(
        "against TensorStore's best", min(s for name, s in seconds.items() if "Tensor" in name) / seconds["actdb"], 1
    )

    evict(db.path)
    before = bytes_read()
    ((n_rows, _),) = db.sql("SELECT count(*), sum(dot(act, 'v')) FROM activations WHERE prompt_id % 100 = 7").fetchall()
    print(f"\nA filter that keeps {n_rows / N:.0%} of the prompts, cold")
    verdict("of the bytes are read", 100 * (bytes_read() - before) / rows.nbytes, 1.5, at_most=True, unit="%")

    def epoch(shuffle):
        return lambda: sum(len(batch["act"]) for batch in db.select().batches(4096, shuffle=shuffle, columns=["label"]))

    for state, before in (("warm", lambda: read_files(arrays)), ("cold", lambda: evict(arrays))):
        seconds, _ = race({"in order": epoch(False), "shuffled": epoch(True)}, 3, before)
        print(f"\nOne epoch, {state}: {seconds['in order']:.2f} s in order, {seconds['shuffled']:.2f} s shuffled")
        verdict("of the sequential rate", 100 * seconds["in order"] / seconds["shuffled"], 33, unit="%")
    db.remove("base")


def open_and_count(path):
    started = time.perf_counter()
    actdb.open(path).sql("SELECT count(*) FROM activations").fetchall()
    return time.perf_counter() - started


def opening(folder):
    many = actdb.open(folder / "many")
    for i in range(500):
        layers = {layer: np.ones((1000 + i, 8)) for layer in range(4)}
        many.import_activations(layers, {"label": np.arange(1000 + i)}, run=f"run{i}")
    with mock.patch.object(given_runs, "_PART_BYTES", 100 * 8 * 4):
        assert actdb.open(folder / "parts").import_activations(np.ones((N, 8)), run="base").n_parts == 10_000
    print("\nOpen and count, in a new process")
    for name, title in (("many", "500 runs, each of its own dataset"), ("parts", "a run of 10,000 parts")):
        verdict(title, in_own_process("query", "open_and_count", folder / name)[0], 2, at_most=True, unit=" s")


def grouped_means(path):
    assert sum(m.n_rows for m in actdb.open(path, memory="2GB").select().moments(by="label")) == 100 * N


def covariances(path):
    assert (
        sum(len(m.covariance) for m in actdb.open(path, memory="2GB").select().moments("covariance", by="layer"))
        == 32 * 4096
    )


def top_20(path):
    actdb.open(path).sql("SELECT prompt_id, dot(act, 'v') AS s FROM activations ORDER BY s DESC LIMIT 20").fetchall()


def memory(folder):
    def measure(title, function, limit, vectors, n_rows):
        db, prompts = actdb.open(folder / function), np.arange(n_rows) // PROMPT
        db.import_activations(
            vectors, pa.table({"prompt_id": prompts, "label": (prompts % LABELS).astype(np.int8)}), run="base"
        )
        db.save_vector("v", VECTOR)
        evict(db.path)
        seconds, peak = in_own_process("query", function, db.path)
        verdict(f"{title}, in {seconds:.0f} s", peak / 1e9, limit, at_most=True, unit=" GB")
        db.remove("base")

    print("\nPeak memory that is not page cache, in a new process")
    rows = torch.randn(N, WIDTH).half()
    measure("centroids over 100M x 8", "grouped_means", 2, (rows.view(-1, 8)[:N] for _ in range(100)), 100 * N)
    measure(
        "covariance of 2,048 x 4,096 on 32 layers",
        "covariances",
        2,
        dict(enumerate(rows.view(-1, 4096).split(2048)[:32])),
        2048,
    )
    measure("top 20 of 20M x 512 (20 GB)", "top_20", 1.5, (rows for _ in range(20)), 20 * N)


if __name__ == "__main__":
    for part in sys.argv[1:] or ["scans", "access", "opening", "memory"]:
        with tempfile.TemporaryDirectory() as name:
            {"scans": scans, "access": access, "opening": opening, "memory": memory}[part](Path(name))
