"""Faults and scale: kill an ingest at random moments, and plan a million prompts.

python -m benchmarks.soak
"""

import multiprocessing
import random
import re
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np

import actdb
from tests.support.models import Tiny, assert_rows, build, ragged

N_KILLS = 100
TEXTS = ragged(400)
_PLAN = """
import sys, actdb
print(actdb.open(sys.argv[1]).ingest(sys.argv[2], "EleutherAI/pythia-70m", dry_run=True).n_tokens)
print(open("/proc/self/status").read())
"""


def ingest(store, model, started):
    started.set()
    actdb.open(store).ingest(TEXTS, model, layers=2, part_tokens=60, batch_tokens=60, progress=False)


def soak(folder):
    model, rng = Tiny(build("gpt2"), folder / "model"), random.Random(0)
    expected, context = model.rows(TEXTS), multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["tests.support.models", "pandas", "zarr", "actdb.ingest.job", "transformers.models.gpt2.modeling_gpt2"]
    )
    n_kills = n_midway = n_jobs = 0
    while n_kills < N_KILLS:
        db, before = actdb.open(folder / str(n_jobs)), expected[:0]
        while True:
            started = context.Event()
            process = context.Process(target=ingest, args=(db.path, model.folder, started))
            process.start()
            started.wait()
            process.join(rng.uniform(0, 1.5) if n_kills < N_KILLS else None)
            process.kill()
            process.join()
            rows = db.select().numpy() if len(db.select()) else before[:0]
            assert db.verify() == []
            assert np.array_equal(rows[: len(before)], before)
            if process.exitcode == 0:
                break
            assert process.exitcode == -9
            n_kills, n_midway, before = n_kills + 1, n_midway + (len(before) < len(rows) < len(expected)), rows
        assert_rows(rows, expected)
        n_jobs += 1
    print(f"{n_kills} kills, {n_midway} of them between a process's commits, in {n_jobs} jobs: every row right")


def plan(folder):
    rng, words = random.Random(0), re.findall(r"[a-z]+", Path("README.md").read_text())
    with (folder / "prompts.csv").open("w") as file:
        file.write("text,label\n")
        file.writelines(f"{' '.join(rng.choices(words, k=25))},{i % 2}\n" for i in range(1_000_000))
    start = time.perf_counter()
    command = [sys.executable, "-c", _PLAN, folder / "store", folder / "prompts.csv"]
    out = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    peak = int(re.search(r"VmHWM:\s+(\d+)", out)[1]) * 1024 / 1e9
    print(f"1,000,000 prompts, {int(out.split()[0]):,} tokens: {time.perf_counter() - start:.0f} s, peak {peak:.2f} GB")


if __name__ == "__main__":
    warnings.simplefilter("ignore", actdb.Notice)
    with tempfile.TemporaryDirectory() as root:
        soak(Path(root))
        plan(Path(root))
