"""Encoding against the matrix product alone and against SAELens; the disk, look-ups and memory that features take.

python -m benchmarks.features PEERS_PYTHON [ceiling] [peer] [lookups] [memory]
"""

import json
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import safetensors.numpy
import torch

import actdb
from actdb._util import onednn
from benchmarks.common import in_own_process, paragraphs, race, verdict
from benchmarks.jobs import LAYER, MODEL, WIDTH

N_FEATURES, K = 16_384, 48
warnings.filterwarnings("ignore", "Dictionary .* explains", actdb.Notice)  # which is true of a random one


def random_dictionary(width, n_features=N_FEATURES):
    directions = np.random.default_rng(0).standard_normal((n_features, width), np.float32)
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    return {
        "W_enc": directions.T,
        "W_dec": directions,
        "b_enc": np.zeros(n_features, "f"),
        "b_dec": np.zeros(width, "f"),
    }


def random_rows(db, run, n_rows, width):
    rows = np.random.default_rng(1).standard_normal((n_rows, width), np.float32)
    db.import_activations(rows, {"prompt_id": np.arange(n_rows) // 128}, run=run, store_dtype="float16")
    return torch.from_numpy(rows)


def ceiling(folder, n_rows=32_768, width=768):
    """The ceiling is the quickest of some ways to do the encoder's product alone, on rows in memory."""
    db, tensors = actdb.open(folder / "ceiling"), random_dictionary(width)
    rows, weights = random_rows(db, "base", n_rows, width), torch.from_numpy(tensors["W_dec"])
    packed, names = {size: onednn.packed(weights, size) for size in (256, 1024)}, map(str, range(100))

    def multiply(product, size):
        for tile in rows.split(size):
            product(tile)

    def encode(**kind):
        db.save_dictionary(name := next(names), **kind)
        started = time.perf_counter()
        (line,) = db.encode(None, name, progress=False).features
        return time.perf_counter() - started, line["features_per_row"]

    sides = {
        f"oneDNN, {size} rows": lambda size=size: multiply(lambda x: onednn.linear(x, packed[size], None), size)
        for size in packed
    }
    sides["torch"] = lambda: multiply(lambda x: x @ weights.T, 256)
    kinds = {"TopK": {"source": tensors, "k": K}, "JumpReLU": {"source": tensors | {"threshold": 2.75}}}
    times = {name: [] for name in kinds}
    sides |= {name: lambda name=name: times[name].append(encode(**kinds[name])) for name in kinds}
    seconds, _ = race(sides)
    products = {name: round(value, 2) for name, value in seconds.items() if name not in kinds}
    print(f"{n_rows:,} x {width}: the product alone takes {products} s")
    for name, (own, per_row) in ((name, np.median(found, axis=0)) for name, found in times.items()):
        verdict(f"{name}, {per_row:.0f} a row, {own:.2f} s", 100 * min(products.values()) / own, 75, unit="%")


def peer(folder):
    """Both sides have the model loaded, and their first batch is timed too."""
    texts, tensors = [text for _, text in paragraphs(600)], random_dictionary(WIDTH)
    (folder / "texts.json").write_text(json.dumps(texts))
    (folder / "sae").mkdir()
    safetensors.numpy.save_file(
        {name: one.copy() for name, one in tensors.items()}, folder / "sae/sae_weights.safetensors"
    )
    config = {"architecture": "topk", "k": K, "d_in": WIDTH, "d_sae": N_FEATURES, "dtype": "float32", "device": "cpu"}
    config["metadata"] = {"sae_lens_version": "6.57.2", "hook_name": f"blocks.{LAYER}.hook_resid_post"}
    (folder / "sae/cfg.json").write_text(json.dumps(config))
    model, ours, theirs = actdb.load_model(MODEL, device="cpu"), [], []
    for i in range(3):
        db = actdb.open(folder / f"peer{i}")
        db.save_dictionary("sae", folder / "sae")
        started = time.perf_counter()
        summary = db.ingest(texts, model, sites="none", encode="sae", progress=False)
        top = db.select().top(20, of="sae").df()
        ours.append(time.perf_counter() - started)
        command = [sys.argv[1], "-m", "benchmarks.jobs.sae_lens_top", folder]
        theirs.append(float(subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.split()[-1]))
    found = np.zeros((20, N_FEATURES))
    found[top["rank"] - 1, top.feature] = top.value
    agreeing = np.isclose(found, np.load(folder / "best.npy"), rtol=1e-2).all(axis=0).mean()
    print(f"{summary.n_tokens:,} tokens: actdb {np.round(ours, 1)} s, SAELens {np.round(theirs, 1)} s")
    verdict(f"against SAELens, with {agreeing:.2%} of the lists alike", np.median(theirs) / np.median(ours), 1.5)


def lookups(folder, n_rows=2_100_000):
    """Narrow rows, since their width does not change what is stored."""
    db = actdb.open(folder / "lookups")
    random_rows(db, "base", n_rows, 32)
    db.save_dictionary("sae", random_dictionary(32), k=K)
    before = sum(path.stat().st_size for path in db.path.rglob("*") if path.is_file())
    db.encode(None, "sae", progress=False)
    n_bytes = sum(path.stat().st_size for path in db.path.rglob("*") if path.is_file()) - before
    ((n_active,),) = db.sql("SELECT n_active FROM feature_sets").fetchall()
    verdict(f"bytes for each of {n_active:,} non-zeros", n_bytes / n_active, 6, at_most=True, unit=" B")
    numbers = iter(range(100, 16_000, 1000))
    queries = {
        "one feature's top 20": "FROM features WHERE dictionary = 'sae' AND feature = {} ORDER BY value DESC LIMIT 20",
        "one prompt's features": "FROM features WHERE run = 'base' AND prompt_id = {}",
    }

    def ask(db, query):
        assert db.sql(query.format(next(numbers))).fetchall()

    for name, query in queries.items():
        fresh = actdb.open(db.path)
        seconds, _ = race({"first": lambda query=query, fresh=fresh: ask(fresh, query)}, 1)
        seconds |= race({"later": lambda query=query, fresh=fresh: ask(fresh, query)})[0]
        verdict(
            f"{name} ({seconds['first']:.2f} s with opening the store)", seconds["later"], 0.2, at_most=True, unit=" s"
        )
    seconds, _ = race({"all": lambda: len(db.select().top(20, of="sae"))}, 1)
    print(f"the top 20 of every feature: {seconds['all']:.1f} s")


def encode_and_rank(store, run, name):
    db = actdb.open(store, memory="3GB")
    db.encode(f"run = '{run}'", name, progress=False)
    assert len(db.select(f"run = '{run}'").top(20, of=name))


def memory(folder):
    db, peaks = actdb.open(folder / "memory"), {}
    jobs = {"1x": (200_000, 32, N_FEATURES), "10x": (2_000_000, 32, N_FEATURES), "wide": (8192, 768, 262_144)}
    for run, (n_rows, width, n_features) in jobs.items():
        random_rows(db, run, n_rows, width)
        db.save_dictionary(run, random_dictionary(width, n_features), k=K)
        seconds, peaks[run] = in_own_process("features", "encode_and_rank", db.path, run, run)
        print(f"{n_rows:,} x {width}, {n_features:,} features: {seconds:.0f} s, {peaks[run] / 1e9:.2f} GB")
    verdict("memory at 10x the rows", peaks["10x"] / peaks["1x"], 1.2, at_most=True)
    verdict("memory with 262,144 features", peaks["wide"] / 1e9, 3, at_most=True, unit=" GB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for part in sys.argv[2:] or ("ceiling", "peer", "lookups", "memory"):
            globals()[part](Path(scratch))
