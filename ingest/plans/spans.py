"""Which tokens a span of characters touches."""

import numpy as np
import pyarrow as pa

from actdb._util.arrays import NDArray
from actdb._util.errors import Error

_OFFSET_BITS = 32


def overlapping(tokens: pa.Table, prompts: NDArray, starts: NDArray, ends: NDArray) -> tuple[NDArray, NDArray]:
    """For each span, its first line of `tokens` and the one past its last, or (0, 0) if it touches none.

    Span i is the characters from `starts[i]` up to `ends[i]` of prompt `prompts[i]`.
    """
    prompt_of_token = tokens["prompt_id"].to_numpy()
    if tokens["char_end"].null_count:
        without_offsets = np.intersect1d(prompt_of_token[tokens["char_end"].is_null().to_numpy()], prompts)
        if len(without_offsets):
            raise Error(
                f"The tokens of prompt {without_offsets[0]} have no character offsets, so no span can name them. "
                "Give text."
            )
    # Tokens that the tokenizer added have the offsets (0, 0), and lie in no span.
    lines = np.flatnonzero(tokens["char_end"].fill_null(0).to_numpy() > 0)
    # With the prompt in the high bits and the offset in the low ones, one binary search serves all prompts.
    high_bits = prompt_of_token[lines] << _OFFSET_BITS

    def keys(name: str) -> NDArray:
        # The running maximum keeps the keys sorted even if a tokenizer's offsets step back.
        return np.maximum.accumulate(high_bits + tokens[name].take(lines).to_numpy())

    first = keys("char_end").searchsorted((prompts << _OFFSET_BITS) + starts, "right")
    stop = keys("char_start").searchsorted((prompts << _OFFSET_BITS) + ends, "left")
    touches = (first < stop) & (starts < ends)
    padded = np.append(lines, 0)  # a span that touches nothing may point one past the end
    return np.where(touches, padded[first], 0), np.where(touches, padded[stop - 1] + 1, 0)
