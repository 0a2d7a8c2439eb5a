"""The logit lens, from stored rows."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from actdb._util.devices import choose_device
from actdb._util.errors import Error, listing
from actdb.analyses.options import LensOptions
from actdb.analyses.origin import TokenIds, checkpoint_of
from actdb.analyses.per_token import Line, Values, summarise, wanted
from actdb.analyses.slices import Slice, slices, tiles_of
from actdb.ingest.engines.hf.outputs.logits import Head, Logits
from actdb.ingest.engines.residual import BLOCK_SITES
from actdb.ingest.models.anatomy import Anatomy
from actdb.ingest.models.hooks import body_of
from actdb.ingest.models.in_memory import tokenizer_for
from actdb.ingest.models.model import Model
from actdb.ingest.plans.vocabulary import Vocabulary
from actdb.query.select.rowset import RowSet

_STREAM = (*BLOCK_SITES, "final_norm")


class _Lens:
    def __init__(self, checkpoint: Model, options: LensOptions) -> None:
        anatomy = Anatomy(checkpoint.skeleton(), checkpoint.text_config)
        self.device, self.width = choose_device(options.device), anatomy.width
        model = checkpoint.load_ends(anatomy.blocks).to(self.device)
        self.norm: Any = body_of(model).get_submodule(anatomy.tap("final_norm", 0).module) if options.norm else None
        self.head = Head(model, anatomy.output)
        self.vocabulary = Vocabulary(tokenizer_for(checkpoint, options.tokenizer).load())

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
        predicted = logits.start_copying()()
        has_next = tokens.places + 1 < tokens.stops
        values = {"_loss": -predicted.logprobs, "_accuracy": predicted.top == targets}
        known = {suffix: np.where(has_next, value.astype(float), np.nan) for suffix, value in values.items()}
        return Values(own.key, own.columns, known, self.vocabulary.describe(predicted.top)[0])


def lens(rows: RowSet, options: LensOptions) -> list[Line]:
    @lru_cache(1)
    def lens_of(name: str) -> _Lens:
        return _Lens(checkpoint_of(rows.snapshot.contents.run(name), options.model), options)

    def found() -> Iterator[Values]:
        for own in slices(rows, [], wanted(options)):
            reader = lens_of(own.key["run"])
            yield reader.read(own, TokenIds(rows.snapshot.store, own.source.values.run, *own.columns[:2]))

    return summarise(rows, found(), "lens", options)
