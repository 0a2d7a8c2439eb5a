"""Sweeps and comparisons.

python -m benchmarks.sweep
"""

import shutil
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers

import actdb
from benchmarks.common import race, statements, unrelated, verdict

PYTHIA, LAYERS, HEADS, SIZE = "EleutherAI/pythia-70m", 6, 8, 64
ANSWERS = {"answer": " true", "foil": " false"}
PLACES = [(layer, head) for layer in range(LAYERS) for head in range(HEADS)]


def plain(model, **options):
    """Each loop is a function of token ids and a head, that gives the last position's logits."""

    def logits(ids, layer, head):
        def zero(module, args):
            args[0][..., head * SIZE : (head + 1) * SIZE] = 0

        with model.gpt_neox.layers[layer].attention.dense.register_forward_pre_hook(zero):
            return model(ids, use_cache=False, **options).logits[:, -1]

    return logits


@torch.no_grad()
def sweeps(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(PYTHIA, dtype=torch.float32).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(PYTHIA)
    loaded = actdb.load_model(PYTHIA, device="cpu")
    (answer,), (foil,) = tokenizer(list(ANSWERS.values()))["input_ids"]
    loops = {"transformers": plain(model), "transformers, last logits only": plain(model, logits_to_keep=1)}

    def loop(logits, ids):
        found = (logits(ids, *place) for place in PLACES)
        return np.array([float((values[:, answer] - values[:, foil]).mean()) for values in found])

    def ours(texts):
        """Planning, the audit, the commits and the report's query all count."""
        shutil.rmtree(folder / "store", ignore_errors=True)
        prompts = [{"text": text, **ANSWERS} for text in texts]
        report = actdb.open(folder / "store").sweep(prompts, loaded, score=list(ANSWERS), progress=False)
        return report.table["after"].to_numpy()[: len(PLACES)]

    ours(["A start"])
    jobs = {
        "behind one instruction": (statements(tokenizer, 32), 3),
        "that share nothing": (unrelated(tokenizer, 32, 14), 1.7),
    }
    for title, (texts, target) in jobs.items():
        ids = torch.tensor(tokenizer(texts)["input_ids"])
        sides = {name: lambda logits=logits, ids=ids: loop(logits, ids) for name, logits in loops.items()}
        seconds, results = race({name: sides.pop(name) for name in list(sides) if "only" not in name}, 1)
        more = race(sides | {"actdb": lambda texts=texts: ours(texts)})
        seconds, results = seconds | more[0], results | more[1]
        print(f"\nEvery head, on {len(texts)} prompts of {ids.shape[1]} tokens {title}")
        for name, value in seconds.items():
            error = np.abs(results[name] - results["transformers"]).max()
            print(f"  {name:32} {value:6.1f} s   worst head against transformers {error:.1e}")
        own, trimmed = seconds.pop("actdb"), seconds.pop("transformers, last logits only")
        verdict("against the fastest full pass", min(seconds.values()) / own, target)
        verdict("against the pass with last logits only", trimmed / own, target)


def comparison(folder):
    db, rows = actdb.open(folder / "pair"), torch.randn(1_000_000, 512)
    metadata = {"prompt_id": np.arange(len(rows)) // 50, "text": (np.arange(len(rows)) // 50).astype(str)}
    db.import_activations(rows.half(), metadata, run="base")
    db.import_activations(rows.add_(torch.randn_like(rows), alpha=0.1).half(), metadata, run="tuned")
    db.save_vector("v", np.ones(512))
    sides = {
        "a dot product over both, in SQL": lambda: db.sql("SELECT max(dot(act, 'v')) FROM activations").fetchall(),
        "the mean of each, by moments": lambda: list(db.select().moments(by="run")),
        "compare": lambda: db.compare("base", "tuned"),
        "compare, without CKA": lambda: db.compare("base", "tuned", cka_rows=0),
    }
    seconds, _ = race(sides, 5)
    print("\nTwo runs of 1M x 512 in float16, warm")
    for name, value in seconds.items():
        print(f"  {name:32} {value:6.2f} s")
    verdict("of the faster scan's rate", 100 * min(list(seconds.values())[:2]) / seconds["compare"], 100, unit="%")


if __name__ == "__main__":
    transformers.utils.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as name:
        comparison(Path(name))
        sweeps(Path(name))
