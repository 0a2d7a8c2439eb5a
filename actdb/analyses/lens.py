"""The logit lens, from stored rows."""

from collections.abc import Iterator
from functools import lru_cache

import numpy as np
import torch

from actdb._util.errors import Error, listing
from actdb.analyses.ends import RESIDUAL_SITES, Ends
from actdb.analyses.options import LensOptions
from actdb.analyses.origin import TokenIds, checkpoint_of
from actdb.analyses.per_token import TokenValues, summarise, token_columns
from actdb.analyses.slices import Slice, slices, tiles_of
from actdb.ingest.engines.outputs.logits import Logits
from actdb.probes.tables import Line
from actdb.query.select.rowset import RowSet


@torch.inference_mode()
def _read(ends: Ends, layer: Slice, tokens: TokenIds) -> TokenValues:
    if layer.key["site"] not in RESIDUAL_SITES or layer.stored_array.values.spec.width != ends.width:
        raise Error(f"The head cannot read {layer.stored_array}. Select one of the sites {listing(RESIDUAL_SITES)}.")
    vocabulary = ends.vocabulary  # first, since the model may have no tokenizer
    targets = np.append(tokens.ids, 0)[tokens.places + 1]  # a prompt's last token has none, and is masked below
    logits = Logits(ends.head, tokens.places, targets, described=True)
    start = 0
    for tile in tiles_of(layer.handles, ends.device):
        nodes = np.arange(len(tile))
        logits.collector(nodes, start + nodes, ends.device)(ends.head.tap, ends.states(tile, layer.key["site"]))
        start += len(tile)
    finish_copying = logits.start_copying()
    predicted = finish_copying()
    has_next = tokens.places + 1 < tokens.stops
    values = {"_loss": -predicted.logprobs, "_accuracy": predicted.top == targets}
    known = {suffix: np.where(has_next, value.astype(float), np.nan) for suffix, value in values.items()}
    return TokenValues(layer.key, layer.columns, known, vocabulary.describe(predicted.top)[0])


def lens(rows: RowSet, options: LensOptions) -> list[Line]:
    @lru_cache(1)  # slices come in order of run, so one model at a time is enough
    def ends_of(name: str) -> Ends:
        checkpoint = checkpoint_of(rows.snapshot.contents.run(name), options.model)
        return Ends(checkpoint, options.device, options.tokenizer, norm=options.norm)

    def found() -> Iterator[TokenValues]:
        for layer in slices(rows, [], token_columns(options)):
            ends = ends_of(layer.key["run"])
            yield _read(ends, layer, TokenIds(rows.snapshot.store, layer.stored_array.values.run, *layer.columns[:2]))

    return summarise(rows, found(), "lens", options)
