"""Token ids as text."""

from typing import Any

import numpy as np
import pyarrow as pa

from actdb.store.encodings import NDArray


class Vocabulary:
    """Each id is decoded when it is first seen."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        marked = {i for i, token in tokenizer.added_tokens_decoder.items() if token.special}
        unknown = {tokenizer.unk_token_id} - {tokenizer.bos_token_id, tokenizer.eos_token_id}
        self._special = list((marked | set(tokenizer.all_special_ids)) - unknown)
        self.seen: dict[int, str] = {}

    def describe(self, ids: NDArray) -> tuple[pa.Array, NDArray]:
        """Each token's text, and whether it is special."""
        distinct, inverse = np.unique(ids, return_inverse=True)
        for i in set(distinct.tolist()) - self.seen.keys():
            text = self._decode([i])
            # SentencePiece drops the space of a text's first token.
            spaced = (self._tokenizer.convert_ids_to_tokens(i) or "").startswith("▁") and not text.startswith(" ")
            self.seen[i] = " " * spaced + text
        texts = pa.array([self.seen[i] for i in distinct.tolist()], pa.string())
        return texts.take(inverse), np.isin(ids, self._special)

    def continuation(self, prompt: NDArray, new: NDArray) -> str:
        """What `new` adds to a prompt, with its leading space."""
        before, both = self._decode(prompt.tolist()), self._decode([*prompt.tolist(), *new.tolist()])
        return both[len(before) :] if both.startswith(before) else self._decode(new.tolist())

    def _decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, clean_up_tokenization_spaces=False))
