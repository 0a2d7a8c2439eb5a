"""The logit lens, from stored rows."""

from collections.abc import Iterator
from functools import lru_cache

import numpy as np
import torch

from actdb._util.arrays import NDArray
from actdb._util.errors import Error, listing, notify
from actdb._util.spelling import option
from actdb.analyses.answers import Answers
from actdb.analyses.ends import RESIDUAL_SITES, Ends
from actdb.analyses.options import LensOptions
from actdb.analyses.origin import TokenIds, checkpoint_of
from actdb.analyses.per_token import TokenValues, summarise, token_columns
from actdb.analyses.slices import Slice, slices, tiles_of
from actdb.ingest.engines.outputs.logits import Logits
from actdb.probes.tables import Line
from actdb.query.select.rowset import RowSet

_MOST_GRID_TOKENS = 48


@torch.inference_mode()
def _read(ends: Ends, layer: Slice, targets: NDArray) -> TokenValues:
    """`targets` has one or two tokens for each row, with -1 for none."""
    n_rows, n_targets = targets.shape
    logits = Logits(ends.head, np.arange(targets.size), targets.ravel().clip(0), described=True)
    start = 0
    for tile in tiles_of(layer.handles, ends.device):
        places = np.arange(len(tile) * n_targets)
        collect = logits.collector(places // n_targets, start + places, ends.device)
        collect(ends.head.tap, ends.states(tile, layer.key["site"]))
        start += len(places)
    finish_copying = logits.start_copying()
    predicted = finish_copying()
    logprobs = np.where(targets >= 0, predicted.logprobs.reshape(n_rows, -1).astype(float), np.nan)
    top = predicted.top[::n_targets]
    values = {"_loss": -logprobs[:, 0], "_accuracy": np.where(targets[:, 0] >= 0, top == targets[:, 0], np.nan)}
    if n_targets == 2:
        values["_difference"] = logprobs[:, 0] - logprobs[:, 1]
    return TokenValues(layer.key, layer.columns, values, ends.vocabulary.describe(top)[0])


def lens(rows: RowSet, options: LensOptions) -> tuple[list[Line], list[Line]]:
    """The means by group; and a line for each layer and token, if the rows are of one prompt, run and site."""

    @lru_cache(1)  # slices come in order of run, so one model at a time is enough
    def ends_of(name: str) -> tuple[Ends, Answers | None]:
        run = rows.snapshot.contents.run(name)
        ends = Ends(checkpoint_of(run, options.model), options.device, options.tokenizer, norm=options.norm)
        tokenizer = ends.tokenizer  # first, since the model may have none
        return ends, Answers.of(rows, run, list(options.score), tokenizer, ends.n_tokens) if options.score else None

    cells: list[Line] = []
    prompts: set[object] = set()

    def found() -> Iterator[TokenValues]:
        for layer in slices(rows, [], token_columns(options)):
            ends, answers = ends_of(layer.key["run"])
            if layer.key["site"] not in RESIDUAL_SITES or layer.stored_array.values.spec.width != ends.width:
                raise Error(
                    f"The head cannot read {layer.stored_array}. Select one of the sites {listing(RESIDUAL_SITES)}."
                )
            owners = layer.columns[0].to_numpy()
            tokens = TokenIds(rows.snapshot.store, layer.stored_array.values.run, *layer.columns[:2])
            following = np.where(tokens.places + 1 < tokens.stops, np.append(tokens.ids, 0)[tokens.places + 1], -1)
            values = _read(ends, layer, answers.for_rows(owners) if answers else following[:, None])
            prompts.update((layer.key["run"], layer.key["site"], owner) for owner in (owners.min(), owners.max()))
            if len(prompts) == 1:
                cells.extend(_cells(values, ends.vocabulary.describe(tokens.ids[tokens.places])[0].to_pylist()))
            yield values

    lines = summarise(rows, found(), "lens", options)
    if not options.score and not any(line["n_rows"] for line in lines):
        notify(
            "Every row is its prompt's last token, so there is no next one to give a loss. Name a column of answers, "
            f"as in {option('score', 'answer')}."
        )
    return lines, cells if len(prompts) == 1 else []


def _cells(found: TokenValues, tokens: list[str]) -> list[Line]:
    assert found.detail is not None
    columns = found.columns[1].to_pylist(), tokens, found.detail.to_pylist(), np.exp(-found.values["_loss"]).tolist()
    lines = [dict(zip(("pos", "token", "top", "p"), cell, strict=True)) for cell in zip(*columns, strict=True)]
    return [line | {"layer": found.key["layer"]} for line in lines[-_MOST_GRID_TOKENS:]]
