"""The writer, a bucket, and Ray.

python -m benchmarks.scaling [writer] [bucket] [ray]    # the bucket is moto's server, on loopback
"""

import os
import shutil
import sys
import tempfile
import time
from concurrent.futures import wait
from pathlib import Path
from unittest import mock

import numpy as np

import actdb
from actdb.ingest.external import given_runs
from actdb.ingest.workers.pool import RemotePool
from actdb.ingest.workers.ray_pool import RayPool
from actdb.store.backends.opening import open_store
from actdb.store.contents.writer import Writer
from actdb.store.format.arrays import create_arrays
from actdb.store.format.parts import Block
from actdb.store.format.records import ArraySpec, Layout, Run
from benchmarks.common import paragraphs, race, verdict
from tests.support.s3 import serving


def writer(folder):
    """1 GB: four arrays of 2,048 float16, in parts of 16,384 rows, from an engine that takes no time."""
    arrays, n_rows, step = tuple(ArraySpec("resid_post", layer, 2048, "float16") for layer in range(4)), 65_536, 4096
    run = Run("base", "synthetic", "", "", {}, Layout.even(n_rows, 16_384, arrays), arrays)
    values = [np.random.default_rng(i).integers(1 << 14, size=(step, 2048), dtype=np.uint16) for i in range(4)]
    block, out = Block(values, np.ones((step, 4), np.float32)), folder / "out"

    def prepare():
        shutil.rmtree(out, ignore_errors=True)
        store = open_store(out)
        with store.lock(), store.adding(store.folder(run)) as staged:
            create_arrays(run, staged)
        os.sync()

    def plain():
        for start in range(0, n_rows, step):
            for i, rows in enumerate(values):
                with (out / f"{i}-{start}").open("wb") as file:
                    file.write(rows.data)
                    file.flush()
                    os.fsync(file.fileno())

    def ours():
        with Writer(open_store(out), run) as sink:
            for start in range(0, n_rows, step):
                sink.write(start, block)

    seconds, _ = race({"plain": plain, "actdb": ours}, 5, prepare)
    print(*(f"{name}: {run.n_bytes / value / 1e6:,.0f} MB/s" for name, value in seconds.items()), sep=", ")
    verdict("the writer, of plain synced writes", 100 * seconds["plain"] / seconds["actdb"], 80, unit="%")


def bucket(folder):
    """200,000 x 512 float16 in 1,000 parts."""
    rows = np.random.default_rng(0).normal(size=(200_000, 512)).astype(np.float16)
    with serving() as s3, mock.patch.object(given_runs, "_PART_BYTES", rows.nbytes // 1000):
        url = s3.new_url()

        def cost(work):
            with mock.patch.dict(os.environ, {"XDG_CACHE_HOME": tempfile.mkdtemp(dir=folder)}):
                return s3.cost(work)

        n, _ = cost(
            lambda: actdb.open(url).import_activations(rows, {"prompt_id": np.arange(len(rows)) // 50}, run="base")
        )
        print(f"Writing 1,000 parts of one array took {n:,} requests")
        n, _ = cost(lambda: actdb.open(url).sql("SELECT count(*) FROM activations").fetchall())
        verdict("open and count", n, 29, at_most=True, unit=" requests")
        for where in ("prompt_id % 100 = 7", "hash(row) % 100 = 0"):
            n, n_bytes = cost(lambda where=where: actdb.open(url).select(where).numpy())
            verdict(
                f"{where}, index included, in {n:,} requests", 100 * n_bytes / rows.nbytes, 3, at_most=True, unit="%"
            )


def ray(folder):
    """From the first part to the last commit, once every worker has its model."""
    texts, real, seconds = [text for _, text in paragraphs(600)], RemotePool.do, {}

    def timed(self, *args):
        wait(self._loading)
        started = time.perf_counter()
        real(self, *args)
        seconds[len(self._workers)] = time.perf_counter() - started

    def one_thread(self):
        self._resources = {"num_cpus": 1}
        return start(self)

    start = RayPool._start
    with mock.patch.object(RemotePool, "do", timed), mock.patch.object(RayPool, "_start", one_thread):
        for workers in (1, 2):
            options = {"layers": 3, "part_tokens": 2000, "device": "cpu", "progress": False}
            summary = actdb.open(folder / str(workers)).ingest(
                texts, "EleutherAI/pythia-70m", ray="local", workers=workers, **options
            )
            print(f"{workers} one-thread workers: {summary.n_tokens / seconds[workers]:,.0f} tokens/s")
    verdict("two workers against one", seconds[1] / seconds[2], 1.7)
    index = sum(path.stat().st_size for path in (folder / "1").glob("[pd]*/*/*.parquet"))
    print(f"Prompts and index: {index / summary.n_tokens:.1f} bytes a token")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        for benchmark in (writer, bucket, ray):
            if benchmark.__name__ in (sys.argv[1:] or [benchmark.__name__]):
                benchmark(Path(name))
