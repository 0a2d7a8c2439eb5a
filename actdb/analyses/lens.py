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
from actdb.analyses.per_token import TokenValues, summarise, token_columns
from actdb.analyses.slices import Slice, slices, tiles_of
from actdb.ingest.engines.hf.outputs.logits import Head, Logits
from actdb.ingest.engines.residual import BLOCK_SITES
from actdb.ingest.models.anatomy import Anatomy
from actdb.ingest.models.hooks import body_of
from actdb.ingest.models.in_memory import tokenizer_for
from actdb.ingest.models.model import Model
from actdb.ingest.plans.vocabulary import Vocabulary
from actdb.probes.tables import Line
from actdb.query.select.rowset import RowSet

_RESIDUAL_SITES = (*BLOCK_SITES, "final_norm")


class _Lens:
    """A model's final norm and head, loaded without its blocks."""

    def __init__(self, checkpoint: Model, options: LensOptions) -> None:
        anatomy = Anatomy(checkpoint.skeleton(), checkpoint.text_config)
        self.device = choose_device(options.device)
        self.width = anatomy.width
        model = checkpoint.load_ends(anatomy.blocks).to(self.device)
        if model.get_output_embeddings() is None:
            raise Error(f"{checkpoint.name} has no LM head, which the lens reads rows through. Use a language model.")
        self.norm: Any = body_of(model).get_submodule(anatomy.tap("final_norm", 0).module) if options.norm else None
        self.head = Head(model, anatomy.output)
        self.vocabulary = Vocabulary(tokenizer_for(checkpoint, options.tokenizer).load())

    @torch.inference_mode()
    def read(self, layer: Slice, tokens: TokenIds) -> TokenValues:
        if layer.key["site"] not in _RESIDUAL_SITES or layer.stored_array.values.spec.width != self.width:
            raise Error(
                f"The head cannot read {layer.stored_array}. Select one of the sites {listing(_RESIDUAL_SITES)}."
            )
        targets = np.append(tokens.ids, 0)[tokens.places + 1]  # a prompt's last token has none, and is masked below
        logits = Logits(self.head, tokens.places, targets, described=True)
        start = 0
        for tile in tiles_of(layer.handles, self.device):
            states = self.norm(tile) if self.norm and layer.key["site"] != "final_norm" else tile
            nodes = np.arange(len(tile))
            logits.collector(nodes, start + nodes, self.device)(self.head.tap, states)
            start += len(tile)
        finish_copying = logits.start_copying()
        predicted = finish_copying()
        has_next = tokens.places + 1 < tokens.stops
        values = {"_loss": -predicted.logprobs, "_accuracy": predicted.top == targets}
        known = {suffix: np.where(has_next, value.astype(float), np.nan) for suffix, value in values.items()}
        return TokenValues(layer.key, layer.columns, known, self.vocabulary.describe(predicted.top)[0])


def lens(rows: RowSet, options: LensOptions) -> list[Line]:
    @lru_cache(1)  # slices come in order of run, so one model at a time is enough
    def lens_of(name: str) -> _Lens:
        return _Lens(checkpoint_of(rows.snapshot.contents.run(name), options.model), options)

    def found() -> Iterator[TokenValues]:
        for layer in slices(rows, [], token_columns(options)):
            reader = lens_of(layer.key["run"])
            yield reader.read(layer, TokenIds(rows.snapshot.store, layer.stored_array.values.run, *layer.columns[:2]))

    return summarise(rows, found(), "lens", options)
