"""What ingest costs beyond its passes: python -m benchmarks.overheads [small] [audit]"""

import sys
import tempfile
import time
from unittest import mock

import torch
import transformers

import actdb
from actdb.ingest.engines.hf.checks.audit import Auditor
from benchmarks.common import race, verdict
from benchmarks.workloads import TEXT_MODEL, WORKLOADS, model_for, texts_of

SMALL_TOKENS = 512


def small():
    """A further ingest with a loaded model, against tokenising and one padded pass that stores nothing."""
    for workload, make in WORKLOADS.items():
        with tempfile.TemporaryDirectory() as folder:
            _small(workload, make, actdb.open(folder))


def _small(workload, make, db):
    name = model_for(workload)
    loaded, tokenizer = actdb.load_model(name, device="cpu"), transformers.AutoTokenizer.from_pretrained(name)
    bare_model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32).eval()
    tokenizer.pad_token = tokenizer.eos_token
    prompts = make(tokenizer, SMALL_TOKENS)

    @torch.inference_mode()
    def bare():
        batch = tokenizer(texts_of(prompts, tokenizer), padding=True, return_tensors="pt")
        bare_model(**batch, use_cache=False, output_hidden_states=True)

    def ours():
        return db.ingest(prompts, loaded, tokens="last", progress=False).n_tokens

    def forget():
        """So that the prompts are planned and written again."""
        for (run,) in db.sql("SELECT run FROM runs").fetchall():
            db.remove(run)

    sides = {"bare": bare, "actdb": ours}
    race(sides, 1)
    seconds, results = race(sides, 15, forget)
    print(f"{workload}: {results['actdb']} tokens, {1e3 * seconds['actdb']:.0f} and {1e3 * seconds['bare']:.0f} ms")
    verdict("over the bare pass", seconds["actdb"] / seconds["bare"], 1.5, at_most=True)


def audit():
    """Its share of a job of about a minute."""
    model = actdb.load_model(TEXT_MODEL, device="cpu")
    prompts = WORKLOADS["paragraphs"](transformers.AutoTokenizer.from_pretrained(TEXT_MODEL), 250_000)
    spent, real = [], Auditor.judge

    def judge(*args):
        started = time.perf_counter()
        found = real(*args)
        spent.append(time.perf_counter() - started)
        return found

    with tempfile.TemporaryDirectory() as folder, mock.patch.object(Auditor, "judge", judge):
        started = time.perf_counter()
        actdb.open(folder).ingest(prompts, model, tokens="last", progress=False)
        whole = time.perf_counter() - started
    print(f"{len(spent)} audits took {sum(spent):.2f} s of {whole:.0f} s")
    verdict("the audits' share", 100 * sum(spent) / whole, 2, at_most=True, unit="%")


if __name__ == "__main__":
    transformers.utils.logging.disable_progress_bar()
    transformers.utils.logging.set_verbosity_error()
    for part in sys.argv[1:] or ["small", "audit"]:
        {"small": small, "audit": audit}[part]()
