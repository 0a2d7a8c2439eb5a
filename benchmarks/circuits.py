"""Estimates by gradient and kept attention, on GPT-2.

python -m benchmarks.circuits PEERS_PYTHON [sweeps peer attention]
"""

import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import transformers

import actdb
from benchmarks.common import paragraphs, race, verdict
from benchmarks.jobs.head_gradients import GPT2

NAMES = [
    "Anna",
    "Ben",
    "Carl",
    "Diana",
    "Eric",
    "Grace",
    "Henry",
    "Julia",
    "Kate",
    "Leo",
    "Maria",
    "Paul",
    "Rose",
    "Tom",
]
FRAMES = [
    "When {} and {} reached the station, {} handed a ticket to",
    "After {} and {} had cleaned the kitchen, {} passed a towel to",
    "While {} and {} were waiting at the harbour, {} showed a map to",
    "Yesterday {} and {} met in the garden, and {} offered an apple to",
]


def indirect_objects(n):
    rng, prompts = random.Random(0), []
    for _ in range(n):
        answer, foil = rng.sample(NAMES, 2)
        text = rng.choice(FRAMES).format(*rng.sample([answer, foil], 2), foil)
        prompts.append({"text": text, "answer": f" {answer}", "foil": f" {foil}"})
    return prompts


def new_store(folder):
    return actdb.open(folder / f"store{time.time_ns()}")


def sweeps(folder):
    """Planning, the audit, the commits and the report's query all count."""
    model, prompts = actdb.load_model(GPT2, device="cpu"), indirect_objects(64)

    def sweep(prompts=prompts, **options):
        return new_store(folder).sweep(prompts, model, score="answer,foil", progress=False, **options).table

    sweep(layers=11)  # so that neither side pays for the self-check
    sweep(method="gradient")
    exact, measured = race({"exact": sweep}, 1)
    seconds, found = race(
        {over: lambda over=over: sweep(over=over, method="gradient") for over in ("heads", "neurons")}
    )
    changes, estimates = measured["exact"]["change"].to_numpy()[:144], found["heads"]["estimate"].to_numpy()
    n_shared = len({*np.argsort(-abs(changes))[:10]} & {*np.argsort(-abs(estimates))[:10]})
    print(f"{len(prompts)} prompts: {exact | seconds}")
    print(f"  correlation {np.corrcoef(changes, estimates)[0, 1]:.3f}; {n_shared} of the 10 largest are the same")
    verdict("144 heads by gradient, against the exact sweep", exact["exact"] / seconds["heads"], 12)
    verdict(f"{len(found['neurons']):,} neurons, against the heads", seconds["neurons"] / seconds["heads"], 2, True)


def peer(folder):
    (folder / "prompts.json").write_text(json.dumps(indirect_objects(256)))
    found = {"actdb": [], "transformer_lens": []}
    for _ in range(3):
        for side, python in zip(found, (sys.executable, sys.argv[1]), strict=True):
            command = [python, "-m", "benchmarks.jobs.head_gradients", side, folder]
            output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
            found[side].append(json.loads(output.splitlines()[-1]))
    ours, theirs = (np.median([run[:2] for run in runs], axis=0) for runs in found.values())
    error = np.abs(np.subtract(*(runs[0][2] for runs in found.values()))).max()
    for side, (seconds, peak) in zip(found, (ours, theirs), strict=True):
        print(f"256 prompts, {side}: {seconds:.1f} s, {peak / 1e9:.2f} GB")
    verdict(f"against TransformerLens, from which no head differs by over {error:.0e}", theirs[0] / ours[0], 2)
    verdict("of its memory", ours[1] / theirs[1], 0.5, at_most=True)


def attention(folder):
    model, texts, stores = actdb.load_model(GPT2, device="cpu"), [text for _, text in paragraphs(80)], {}

    def ingest(attention, texts=texts):
        stores[attention] = new_store(folder)
        return stores[attention].ingest(texts, model, attention=attention, progress=False)

    ingest(8, texts[:20])
    seconds, found = race({k: lambda k=k: ingest(k) for k in (None, 8)})
    ((n_weights,),) = stores[8].sql("SELECT count(*) FROM attention").fetchall()
    n_bytes = sum(path.stat().st_size for path in stores[8].path.glob("runs/*/tables/attention/*"))
    foreseen = found[8].n_bytes - found[None].n_bytes
    print(f"{found[8].n_tokens:,} tokens: {seconds}")
    print(f"  {n_bytes / n_weights:.1f} bytes a weight, of {foreseen / n_weights:.1f} foreseen")
    verdict("attention=8 on every layer, against none", seconds[8] / seconds[None], 1.5, at_most=True)


if __name__ == "__main__":
    transformers.utils.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as name:
        for part in sys.argv[2:] or ("sweeps", "peer", "attention"):
            globals()[part](Path(name))
