"""For benchmarks.features: from texts to the top 20 of every feature, with SAELens. It runs in the peers' Python."""

import json
import sys
import time
from pathlib import Path

import numpy as np
import torch
from sae_lens import SAE

from benchmarks.jobs import LAYER
from benchmarks.jobs.with_transformer_lens import load

folder = Path(sys.argv[1])
texts, model, name = json.loads((folder / "texts.json").read_text()), load(), f"blocks.{LAYER}.hook_out"
sae = SAE.load_from_disk(folder / "sae")
started = time.perf_counter()
ids = [model.to_tokens(text, prepend_bos=False)[0] for text in texts]
order = sorted(range(len(ids)), key=lambda i: len(ids[i]))  # so that there is little padding
best, places = torch.zeros(20, sae.cfg.d_sae), torch.zeros(20, sae.cfg.d_sae, dtype=torch.long)
for start in range(0, len(order), 16):
    own = torch.tensor(order[start : start + 16])
    batch = torch.nn.utils.rnn.pad_sequence([ids[i] for i in own], batch_first=True)
    is_real = torch.arange(batch.shape[1]) < torch.tensor([len(ids[i]) for i in own])[:, None]
    _, cache = model.run_with_cache(batch, names_filter=name, stop_at_layer=LAYER + 1)
    values, rows = sae.encode(cache[name][is_real]).topk(20, dim=0)
    keys = (own[:, None] * 4096 + torch.arange(batch.shape[1]))[is_real]
    best, kept = torch.cat([best, values]).topk(20, dim=0)
    places = torch.cat([places, keys[rows]]).gather(0, kept)
print(time.perf_counter() - started)
np.save(folder / "best.npy", best.numpy())
