"""Stores of random rows, with the same rows as a data frame for plain NumPy to check against."""

import numpy as np
import pandas as pd
import pytest
import torch

from actdb.ingest.external import given_runs
from actdb.store.format import records
from tests.support.models import assert_rows


def add_run(db, run, vectors, metadata=None, **options):
    """Import in many small parts and chunks, so that reads cross their edges."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(given_runs, "_PART_BYTES", 24_000)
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


def assert_same_store(found, expected, tolerance=1e-4):
    """Every view and every row. Floats may differ as batches round."""
    views = [
        "* EXCLUDE (path) FROM runs",
        "* FROM activations",
        *(f"* FROM {view}" for view in ("prompts", "tokens", "vectors", "sweeps", "generations")),
    ]
    for query in [*views, "* EXCLUDE (logprob), logprob FROM scores", "act, norm(act) FROM activations"]:
        ours, theirs = (db.sql(f"SELECT {query} ORDER BY ALL").df() for db in (found, expected))
        pd.testing.assert_frame_equal(
            ours, theirs, check_exact=not tolerance, **{"rtol": tolerance} if tolerance else {}
        )
    for run, site in expected.sql("SELECT DISTINCT run, site FROM activations").fetchall():
        assert_rows(*(db.select(f"run = '{run}' AND site = '{site}'").numpy() for db in (found, expected)), tolerance)
    assert found.verify() == []
