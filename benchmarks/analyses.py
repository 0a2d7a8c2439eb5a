"""Linearity against a least-squares solve in NumPy.

python -m benchmarks.analyses
"""

import tempfile
import time

import numpy as np

import actdb
from benchmarks.common import in_own_process, race, verdict

N_ROWS, WIDTH = 200_000, 768


def ours(store):
    return actdb.open(store).analyze("linearity").table["linearity"][0].as_py()


def alone(store):
    started = time.perf_counter()
    ours(store)
    return time.perf_counter() - started


def theirs(x, y):
    x, y = (z - z.mean(0) for z in (x, y))
    x, y = x / np.linalg.norm(x), y / np.linalg.norm(y)
    return 1 - np.linalg.lstsq(x, y)[1].sum()


if __name__ == "__main__":
    random = np.random.default_rng(0)
    x = random.standard_normal((N_ROWS, WIDTH), np.float32)
    y = x + np.tanh(x @ random.standard_normal((WIDTH, WIDTH), np.float32) / 20)
    with tempfile.TemporaryDirectory() as store:
        actdb.open(store).import_activations({0: x, 1: y}, run="base")
        x, y = x.astype(float), y.astype(float)
        seconds, results = race({"NumPy": lambda: theirs(x, y), "actdb": lambda: ours(store)})
        for name, value in seconds.items():
            print(f"  {name:6} {value:6.2f} s   linearity {results[name]:.9f}")
        verdict("against lstsq", seconds["NumPy"] / seconds["actdb"], 5)
        print(f"  actdb's peak memory: {in_own_process('analyses', 'alone', store)[1] / 1e9:.2f} GB")
