"""The model and the tokens that a run's rows came from."""

import os
from typing import Any

import numpy as np

from actdb.ingest.checkpoint import Checkpoint, timeline
from actdb.store.encodings import NDArray
from actdb.store.errors import Error
from actdb.store.index import read_prompts
from actdb.store.records import Run
from actdb.store.store import Store


def checkpoint_of(run: Run, model: str | os.PathLike[str] | None) -> Checkpoint:
    """Of a Trainer's folder, the checkpoint that has the run's weights."""
    if "weights" not in run.recipe or run.recipe.get("tokens") in ("mean", "max"):
        raise Error(f"The rows of run {run.name!r} are not tokens of a known model. Use an ingested run, not pooled.")
    try:
        found = [Checkpoint.find(one) for one in timeline(model or run.checkpoint, wants_one=False)]
    except Error as error:
        raise Error(f"Cannot find the model of run {run.name!r}. Name its folder with --model. {error}") from None
    for checkpoint in sorted(found, key=lambda checkpoint: checkpoint.name != run.checkpoint):
        if (checkpoint.fingerprint(), checkpoint.config_hash()) == (run.recipe["weights"], run.recipe.get("config")):
            return checkpoint
    raise Error(f"{model or run.checkpoint} is not the model that made run {run.name!r}. Name that with --model.")


class TokenIds:
    """The token ids of some rows' prompts, end to end, and where each row's prompt and own token lie in them."""

    def __init__(self, store: Store, run: Run, prompts: Any, positions: Any) -> None:
        tokens = read_prompts(store.root / f"plans/{run.plan}/tokens.parquet", prompts.to_numpy(), ["token_id"])
        owners = tokens["prompt_id"].to_numpy()
        self.ids: NDArray = tokens["token_id"].to_numpy().astype(np.int64)
        self.starts: NDArray = owners.searchsorted(prompts.to_numpy())
        self.stops: NDArray = owners.searchsorted(prompts.to_numpy(), "right")
        self.places: NDArray = self.starts + positions.to_numpy()
