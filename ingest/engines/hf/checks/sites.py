"""Checking that a site is what its name says. A wrong one is silent, so none is taken on trust."""

import numpy as np
import torch
from torch import Tensor

from actdb._util.errors import Error
from actdb.ingest.engines.hf.forward.capture import NotByToken
from actdb.ingest.engines.hf.forward.passes import Passes
from actdb.ingest.engines.memory import running
from actdb.ingest.engines.precision import row_errors
from actdb.ingest.engines.residual import BLOCK_SITES, BRANCH_SITES, adds_up
from actdb.ingest.engines.rows import RowCollector
from actdb.ingest.models.anatomy import HEAD_INPUTS, Tap
from actdb.ingest.models.hooks import hooked

_N_TOKENS = 9
_MOST_CHANGE = 1e-3  # of what should be the very same values


def checked_widths(plain: Passes, taps: list[Tap], context: int | None) -> dict[Tap, int]:
    """Each tap's width. Refuses attn_out and mlp_out unless they are what each block adds to the residual stream."""
    branches = [tap for tap in taps if tap.site in BRANCH_SITES]
    try:
        blocks = {tap.layer: [plain.anatomy.tap(site, tap.layer) for site in BLOCK_SITES] for tap in branches}
    except Error as error:
        raise Error(f"Site {branches[0].site!r} cannot be checked against the other branch. {error}") from None
    every = list(dict.fromkeys([*taps, *(tap for own in blocks.values() for tap in own)]))
    rows = dict(zip(every, _rows(plain, every, context), strict=True))
    for layer, own in sorted(blocks.items()):
        if not adds_up([rows[tap] for tap in own]):
            raise Error(
                f"Site {branches[0].site!r} is not available: in layer {layer} of this model, resid_pre + attn_out "
                "+ mlp_out is not resid_post. Give a module path instead."
            )
    # A model's blocks are alike in these, so one layer stands for all of its layout.
    for tap in {(tap.width, tap.share): tap for tap in taps if tap.site in HEAD_INPUTS}.values():
        _check_head_inputs(plain, tap, context)
    if middle := next((tap for tap in taps if tap.site == "resid_mid"), None):
        _check_middle(plain, middle, context)
    widths = {tap: rows[tap].shape[1] for tap in taps}
    for tap, width in widths.items():
        if tap.width not in (None, width):
            raise Error(
                f"Site {tap.site!r} is {width} wide in {type(plain.model).__name__}, not {tap.width}. "
                "Give a module path instead."
            )
    return widths


def _check_middle(plain: Passes, tap: Tap, context: int | None) -> None:
    """It must be the stream after attention, and a change to it must last until the end of the block."""
    refusal = Error(
        f"Site 'resid_mid' is not available: {type(plain.model).__name__} has no stream between attention and the MLP "
        "that both add to. Where the two run side by side, the MLP reads resid_pre."
    )
    try:
        taps = [tap, *(plain.anatomy.tap(site, tap.layer) for site in BLOCK_SITES)]
    except Error:
        raise refusal from None
    middle, before, attention, _, _ = _rows(plain, taps, context)
    with hooked(plain.model, tap, torch.neg):
        _, _, _, mlp, after = _rows(plain, taps, context)
    if not adds_up([before, attention, middle]) or not adds_up([-middle, mlp, after]):
        raise refusal


@torch.inference_mode()
def _check_head_inputs(plain: Passes, tap: Tap, context: int | None) -> None:
    """Turn round one head's query, key and value in turn, and see that just the right outputs follow."""
    anatomy, size = plain.anatomy, plain.anatomy.head_size(tap.layer)
    refusal = Error(
        f"Site {tap.site!r} is not available: the queries, keys and values of {type(plain.model).__name__} are laid "
        "out in a way that actdb does not know. Give a module path instead."
    )
    try:
        query, key, value = (anatomy.tap(site, tap.layer) for site in HEAD_INPUTS)
    except Error:
        raise refusal from None

    def outputs() -> Tensor:
        (rows,) = _rows(plain, [anatomy.tap("attn_heads", tap.layer)], context)
        return rows.float().view(len(rows), anatomy.n_heads, size)

    def turned(own: Tap, tokens: slice) -> Tensor:
        def turn(values: Tensor) -> Tensor:
            new = values.clone()
            new[..., tokens, :size] *= -1
            return new

        with hooked(plain.model, own, turn):
            return outputs()

    usual = outputs()
    group = anatomy.n_heads * size // (key.width or size)  # the heads that share the first key
    after_query, after_key = turned(query, slice(1, 2)), turned(key, slice(1, 2))
    after_value = turned(value, slice(None))
    after_query[1:2, 0], after_key[:, :group] = usual[1:2, 0], usual[:, :group]
    after_value[:, :group] *= -1
    for found in (after_query, after_key, after_value):
        if row_errors(found.flatten(1), usual.flatten(1)).max() > _MOST_CHANGE:
            raise refusal


def has_one_stream(plain: Passes, context: int | None) -> bool:
    try:
        _rows(plain, [plain.anatomy.tap("resid_post", 0)], context)
    except NotByToken:
        return False
    return True


def _rows(plain: Passes, taps: list[Tap], context: int | None) -> list[Tensor]:
    """Of one random prompt."""
    with running(plain.model, "run on token ids alone"):
        n_ids = plain.model.get_input_embeddings().weight.shape[0]
        ids = np.random.default_rng(0).integers(n_ids, size=_N_TOKENS)[:context]
        reader = RowCollector(taps, np.arange(len(ids)), np.arange(len(ids)) + 1)
        plain.run(ids, np.array([0, len(ids)]), [reader], [])
    return reader.finished()
