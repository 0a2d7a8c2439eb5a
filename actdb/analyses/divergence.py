"""Two models' predictions after each token, from their stored last rows and their heads. No logits are kept."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from actdb._util.arrays import NDArray
from actdb._util.devices import send
from actdb._util.errors import Error, notify
from actdb._util.spelling import option
from actdb.analyses.ends import Ends, EndsFinder
from actdb.analyses.origin import has_late_edit
from actdb.query.compare.alignment import shared_arrays
from actdb.query.scan.handles import Handles, StoredArrays, array_id
from actdb.query.scan.tiles import gather
from actdb.store.format.records import ArraySpec, Run

CHANGES = pa.schema(
    {
        "prompt_id": pa.int64(),
        "pos": pa.int32(),
        **dict.fromkeys(("kl", "loss_before", "loss_after"), pa.float32()),
        **dict.fromkeys(("top_before", "top_after"), pa.int32()),
    }
)
_MOST_TILE_ROWS = 4096
_NEGLIGIBLE = 1e-4  # a probability


@dataclass(frozen=True)
class LastRows:
    """The array of a run that its head reads, and that head."""

    run: Run
    spec: ArraySpec
    ends: Ends

    def logprobs(self, stored_arrays: StoredArrays, rows: NDArray) -> Tensor:
        handles = Handles(stored_arrays, np.full(len(rows), array_id(self.run, self.spec)), rows)
        vectors = torch.from_numpy(gather(handles, self.spec.width)).to(self.ends.device)
        return self.ends.head.logits(self.ends.states(vectors, self.spec.site)).log_softmax(1)


class NoKL(Exception):
    """Its message says why, and what to do."""

    def __init__(self, reason: str, *, has_predictions: bool = True) -> None:
        super().__init__(reason)
        self.has_predictions = has_predictions  # whether an ingest could keep these runs' predictions


class PairFinder:
    """Finds the last rows and the heads of the base run and another. It looks for the base's only once."""

    def __init__(self, finder: EndsFinder, base: Run) -> None:
        self._finder, self._base = finder, base
        self._before: LastRows | None = None
        self._base_failure: NoKL | None = None

    def find(self, other: Run) -> tuple[LastRows, LastRows]:
        if "weights" not in self._base.recipe or "weights" not in other.recipe:
            reason = "imported and derived rows have no head. Compare runs that were ingested."
            raise NoKL(reason, has_predictions=False)
        ours, theirs = _deepest_array(self._base), _deepest_array(other)
        if not (ours and theirs and shared_arrays(self._base, other)):  # only then are the rows known to line up
            raise _not_kept()
        if self._base_failure:
            raise self._base_failure
        try:
            self._before = self._before or self._last_rows(self._base, ours, f"the head of run {self._base.name!r}")
        except NoKL as reason:
            self._base_failure = reason
            raise
        return self._before, self._last_rows(other, theirs, "the head")

    def _last_rows(self, run: Run, spec: ArraySpec, head: str) -> LastRows:
        try:
            ends = self._finder.find(run)
        except Error as error:
            raise NoKL(f"{head} cannot be used. {error}", has_predictions=False) from None
        if not ends:
            raise NoKL(f"{head} was not found. Name its model with {option('model')}; in a training, save that step.")
        if spec.layer != ends.n_layers - 1:
            raise _not_kept()
        if not ends.norm_feeds_head:
            raise NoKL("this model does more between its final norm and its head, so no stored row gives its logits.")
        if spec.encoding not in ("float32", run.recipe.get("dtype")):
            notify(f"The rows of run {run.name!r} were rounded to {spec.encoding}, which adds to its KL.")
        return LastRows(run, spec, ends)


def _not_kept() -> NoKL:
    return NoKL(
        f"it needs the last layer's rows of both runs. Ingest both with final_norm among their {option('sites')}, "
        f"and with {option('tokens')} other than mean or max."
    )


def _deepest_array(run: Run) -> ArraySpec | None:
    """The one array that may hold a run's last rows. Only its model can say whether there are layers above."""
    if run.recipe.get("tokens") in ("mean", "max"):
        return None
    for site in ["final_norm"] if has_late_edit(run) else ["final_norm", "resid_post"]:
        if specs := [spec for spec in run.arrays if spec.site == site]:
            return max(specs, key=lambda spec: spec.layer)
    return None


def token_changes(
    stored_arrays: StoredArrays, tokens: pa.RecordBatch, before: LastRows, after: LastRows
) -> Iterator[pa.Table]:
    """Lines of CHANGES, a tile at a time. `tokens` has `row`, `prompt_id`, `pos` and `next_id`, which may be NULL."""
    step = min(_MOST_TILE_ROWS, before.ends.head.n_rows_at_once, after.ends.head.n_rows_at_once)
    for start in range(0, len(tokens), step):
        tile = tokens[start : start + step]
        kl, *losses, top_before, top_after = _compare(stored_arrays, tile, before, after)
        is_last = tile["next_id"].is_null().to_numpy(zero_copy_only=False)
        known = [pa.array(values, mask=is_last) for values in losses]
        yield pa.table([tile["prompt_id"], tile["pos"], kl, *known, top_before, top_after], schema=CHANGES)


@torch.inference_mode()
def _compare(stored_arrays: StoredArrays, tile: pa.RecordBatch, before: LastRows, after: LastRows) -> list[NDArray]:
    first, second = (side.logprobs(stored_arrays, tile["row"].to_numpy()) for side in (before, after))
    targets = send(tile["next_id"].fill_null(0).to_numpy().astype(np.int64), first.device)[:, None]
    losses = [-logprobs.gather(1, targets)[:, 0] for logprobs in (first, second)]
    tops = [logprobs.argmax(1).int() for logprobs in (first, second)]
    # A fine-tune may have added tokens, or cut off a vocabulary's unused padding.
    n_shared = min(first.shape[1], second.shape[1])
    gaps = second[:, :n_shared].neg_().add_(first[:, :n_shared])
    probabilities = first.exp_()
    kl = gaps.mul_(probabilities[:, :n_shared]).sum(1).clamp_(min=0)  # rounding can take it below 0
    kl = kl.masked_fill(probabilities[:, n_shared:].sum(1) > _NEGLIGIBLE, torch.inf)
    return [values.cpu().numpy() for values in (kl, *losses, *tops)]
