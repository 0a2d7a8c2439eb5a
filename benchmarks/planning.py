"""Planning against the bare tokenizer: python -m benchmarks.planning [--size N] [--rounds N] [WORKLOAD ...]

Planning goes from a list of prompts to finished Parquet files. The bare side only tokenises, in one batched call.
"""

import argparse
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import transformers

from actdb.ingest.options import IngestOptions
from actdb.ingest.plans.batches import PlanSettings
from actdb.ingest.plans.plan import stage_plan
from actdb.ingest.plans.row_selection import RowSelection
from actdb.ingest.prompts.dataset import stage_prompts
from benchmarks.common import race, verdict
from benchmarks.workloads import TEXT_MODEL, WORKLOADS, model_for, short, texts_of


def plan(prompts, tokenizer, tokens):
    options = IngestOptions(model="unused", tokens=tokens)
    planning = PlanSettings.of(options, RowSelection.of(options), 8192, 1 << 16)
    with tempfile.TemporaryDirectory() as folder:
        stage_prompts(prompts, options.reading, (), Path(folder), lambda: tokenizer)
        return stage_plan(Path(folder), tokenizer, planning).n_tokens


def bare(prompts, tokenizer):
    is_chat = isinstance(prompts, dict)
    return sum(map(len, tokenizer(texts_of(prompts, tokenizer), add_special_tokens=not is_chat)["input_ids"]))


def compare(name, n_tokens, tokens, rounds):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_for(name))
    prompts = WORKLOADS[name](tokenizer, n_tokens)

    def timed(work, *args):
        started, own = time.process_time(), time.thread_time()
        count = work(prompts, tokenizer, *args)
        return SimpleNamespace(n_tokens=count, cpu=time.process_time() - started, own=time.thread_time() - own)

    sides = {"tokenizer": lambda: timed(bare), "planning": lambda: timed(plan, tokens)}
    race(sides, 1)  # fills the tokenizer's cache of words, for both
    seconds, results = race(sides, rounds)
    assert results["tokenizer"].n_tokens == results["planning"].n_tokens
    print(f"{name}: {results['planning'].n_tokens:,} tokens")
    for side, found in results.items():
        print(
            f"  {side}: {found.n_tokens / seconds[side]:,.0f} tokens/s; in the last round, "
            f"{found.cpu:.2f} s of CPU, {found.own:.2f} s of it on the calling thread"
        )
    verdict("planning over the bare tokenizer", seconds["planning"] / seconds["tokenizer"], 1.2, at_most=True)


def fixed_cost(tokens):
    tokenizer = transformers.AutoTokenizer.from_pretrained(TEXT_MODEL)
    prompts = short(tokenizer, 1200)
    seconds, _ = race(
        {"planning": lambda: plan(prompts, tokenizer, tokens), "bare": lambda: bare(prompts, tokenizer)}, 31
    )
    print(f"100 short prompts: {1e3 * seconds['planning']:.1f} ms to plan, {1e3 * seconds['bare']:.1f} ms to tokenise")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--size", type=int, default=2_000_000, help="tokens in each workload, roughly")
    parser.add_argument("--tokens", default="all", help="as for ingest; all gives the most rows to write")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    for workload in arguments.workloads:
        compare(workload, arguments.size, arguments.tokens, arguments.rounds)
    fixed_cost(arguments.tokens)
