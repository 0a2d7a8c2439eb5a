"""Checking that a site is what its name says. A wrong one is silent, so none is taken on trust."""

import numpy as np
from torch import Tensor

from actdb._util.errors import Error
from actdb.ingest.engines.hf.forward.capture import NotByToken
from actdb.ingest.engines.hf.forward.passes import Passes
from actdb.ingest.engines.memory import running
from actdb.ingest.engines.residual import BLOCK_SITES, BRANCH_SITES, adds_up
from actdb.ingest.engines.rows import RowCollector
from actdb.ingest.models.anatomy import Tap

_N_TOKENS = 9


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
    widths = {tap: rows[tap].shape[1] for tap in taps}
    for tap, width in widths.items():
        if tap.width not in (None, width):
            raise Error(
                f"Site {tap.site!r} is {width} wide in {type(plain.model).__name__}, not {tap.width}. "
                "Give a module path instead."
            )
    return widths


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
