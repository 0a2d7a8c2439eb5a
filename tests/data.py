"""Stores of random rows, with the same rows as a data frame for plain NumPy to check against."""

import numpy as np
import pandas as pd
import pytest
import torch

from actdb.ingest import imports
from actdb.store import records


def add_run(db, run, vectors, metadata=None, **options):
    """Import in many small parts and chunks, so that reads cross their edges."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(imports, "_PART_BYTES", 24_000)
        patch.setattr(records, "_CHUNK_BYTES", 4000)
        db.import_activations(vectors, metadata, run=run, **options)


def random_store(db, width=12):
    """Runs named for their types, each with layers 0 and 1 of 100 prompts of 6 tokens."""
    random = np.random.default_rng(0)
    prompts = np.repeat(np.arange(100), 6)
    metadata = pd.DataFrame({"prompt_id": prompts, "pos": np.tile(np.arange(6), 100), "label": prompts % 3})
    metadata["topic"] = [[None, "x", "y", "z"][i % 4] for i in prompts]
    metadata["mark"] = random.integers(4, size=600)
    frames, vectors = [], []
    for run in ("bfloat16", "float16", "float32"):
        layers = {n: torch.tensor(random.normal(1, 1, (600, width))).to(getattr(torch, run)) for n in (0, 1)}
        add_run(db, run, layers, metadata)
        frames += [metadata.assign(run=run, layer=layer, row=np.arange(600)) for layer in layers]
        vectors += [values.double().numpy() for values in layers.values()]
    return pd.concat(frames, ignore_index=True), np.vstack(vectors)
