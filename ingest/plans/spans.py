"""Which tokens a span of characters touches."""

import numpy as np
import pyarrow as pa

from actdb._util.arrays import NDArray
from actdb._util.errors import Error


def overlapping(tokens: pa.Table, prompts: NDArray, starts: NDArray, ends: NDArray) -> tuple[NDArray, NDArray]:
    """For each span, its first line of `tokens` and the one past its last. Tokens that were added lie in no span."""
    owners = tokens["prompt_id"].to_numpy()
    if tokens["char_end"].null_count:
        unplaced = np.intersect1d(owners[tokens["char_end"].is_null().to_numpy()], prompts)
        if len(unplaced):
            raise Error(
                f"The tokens of prompt {unplaced[0]} have no character offsets, so no span can name them. Give text."
            )
    places = np.flatnonzero(tokens["char_end"].fill_null(0).to_numpy() > 0)
    shifted = owners[places] << 32

    def keys(name: str) -> NDArray:
        return np.maximum.accumulate(shifted + tokens[name].take(places).to_numpy())

    first = keys("char_end").searchsorted((prompts << 32) + starts, "right")
    stop = keys("char_start").searchsorted((prompts << 32) + ends, "left")
    some, padded = (first < stop) & (starts < ends), np.append(places, 0)
    return np.where(some, padded[first], 0), np.where(some, padded[stop - 1] + 1, 0)
