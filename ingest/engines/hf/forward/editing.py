"""Applying edits: finding their tokens in a window, keeping edited prompts apart in a pack, and hooking a pass."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from actdb._util.arrays import NDArray
from actdb._util.devices import send
from actdb.ingest.edits.changes import ResolvedEdit
from actdb.ingest.edits.donors import Donor
from actdb.ingest.edits.features import FeatureEdit
from actdb.ingest.engines.encode import BadValue
from actdb.ingest.engines.hf.forward.schedule import NodeIndex
from actdb.ingest.engines.sequences import WindowSequences
from actdb.ingest.models.anatomy import Tap
from actdb.ingest.models.hooks import hooked


@dataclass(frozen=True)
class EditHook:
    """An edit, worked out for the tokens of one window.

    `tokens[i]` takes its new value from row `donor_rows[i]` of a donor. `values(donor_rows)` reads those rows, or
    gives the one vector that all tokens take.
    """

    tap: Tap
    tokens: NDArray  # ascending
    donor_rows: NDArray
    values: Callable[[NDArray], Tensor]
    columns: NDArray | None = None
    basis: NDArray | None = None
    adds: bool = False
    splits: bool = True  # whether tokens that it treats differently must be computed apart
    features: FeatureEdit | None = None

    @property
    def reads(self) -> Tap | None:
        """Another tap, whose rows it needs."""
        return self.features.reads if self.features else None

    @classmethod
    def of(cls, change: ResolvedEdit, sequences: WindowSequences, copies: range) -> "EditHook":
        donor_rows = change.sources(sequences.prompts, sequences.pos, sequences.lengths)
        tokens = np.flatnonzero(donor_rows >= 0)

        columns = change.target.columns
        is_whole = columns is None or len(columns) == change.target.tap.width

        def values(rows: NDArray) -> Tensor:
            found = change.value.read(rows) if isinstance(change.value, Donor) else change.value[None]
            return torch.from_numpy(found.astype(np.float32))

        return cls(
            change.target.tap,
            sequences.in_copies(tokens, copies),
            np.tile(donor_rows[tokens], len(copies)),
            values,
            None if is_whole else np.array(columns),
            None if change.basis is None else change.basis.astype(np.float32),
            change.adds,
            features=change.features,
        )

    def apply(self, flat: Tensor, nodes: NDArray, donor_rows: NDArray, read: dict[Tap, Tensor]) -> None:
        rows = send(nodes, flat.device)
        if self.reads and self.reads not in read:
            raise BadValue(
                f"A transcoder cannot change {self.tap.site} by {self.reads.site}, which is computed after it. Save it "
                "with the right sites."
            )
        value = send(self.values(donor_rows), flat.device)
        if self.features:
            inputs = read[self.reads].reshape(len(flat), -1).to(flat.device) if self.reads else flat
            flat[rows] = self.features.applied(inputs[rows], flat[rows], value).to(flat.dtype)
            return
        if self.basis is not None:
            old, basis = flat[rows].float(), send(self.basis, flat.device)
            flat[rows] = (old + (value - old) @ basis.T @ basis).to(flat.dtype)
            return
        place = (rows,) if self.columns is None else (rows[:, None], send(self.columns, flat.device))
        value = value if self.columns is None else value[:, place[-1]]
        flat[place] = (flat[place] + value if self.adds else value).to(flat.dtype)


def prefix_keys(token_ids: NDArray, edits: list[EditHook]) -> NDArray:
    """Equal for two tokens only if their ids are, and every edit does the same to both."""
    if not edits:
        return token_ids
    keys, n_keys = token_ids.copy(), int(token_ids.max()) + 1
    for edit in edits:
        if not edit.splits or not len(edit.tokens):
            continue
        # Each distinct pair of an old key and a source gets a new key.
        donor_rows = np.unique(edit.donor_rows, return_inverse=True)[1]
        distinct, inverse = np.unique(keys[edit.tokens] * len(donor_rows) + donor_rows, return_inverse=True)
        keys[edit.tokens] = n_keys + inverse
        n_keys += len(distinct)
    return keys


class Editor:
    def __init__(self, model: nn.Module, edits: list[EditHook], node_of_token: NDArray) -> None:
        self._model = model
        self._edits = [(edit, NodeIndex(node_of_token, edit.tokens)) for edit in edits]

    def editing(self, batch: range) -> AbstractContextManager[None]:
        """Hook the edits that touch these nodes, in their order."""
        steps = []
        for edit, index in self._edits:
            nodes, places = index.within(batch)
            nodes, firsts = np.unique(nodes, return_index=True)
            steps.append((edit, nodes, edit.donor_rows[places[firsts]]))
        return _hooking(self._model, steps, len(batch))


def editing_tokens(model: nn.Module, edits: list[EditHook], tokens: NDArray) -> AbstractContextManager[None]:
    """The same for one pass that follows no schedule. `tokens` has each node's token, or -1 for padding."""
    steps = []
    for edit in edits:
        if len(edit.tokens):
            places = edit.tokens.searchsorted(tokens).clip(max=len(edit.tokens) - 1)
            nodes = np.flatnonzero(edit.tokens[places] == tokens)
            steps.append((edit, nodes, edit.donor_rows[places[nodes]]))
    return _hooking(model, steps, len(tokens))


@contextmanager
def _hooking(model: nn.Module, steps: list[tuple[EditHook, NDArray, NDArray]], n_nodes: int) -> Iterator[None]:
    """Each step is an edit, its nodes, and their donor's rows."""
    by_place = defaultdict(list)
    read: dict[Tap, Tensor] = {}
    for edit, nodes, donor_rows in steps:
        if len(nodes):
            by_place[edit.tap.module, edit.tap.is_input, edit.tap.share].append((edit, nodes, donor_rows))
    with ExitStack() as stack:
        for group in by_place.values():
            stack.enter_context(hooked(model, group[0][0].tap, partial(_edited, group, n_nodes, read)))
        for tap in {edit.reads for edit, _, _ in steps if edit.reads}:
            stack.enter_context(hooked(model, tap, partial(read.__setitem__, tap)))
        yield


def _edited(
    steps: list[tuple[EditHook, NDArray, NDArray]], n_nodes: int, read: dict[Tap, Tensor], value: Tensor
) -> Tensor:
    # A copy, since the model may still hold the original, as the residual stream for one.
    copy = value.clone(memory_format=torch.contiguous_format)
    for edit, nodes, donor_rows in steps:
        edit.apply(copy.view(n_nodes, -1), nodes, donor_rows, read)
    return copy
