"""The tokens that a direction promotes and suppresses, as a section of a page."""

import numpy as np

from actdb._util.arrays import NDArray
from actdb._util.errors import Error
from actdb.analyses.direct import as_written
from actdb.analyses.options import HeadOptions, TopTokenOptions
from actdb.analyses.top_tokens import top_tokens
from actdb.query.sql.snapshot import Snapshot
from actdb.reports.comparison.section import Section
from actdb.store.contents.dictionaries import SITE_OF_MODULE
from actdb.store.format.records import Run

_TITLE, _N_TOKENS = "The tokens that it promotes", 10
_RESIDUAL_SITES = ("resid_pre", "resid_mid", "resid_post", "attn_out", "mlp_out", *SITE_OF_MODULE)


def promoted(snapshot: Snapshot, run: Run, site: str, layer: int, direction: NDArray, options: HeadOptions) -> Section:
    text = "Its direction, read by the model's head as db.top_tokens does. Later layers may change it."
    try:
        if site in ("mlp_hidden", "attn_heads"):
            direction = as_written(run, site, layer, direction, options.model)
            text = text.replace("Its direction", "What it adds to the stream")
        elif site not in _RESIDUAL_SITES:
            return Section(_TITLE, f"None are shown, since the model's head cannot read {site}.", [], "")
        asked = TopTokenOptions(run=run.name, k=_N_TOKENS, **vars(options))
        found = top_tokens(snapshot, np.outer([1.0, -1.0], direction), asked)["token"].to_pylist()
    except Error as error:
        return Section(_TITLE, f"None are shown. {error}", [], "")
    half = len(found) // 2
    lines = [{"effect": "promotes", "tokens": found[:half]}, {"effect": "suppresses", "tokens": found[half:]}]
    return Section(_TITLE, text, lines, "")
