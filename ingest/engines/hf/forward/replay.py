"""A sweep's fast path: the layers below an edit are computed once, and skipped for each variant."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from actdb._util.arrays import NDArray
from actdb._util.devices import send
from actdb.ingest.edits.changes import ResolvedEdit
from actdb.ingest.engines.hf.forward.editing import EditHook
from actdb.ingest.engines.hf.forward.passes import Passes
from actdb.ingest.engines.rows import RowCollector
from actdb.ingest.models.anatomy import Anatomy
from actdb.ingest.models.hooks import running_instead, with_first


def first_block(changes: Iterable[ResolvedEdit], anatomy: Anatomy) -> int:
    """The first block that must run again."""
    blocks = [anatomy.n_layers]
    for change in changes:
        tap = (change.features and change.features.reads) or change.target.tap
        if not anatomy.is_ordered(tap):
            blocks.append(0)
        elif tap.site in ("resid_post", "final_norm"):
            blocks.append(tap.layer + 1)
        else:
            blocks.append(tap.layer)
    return min(blocks)


class Replay:
    def __init__(
        self, passes: Passes, token_ids: NDArray, bounds: NDArray, edits: list[EditHook], starts: Iterable[int]
    ) -> None:
        """Record what enters each block of `starts`."""
        self._passes, self._n_tokens = passes, len(token_ids)
        self._form: tuple[None, ...] | None = None  # the tuple that a block returns its output in, if it does
        self._taps = {start: passes.anatomy.tap("resid_post", start - 1) for start in starts if start}
        tokens = np.arange(self._n_tokens)
        rows = RowCollector(self._taps.values(), tokens, tokens + 1)
        with passes.model.get_submodule(passes.anatomy.block(0)).register_forward_hook(self._note_form):
            passes.run(token_ids, bounds, [rows], edits)
        self._states = dict(zip(self._taps, rows.finished(), strict=True))

    def _note_form(self, module: Any, args: Any, output: Any) -> None:
        self._form = (None,) * len(output) if isinstance(output, tuple | list) else None

    @contextmanager
    def resuming(self, start: int, n_copies: int) -> Iterator[EditHook]:
        """Skip the blocks before `start`, and yield the edit that puts back what they gave."""

        def skip(*args: Any, **kwargs: Any) -> Any:
            return with_first(self._form, args[0] if args else kwargs["hidden_states"])

        states, tokens = self._states[start], np.arange(self._n_tokens * n_copies)
        with ExitStack() as stack:
            for layer in range(start):
                block = self._passes.model.get_submodule(self._passes.anatomy.block(layer))
                stack.enter_context(running_instead(block, skip))
            yield EditHook(
                self._taps[start],
                tokens,
                tokens % self._n_tokens,
                lambda donor_rows: states[send(donor_rows, states.device)],
                splits=False,
            )
