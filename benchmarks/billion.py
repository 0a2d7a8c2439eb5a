"""A run of very many narrow rows, built by one streamed import, and queries over all of it.

python -m benchmarks.billion [N_ROWS]

It does the same at a tenth of the size first, to see how time grows. A billion rows need 25 GB of temporary disk.
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import actdb
from benchmarks.common import in_own_process, verdict

WIDTH = 8
PROMPT_TOKENS = 1000
BATCH_ROWS = 1_000_000


def batches(n_rows):
    """Pairs of float16 rows and their metadata. A prompt's label is 0 or 1, and is added to its rows' first value."""
    random = np.random.default_rng(0)
    # Drawing every value would take longer than storing it. So each batch is another stretch of one pool of noise,
    # with its signs flipped at random, which is a draw of one bit for each value.
    noise = random.standard_normal(2 * BATCH_ROWS * WIDTH, np.float32).astype(np.float16).view(np.uint64)
    sign_bits = np.uint64(0x8000_8000_8000_8000)
    for start in range(0, n_rows, BATCH_ROWS):
        n = min(BATCH_ROWS, n_rows - start)
        n_words = n * WIDTH // 4
        offset = random.integers(len(noise) // 2)
        signs = random.bit_generator.random_raw(n_words) & sign_bits
        rows = (noise[offset : offset + n_words] ^ signs).view(np.float16).reshape(n, WIDTH)
        prompts = np.arange(start // PROMPT_TOKENS, (start + BATCH_ROWS) // PROMPT_TOKENS)
        labels = random.integers(2, size=len(prompts), dtype=np.int8).repeat(PROMPT_TOKENS)[:n]
        rows[:, 0] += labels
        yield rows, {"prompt_id": prompts.repeat(PROMPT_TOKENS)[:n], "label": labels}


def build(folder, n_rows):
    actdb.open(folder).import_activations(batches(int(n_rows)), run="billion")


def opened(folder):
    return actdb.open(folder, memory="4GB")


def one_prompt(folder, n_rows):
    """The median of five prompts, each asked for once."""
    db, seconds = opened(folder), []
    for prompt in np.random.default_rng(0).integers(int(n_rows) // PROMPT_TOKENS, size=5):
        started = time.perf_counter()
        assert len(db.select(f"prompt_id = {prompt}").arrow()) == PROMPT_TOKENS
        seconds.append(time.perf_counter() - started)
    return float(np.median(seconds))


def top_20(folder, n_rows):
    """In SQL, by a direction. That is the first dimension, so that it can be held to the other way."""
    db = opened(folder)
    db.save_vector("v", np.eye(WIDTH)[0])
    found = db.sql("SELECT prompt_id, pos, dot(act, 'v') AS s FROM activations ORDER BY s DESC LIMIT 20").fetchall()
    np.save(Path(folder).with_suffix(".npy"), [score for *_, score in found])


def top_20_of_every_dimension(folder, n_rows):
    found = opened(folder).select().top(20).filter("feature = 0").order("rank").fetchnumpy()["value"]
    np.testing.assert_array_equal(found, np.load(Path(folder).with_suffix(".npy")))


def centroids(folder, n_rows):
    table = opened(folder).centroids(None, "label").table
    assert sum(table["n_rows"].to_pylist()) == int(n_rows)
    np.testing.assert_allclose(table["centroid"].to_pylist(), [np.zeros(WIDTH), np.eye(WIDTH)[0]], atol=0.01)


def shuffled_batches(folder, n_rows):
    n_seen = np.zeros(2, np.int64)
    for batch in opened(folder).select().batches(4096, shuffle=True, columns=["label"]):
        n_seen += np.bincount(batch["label"], minlength=2)
    assert n_seen.sum() == int(n_rows)


def probe(folder, n_rows):
    """The classes lie one standard deviation apart, so the best accuracy is that of a normal value below a half."""
    (line,) = opened(folder).probe(None, "label").table.to_pylist()
    assert line["converged"] and abs(line["accuracy"] - 0.6915) < 0.002, line


def main(n_rows):
    jobs = [
        job.__name__
        for job in (build, one_prompt, top_20, top_20_of_every_dimension, centroids, shuffled_batches, probe)
    ]
    earlier = {}
    for size in (n_rows // 10, n_rows):
        print(f"\n{size:,} rows, {WIDTH} wide. Each job has a new process.")
        with tempfile.TemporaryDirectory() as name:
            for job in jobs:
                seconds, peak = in_own_process("billion", job, Path(name, "store"), size)
                if job == "one_prompt":
                    verdict("one prompt's rows", seconds, 0.2, at_most=True, unit=" s")
                    continue
                verdict(f"{job}, in {seconds:.1f} s", peak / 1e9, 4, at_most=True, unit=" GB")
                if job in earlier:
                    verdict("its time, for 10x the rows", seconds / earlier[job], 11, at_most=True)
                earlier[job] = seconds


if __name__ == "__main__":
    main(int(float(sys.argv[1])) if len(sys.argv) > 1 else 10**9)
