"""Token ids as text."""

from typing import Any

import numpy as np
import pyarrow as pa

from actdb._util.arrays import NDArray
from actdb.ingest.tokenizing import rust_backend

_CONTEXT_TOKENS = 8  # more than any one character takes


class Vocabulary:
    """Each id is decoded when it is first seen."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._backend = rust_backend(tokenizer, ("decode", "_decode", "convert_ids_to_tokens"))
        marked = {i for i, token in tokenizer.added_tokens_decoder.items() if token.special}
        # The unknown token stands for real text, so it is not special unless it doubles as BOS or EOS.
        unknown = {tokenizer.unk_token_id} - {tokenizer.bos_token_id, tokenizer.eos_token_id}
        self._special = (marked | set(tokenizer.all_special_ids)) - unknown
        self.seen: dict[int, str] = {}
        # These two have a line for each id seen so far. `_lines[id]` is that line, or -1.
        self._texts = pa.array([], pa.string())
        self._is_special = np.zeros(0, bool)
        self._lines = np.zeros(0, np.int32)

    def describe(self, ids: NDArray) -> tuple[pa.Array, NDArray]:
        """Each token's text, and whether it is special."""
        n_more = int(ids.max(initial=-1)) + 1 - len(self._lines)
        if n_more > 0:
            self._lines = np.concatenate([self._lines, np.full(n_more, -1, np.int32)])
        lines = self._lines.take(ids)
        new = np.unique(ids[lines < 0]).tolist()
        if new:
            self._learn(new)
            lines = self._lines.take(ids)
        return self._texts.take(lines), self._is_special.take(lines)

    def _learn(self, ids: list[int]) -> None:
        spell = self._tokenizer.convert_ids_to_tokens if self._backend is None else self._backend.id_to_token
        texts = []
        for i in ids:
            text = self._decode([i])
            # SentencePiece drops the space of a text's first token.
            lost_space = (spell(i) or "").startswith("▁") and not text.startswith(" ")
            texts.append(" " + text if lost_space else text)
        self.seen.update(zip(ids, texts, strict=True))
        self._lines[ids] = np.arange(len(ids)) + len(self._texts)
        self._texts = pa.concat_arrays([self._texts, pa.array(texts, pa.string())])
        self._is_special = np.concatenate([self._is_special, [i in self._special for i in ids]])

    def continuation(self, prompt: NDArray, new: NDArray) -> str:
        """What `new` adds to a prompt, with its leading space."""
        before, both = self._decode(prompt.tolist()), self._decode([*prompt.tolist(), *new.tolist()])
        return both[len(before) :] if both.startswith(before) else self._decode(new.tolist())

    def spell_out(self, prompt: NDArray, new: NDArray) -> tuple[str, NDArray]:
        """What `new` adds to a prompt, and each token's start and end in that. Tokens may share a character."""
        ids = [*prompt[-_CONTEXT_TOKENS:].tolist(), *new.tolist()]
        first = len(ids) - len(new)
        spans, pieces, n_chars = np.empty((len(new), 2), np.int32), [], 0
        start, done = 0, first  # a piece is decoded after the one before it, which decides its leading space
        for stop in range(first + 1, len(ids) + 1):
            both = self._decode(ids[start:stop])
            if both.endswith("\ufffd") and stop < len(ids) and stop - done < _CONTEXT_TOKENS:
                continue  # part of a character
            before = self._decode(ids[start:done])
            pieces.append(both[len(before) :] if both.startswith(before) else self._decode(ids[done:stop]))
            spans[done - first : stop - first] = n_chars, n_chars + len(pieces[-1])
            start, done, n_chars = done, stop, n_chars + len(pieces[-1])
        return "".join(pieces), spans

    def _decode(self, ids: list[int]) -> str:
        if self._backend is not None:
            return str(self._backend.decode(ids, skip_special_tokens=False))
        return str(self._tokenizer.decode(ids, clean_up_tokenization_spaces=False))
