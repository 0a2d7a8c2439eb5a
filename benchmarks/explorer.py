"""The explorer on 10M rows, timed in a browser until nothing on the page is still being made.

python -m benchmarks.explorer [FOLDER]    # a folder keeps the store for the next time
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import actdb
from benchmarks.common import paragraphs, verdict
from tests.support.browser import browser, exploring, settle

N_PROMPTS = 150_000
SLOW = [
    "unit?by=vector:v",
    "prompt?id=70000&pos=5",
    "map?color=topic",
    "prompts?text=garbage",
    "prompts?where=dot(act,'v')>0",
]


def build(path):
    """Real text and tokens. The rows are pythia-14m's embeddings, which are quick to make."""
    db, pairs = actdb.open(path), paragraphs(600)
    prompts = ({"text": f"{i}. {pairs[i % 600][1]}", "topic": pairs[i % 600][0]} for i in range(N_PROMPTS))
    print(db.ingest(prompts, "EleutherAI/pythia-14m", sites="resid_pre", layers=0, store_dtype="float16"))
    db.save_vector("v", np.random.default_rng(0).normal(size=128))


def seconds_for(page, address):
    started = time.perf_counter()
    page.goto(address)
    settle(page, seconds=600)
    assert not page.locator(".failure, .notice").all_inner_texts()
    return time.perf_counter() - started


def main(path):
    build(path)
    with browser() as chromium:
        page = chromium.new_page()
        started = time.perf_counter()
        with exploring(path) as (root, token):
            seconds_for(page, f"{root}?token={token}")
            verdict("from the command to the first screen", time.perf_counter() - started, 2, at_most=True, unit=" s")
            ids = np.random.default_rng(0).integers(N_PROMPTS, size=10)
            found = [seconds_for(page, f"{root}prompt?id={i}&by=vector:v") for i in ids]
            verdict("the first prompt, coloured by a vector", found[0], 0.5, at_most=True, unit=" s")
            verdict("the slowest of nine more", max(found[1:]), 0.5, at_most=True, unit=" s")
            for address in SLOW:
                print(f"{address}: {seconds_for(page, root + address):.1f} s")
            other = chromium.new_page()
            other.goto(f"{root}{SLOW[1]}&token={token}")
            beside = [seconds_for(page, f"{root}prompt?id={i}&by=vector:v") for i in ids[:3]]
            assert other.locator("[data-job]").count()
            print(f"a prompt, while another page looks for nearest rows: {max(beside):.2f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(sys.argv[1] if sys.argv[1:] else name) / "store")
