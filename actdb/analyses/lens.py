"""The logit lens, from stored rows."""

import copy
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from actdb.analyses.options import LensOptions
from actdb.analyses.origin import TokenIds, checkpoint_of
from actdb.analyses.per_token import Line, Values, summarise, wanted
from actdb.analyses.slices import Slice, slices, tiles_of
from actdb.ingest.anatomy import Anatomy
from actdb.ingest.checkpoint import Checkpoint
from actdb.ingest.logits import Head, Logits
from actdb.ingest.selfcheck import BLOCK_SITES
from actdb.ingest.tokenizer import tokenizer_of
from actdb.ingest.vocabulary import Vocabulary
from actdb.query.rowset import RowSet
from actdb.store.devices import choose_device
from actdb.store.errors import Error, listing

_STREAM = (*BLOCK_SITES, "final_norm")


class _Lens:
    """The model is loaded with no blocks, so that transformers itself finds and ties the weights that are left."""

    def __init__(self, checkpoint: Checkpoint, options: LensOptions) -> None:
        anatomy = Anatomy(checkpoint.skeleton(), checkpoint.text_config)
        if checkpoint.adapter and any(f".{anatomy.blocks}." not in name for name in checkpoint.adapter.weight_names()):
            raise Error(f"Adapter {checkpoint.name} may change the head or the norm. Merge it, and ingest that.")
        config = copy.deepcopy(checkpoint.config)
        config.get_text_config().num_hidden_layers = 0
        if getattr(config.get_text_config(), "layer_types", None):
            config.get_text_config().layer_types = []
        self.device, self.width = choose_device(options.device), anatomy.width
        model = checkpoint.load(torch.float32, True, config=config).to(self.device)
        self.norm: Any = model.base_model.get_submodule(anatomy.tap("final_norm", 0).module) if options.norm else None
        self.head = Head(model, anatomy.output)
        self.vocabulary = Vocabulary(tokenizer_of(checkpoint, options.tokenizer))

    @torch.inference_mode()
    def read(self, own: Slice, tokens: TokenIds) -> Values:
        if own.key["site"] not in _STREAM or own.source.values.spec.width != self.width:
            raise Error(f"The head cannot read {own.source}. Select one of the sites {listing(_STREAM)}.")
        targets = np.append(tokens.ids, 0)[tokens.places + 1]
        logits, start = Logits(self.head, tokens.places, targets, described=True), 0
        for tile in tiles_of(own.handles, self.device):
            states = self.norm(tile) if self.norm and own.key["site"] != "final_norm" else tile
            nodes = np.arange(len(tile))
            logits.collector(nodes, start + nodes, self.device)(self.head.tap, states)
            start += len(tile)
        has_next = tokens.places + 1 < tokens.stops
        values = {"_loss": -logits.logprobs, "_accuracy": logits.top == targets}
        known = {suffix: np.where(has_next, value.astype(float), np.nan) for suffix, value in values.items()}
        return Values(own.key, own.columns, known, self.vocabulary.describe(logits.top)[0])


def lens(rows: RowSet, options: LensOptions) -> list[Line]:
    @lru_cache(1)
    def lens_of(name: str) -> _Lens:
        return _Lens(checkpoint_of(rows.snapshot.contents.run(name), options.model), options)

    def found() -> Iterator[Values]:
        for own in slices(rows, [], wanted(options)):
            reader = lens_of(own.key["run"])
            yield reader.read(own, TokenIds(rows.snapshot.store, own.source.values.run, *own.columns[:2]))

    return summarise(rows, found(), "lens", options)
