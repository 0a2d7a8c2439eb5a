"""A model's final norm and head, loaded without its blocks, and the search for those of a run."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cache, cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from actdb._util.arrays import NDArray
from actdb._util.devices import choose_device, send
from actdb._util.errors import Error
from actdb._util.spelling import option
from actdb.analyses.options import HeadOptions
from actdb.analyses.origin import given_models, has_made, recorded_models
from actdb.ingest.engines.outputs.logits import Head
from actdb.ingest.engines.residual import BLOCK_SITES
from actdb.ingest.models.anatomy import Anatomy
from actdb.ingest.models.head_hash import hash_head
from actdb.ingest.models.hooks import body_of, hooked
from actdb.ingest.models.in_memory import tokenizer_for
from actdb.ingest.models.model import Model
from actdb.ingest.parsing import as_list
from actdb.ingest.plans.vocabulary import Vocabulary
from actdb.store.format.encodings import DISK_TYPES
from actdb.store.format.records import Run

RESIDUAL_SITES = (*BLOCK_SITES, "resid_mid", "final_norm")  # those that lie in the space that the head reads


class Ends:
    def __init__(self, checkpoint: Model, device: str, tokenizer: Any, *, norm: bool = True) -> None:
        """Without `norm`, rows go to the head as they are, and the model need have no final norm."""
        anatomy = Anatomy(checkpoint.skeleton(), checkpoint.text_config)
        self.device = choose_device(device)
        self.width, self.n_layers = anatomy.width, anatomy.n_layers
        self._checkpoint, self._tokenizer = checkpoint, tokenizer
        model = checkpoint.load_ends(anatomy.blocks)
        if model.get_output_embeddings() is None:
            raise Error(f"{checkpoint.name} has no LM head to read rows through. Use a language model.")
        model = model.to(self.device)
        self.head_hash = cache(partial(hash_head, model, anatomy))  # given a dtype
        self.n_tokens: int = checkpoint.text_config.vocab_size
        self.head = Head(model, anatomy.output)
        self._norm: Any = body_of(model).get_submodule(anatomy.tap("final_norm", 0).module) if norm else None
        self.norm_feeds_head = norm and norm_feeds_head(model, anatomy, self.device)

    @cached_property
    def tokenizer(self) -> Any:
        return tokenizer_for(self._checkpoint, self._tokenizer).load()

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.tokenizer)

    def states(self, rows: Tensor, site: str) -> Tensor:
        """What the head is given for some rows of a site."""
        return self._norm(rows) if self._norm and site != "final_norm" else rows

    @torch.inference_mode()
    def top_tokens(self, vector: NDArray, k: int, site: str = "resid_post") -> pa.Table:
        rows = torch.as_tensor(vector[None], dtype=torch.float32, device=self.device)
        logits = self.head.logits(self.states(rows, site))[0].cpu().numpy()
        ids = np.argsort(-logits, kind="stable")[:k].astype(np.int32)
        ranks = np.arange(1, len(ids) + 1, dtype=np.int32)
        tokens = self.vocabulary.describe(ids)[0]
        return pa.table({"rank": ranks, "token_id": ids, "token": tokens, "logit": logits[ids]})


@torch.inference_mode()
def norm_feeds_head(model: Any, anatomy: Anatomy, device: torch.device) -> bool:
    """Some families project or scale the states after their final norm."""
    normed: list[Tensor] = []
    given: list[Tensor] = []
    body = body_of(model)
    with hooked(body, anatomy.tap("final_norm", 0), normed.append), hooked(body, anatomy.output, given.append):
        model(input_ids=send(np.array([[5, 6]]), device), use_cache=False)
    return len(normed) == 1 and torch.equal(normed[0].flatten(), given[0].flatten())


class EndsFinder:
    """Finds the ends of a run's model: among the models given, where the run was made from, or under its name.

    A model that was ingested from memory may never have been saved. Any model with the same ends then serves, as
    the base does for every step of a LoRA training.
    """

    def __init__(self, runs: list[Run], options: HeadOptions, *, norm: bool = True) -> None:
        """`runs` are all those of the store."""
        self._runs, self._options, self._norm = runs, options, norm
        self._given = [model for source in as_list(options.model) for model in given_models(source)]
        self._head_hashes: dict[object, str | None] = {}  # of the models whose ends have been loaded
        self._last: tuple[object, Ends] | None = None

    def find(self, run: Run) -> Ends | None:
        if _dtype(run) not in DISK_TYPES:
            return None
        if self._last and run.head and self._last[1].head_hash(_dtype(run)) == run.head:
            return self._last[1]
        for model in self._candidates(run):
            with suppress(Error):  # a folder may be half deleted, or hold a model of another kind by now
                if self._serves(model, run):
                    break
        else:
            return None
        return self._load(model)

    def require(self, run: Run) -> Ends:
        if "weights" not in run.recipe:
            raise Error(f"Run {run.name!r} was not made by a model, so it has no head. Name one that was ingested.")
        if ends := self.find(run):
            return ends
        raise Error(f"Cannot find the head of run {run.name!r}. Name the model that made it with {option('model')}.")

    def _candidates(self, run: Run) -> Iterator[Model]:
        yield from sorted(self._given, key=lambda model: model.name != run.checkpoint)
        alike = [other for other in self._runs if run.head and other.head == run.head and other != run]
        yield from recorded_models([run, *alike])

    def _serves(self, model: Model, run: Run) -> bool:
        if not run.head:
            return has_made(model, run)
        key = _key(model), _dtype(run)
        if key not in self._head_hashes:
            self._head_hashes[key] = None  # so that one which fails to load is not tried again
            self._head_hashes[key] = self._load(model).head_hash(_dtype(run))
        return self._head_hashes[key] == run.head

    def _load(self, model: Model) -> Ends:
        if not self._last or self._last[0] != _key(model):
            self._last = None  # so that its memory is free first
            self._last = _key(model), Ends(model, self._options.device, self._options.tokenizer, norm=self._norm)
        return self._last[1]


def _dtype(run: Run) -> str:
    return str(run.recipe.get("dtype"))


def _key(model: Model) -> object:
    return model.fingerprint(), model.config_hash()
