"""The model and the tokens that a run's rows came from."""

import os
from typing import Any

import numpy as np

from actdb._util.arrays import NDArray
from actdb._util.errors import Error
from actdb._util.spelling import option
from actdb.ingest.loaded import is_in_memory
from actdb.ingest.models.checkpoint import Checkpoint, timeline
from actdb.ingest.models.in_memory import in_memory
from actdb.ingest.models.model import Model
from actdb.store.format.index import read_prompts
from actdb.store.format.records import Run
from actdb.store.store import Store


def checkpoint_of(run: Run, model: Any) -> Model:
    """The model that made a run, checked by its weights. A Trainer's folder is searched for the right checkpoint."""
    if "weights" not in run.recipe or run.recipe.get("tokens") in ("mean", "max"):
        raise Error(f"The rows of run {run.name!r} are not tokens of a known model. Use an ingested run, not pooled.")
    if not (model is None or isinstance(model, str | os.PathLike) or is_in_memory(model)):
        raise Error(f"model cannot be {model!r:.60}. Give a hub name, a folder or a loaded model.")
    found: list[Model] = [in_memory(model)] if is_in_memory(model) else _saved(run, model or run.checkpoint)
    # A fingerprint reads all the weights, so the checkpoint of the recorded name is tried first.
    for checkpoint in sorted(found, key=lambda checkpoint: checkpoint.name != run.checkpoint):
        if (checkpoint.fingerprint(), checkpoint.config_hash()) == (run.recipe["weights"], run.recipe.get("config")):
            return checkpoint
    name = f"This {found[0].name}" if is_in_memory(model) else model or run.checkpoint
    raise Error(f"{name} is not the model that made run {run.name!r}. Name that with {option('model')}.")


def _saved(run: Run, source: Any) -> list[Model]:
    try:
        return [Checkpoint.find(one) for one in timeline(source, wants_one=False)]
    except Error as error:
        raise Error(
            f"Cannot find the model of run {run.name!r}. Name its folder with {option('model')}. {error}"
        ) from None


class TokenIds:
    """The token ids of some rows' prompts, end to end.

    For each row, its prompt is `ids[start:stop]`, and its own token is `ids[place]`.
    """

    def __init__(self, store: Store, run: Run, prompts: Any, positions: Any) -> None:
        tokens = read_prompts(store.root / f"plans/{run.plan}/tokens.parquet", prompts.to_numpy(), ["token_id"])
        owners = tokens["prompt_id"].to_numpy()
        self.ids: NDArray = tokens["token_id"].to_numpy().astype(np.int64)
        self.starts: NDArray = owners.searchsorted(prompts.to_numpy())
        self.stops: NDArray = owners.searchsorted(prompts.to_numpy(), "right")
        self.places: NDArray = self.starts + positions.to_numpy()
