"""The model and the tokens that a run's rows came from."""

import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from actdb._util.arrays import NDArray
from actdb._util.errors import Error
from actdb._util.spelling import option
from actdb.ingest.loaded import is_in_memory
from actdb.ingest.models.anatomy import NAMED_SITES
from actdb.ingest.models.checkpoint import Checkpoint, names_a_trainers_step, timeline
from actdb.ingest.models.hub import local_folder
from actdb.ingest.models.in_memory import in_memory
from actdb.ingest.models.known_folders import recall_folders
from actdb.ingest.models.model import Model
from actdb.store.format.index import read_prompts
from actdb.store.format.records import Run
from actdb.store.store import Store


def checkpoint_of(run: Run, model: Any) -> Model:
    """The model that made a run, checked by its weights. A Trainer's folder is searched for the right checkpoint."""
    if "weights" not in run.recipe or run.recipe.get("tokens") in ("mean", "max"):
        raise Error(f"The rows of run {run.name!r} are not tokens of a known model. Use an ingested run, not pooled.")
    # A fingerprint reads all the weights, so the checkpoint of the recorded name is tried first.
    given = [] if model is None else sorted(given_models(model), key=lambda one: one.name != run.checkpoint)
    for checkpoint in given or recorded_models([run]):
        if has_made(checkpoint, run):
            return checkpoint
    if not given:
        raise Error(f"Cannot find the model of run {run.name!r}. Name its folder with {option('model')}.")
    name = f"This {given[0].name}" if is_in_memory(model) else model
    raise Error(f"{name} is not the model that made run {run.name!r}. Name that with {option('model')}.")


def has_made(model: Model, run: Run) -> bool:
    # The config comes first, since a fingerprint may have to fetch the weights.
    return model.config_hash() == run.recipe.get("config") and model.fingerprint() == run.recipe.get("weights")


def has_late_edit(run: Run) -> bool:
    """An edit of the final norm, or of a module that we do not know, may come after the last block."""
    return not {edit.get("site") for edit in run.recipe.get("edits", [])} <= set(NAMED_SITES) - {"final_norm"}


def given_models(source: Any) -> list[Model]:
    """A model in memory, or the checkpoints of a name or folder."""
    if is_in_memory(source):
        return [in_memory(source)]
    if not isinstance(source, str | os.PathLike):
        raise Error(f"model cannot be {source!r:.60}. Give a hub name, a folder or a loaded model.")
    return [Checkpoint.find(one, weights=False) for one in timeline(source, wants_one=False)]


def recorded_models(runs: list[Run]) -> Iterator[Model]:
    """The models in the folders that these runs were made from, then those of their names, as far as they exist."""
    sources = [folders for run in runs for folders in recall_folders(str(run.recipe.get("weights")))]
    for name in (run.checkpoint for run in runs):
        if local_folder(name) or not names_a_trainers_step(name):
            sources.append((name, None))
    for source, base in dict.fromkeys(sources):
        try:
            found = Checkpoint.find(source, base, weights=False)
        except Error:
            continue
        yield found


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
