"""It has no edits."""

import lmprobe
import pandas as pd
import torch
import transformers

from benchmarks.jobs import LAYER, LAYERS, MODEL, WIDTH
from benchmarks.jobs.shared import fit_probes, summarise


def extract(texts, **options):
    lmprobe.set_cache_backend("cache")
    local = {"backend": "local", "remote": False, "device": "cpu", "dtype": "float32"}
    return lmprobe.UnifiedCache(MODEL, compute_perplexity=False, **local, **options).get_activations(list(texts))


def probes(path):
    table = pd.read_csv(path)
    rows = extract(table.text, layers=list(LAYERS))[0].split(WIDTH, 1)
    return fit_probes(rows, table.label), lambda: rows[LAYER]


def topics(path):
    table, tokenizer = pd.read_csv(path), transformers.AutoTokenizer.from_pretrained(MODEL)
    ids = [torch.tensor(own) for own in tokenizer(list(table.text))["input_ids"]]
    rows = [row[real.bool()] for row, real in zip(*extract(table.text, layers=LAYER, cache_pooled=False), strict=True)]
    return summarise(rows, ids, table.topic, tokenizer), lambda: torch.cat(rows)
