"""Contextualization: how much of the text so far can be read back from one token's rows."""

import shutil
from collections.abc import Iterator
from dataclasses import asdict
from itertools import groupby
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor, nn

from actdb._util.arrays import NDArray
from actdb._util.devices import choose_device
from actdb._util.errors import Error
from actdb.analyses.options import ContextOptions
from actdb.analyses.origin import TokenIds, checkpoint_of
from actdb.analyses.per_token import TokenValues, summarise, token_columns
from actdb.analyses.slices import Slice, slices
from actdb.analyses.training import Training, mixed_precision, seeded_weights, train_steps
from actdb.ingest.engines.hf.forward.schedule import length_groups
from actdb.probes.options import unit_expression
from actdb.probes.tables import Line
from actdb.query.scan.tiles import gather
from actdb.query.select.rowset import RowSet
from actdb.query.sql.hashing import hash_sql
from actdb.store.files import writing_to
from actdb.store.local import cache_folder, content_id

_PASS_TOKENS = 1024
_TOKENS_FOR_SCALE = 200  # their embeddings show how large the model expects an input to be


class _Decoder(nn.Module):
    """A linear pooler over the layers, an MLP, and a copy of the model, which gets their output as its first input."""

    def __init__(self, model: Any, n_values: int) -> None:
        super().__init__()
        embeddings = model.get_input_embeddings()
        width = embeddings.weight.shape[1]
        self.model = model.requires_grad_(True)
        self.pool = nn.Sequential(
            nn.Linear(n_values, width), nn.Linear(width, width), nn.GELU(), nn.Linear(width, width)
        )
        self._scale = float(embeddings(torch.arange(_TOKENS_FOR_SCALE)).detach().std())

    def forward(self, layers: list[Tensor], ids: Tensor, real: Tensor) -> Tensor:
        """Each prefix's summed loss, from its last token's row in each layer.

        `ids` and the mask `real` are [prefixes, tokens]. Padding is on the right, where no real token sees it.
        """
        vector = self.pool(torch.cat([nn.functional.layer_norm(rows, rows.shape[1:]) for rows in layers], 1))
        embedded = self.model.get_input_embeddings()(ids[:, :-1])
        inputs = torch.cat([self._scale * vector[:, None].to(embedded), embedded], 1)
        logits = self.model(inputs_embeds=inputs, use_cache=False).logits
        losses = nn.functional.cross_entropy(logits.flatten(0, 1), ids.flatten(), reduction="none")
        return (losses.view_as(ids).float() * real).sum(1)


def contextualization(rows: RowSet, options: ContextOptions) -> list[Line]:
    is_held_out = f"{hash_sql(unit_expression(None, rows.columns), str(options.seed))} % {options.held_out} = 0"
    sites = {(stored_array.values.run.id, stored_array.values.spec.site) for stored_array in rows.stored_arrays}
    if len(sites) > len({run for run, _ in sites}):
        raise Error("Contextualization reads one site of each run. Select one, as in: site = 'resid_post'")
    runs = groupby(slices(rows, [], [*token_columns(options), is_held_out]), lambda layer: layer.key["run"])
    found = (_scored(rows, list(layers), options) for _, layers in runs)
    return summarise(rows, found, "contextualization", options)


def _check_causal(model: Any, name: str) -> None:
    one, other = model(torch.tensor([[1, 2], [1, 3]]), use_cache=False).logits[:, 0]
    if not torch.allclose(one, other, atol=1e-4 * float(one.abs().max())):
        raise Error(f"{name} sees later tokens, so it could read what it is to recover. Use a decoder.")


def _scored(rows: RowSet, layers: list[Slice], options: ContextOptions) -> TokenValues:
    """Train a decoder on most of one run's prompts, and score the tokens of the rest."""
    first = layers[0]
    device = choose_device(options.device)
    run = first.stored_array.values.run
    *columns, is_held = first.columns
    if not all(np.array_equal(layer.handles.rows, first.handles.rows) for layer in layers):
        raise Error("Contextualization joins a token's rows from all layers. Select the same tokens in each.")
    train, test = (np.flatnonzero(is_held.to_numpy() == side) for side in (False, True))
    if not len(train) or not len(test):
        raise Error(f"Run {run.name!r} has too few prompts to hold some out from the decoder. Select more.")
    checkpoint = checkpoint_of(run, options.model)
    tokens = TokenIds(rows.snapshot.store, run, *columns[:2])
    lengths = tokens.places - tokens.starts + 1
    widths = [layer.stored_array.values.spec.width for layer in layers]
    model = checkpoint.load_copy().cpu()  # a saved adapter is left out, since this is only where training starts
    _check_causal(model, checkpoint.name)
    with seeded_weights(options.seed):
        decoder = _Decoder(model, sum(widths))
    decoder.to(device)
    training = Training(options.rate, options.batch_size, options.epochs, bfloat16=True, seed=options.seed)

    def losses(chosen: NDArray) -> Iterator[tuple[NDArray, Tensor]]:
        for members in length_groups(lengths[chosen], _PASS_TOKENS, equal_lengths=False):
            group = chosen[members]
            steps = np.arange(lengths[group].max())
            ids = tokens.ids[np.minimum(tokens.starts[group, None] + steps, tokens.places[group, None])]
            real = torch.as_tensor(steps < lengths[group, None], device=device)
            states = [
                torch.as_tensor(gather(layer.handles[group], width), device=device)
                for layer, width in zip(layers, widths, strict=True)
            ]
            with mixed_precision(decoder.model, training):
                loss = decoder(states, torch.as_tensor(ids, device=device), real)
            yield group, loss

    def backward(batch: NDArray) -> None:
        for _, loss in losses(train[batch]):
            (loss.sum() / lengths[train[batch]].sum()).backward()

    # The folder is named after everything that decides the training, so that the same call resumes it.
    recipe = [run.id, [layer.key for layer in layers], xxhash.xxh3_128_hexdigest(first.handles.rows[train].tobytes())]
    folder = cache_folder() / "training" / content_id([recipe, asdict(training)]) / "decoder"
    with writing_to(folder):
        folder.mkdir(parents=True, exist_ok=True)
        for _ in train_steps(decoder, backward, len(train), training, folder, progress=options.progress):
            pass
    scores = np.full(len(lengths), np.nan)
    with torch.no_grad():
        for group, loss in losses(test):
            scores[group] = loss.cpu().numpy()
    shutil.rmtree(folder.parent, ignore_errors=True)
    values = {"": scores[test], "_per_token": (scores / lengths)[test]}
    return TokenValues(first.key | {"layer": None}, [column.take(test) for column in columns], values)
