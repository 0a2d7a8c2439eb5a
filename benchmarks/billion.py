"""A run of very many narrow rows, built by one streamed import.

python -m benchmarks.billion FOLDER [N_ROWS]
"""

import sys
import time

import numpy as np

import actdb
from benchmarks.common import peak_memory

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
    """Make the run `billion` in a store, and return the store. The same call again resumes."""
    db = actdb.open(folder)
    db.import_activations(batches(int(n_rows)), run="billion")
    return db


if __name__ == "__main__":
    n_rows = int(float(sys.argv[2])) if len(sys.argv) > 2 else 10**9
    peak, started = peak_memory(), time.perf_counter()
    build(sys.argv[1], n_rows)
    print(f"Built {n_rows:,} rows in {time.perf_counter() - started:.0f} s, with {peak() / 1e9:.2f} GB at most.")
