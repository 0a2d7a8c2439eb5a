"""The lines of a run's tables, from what the head computed for one window of prompts."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa

from actdb._util.arrays import NDArray
from actdb._util.spelling import option
from actdb.ingest.engines.encode import BadValue
from actdb.ingest.engines.outputs.logits import Head, Logits, Predicted
from actdb.ingest.engines.sequences import WindowSequences
from actdb.ingest.plans.vocabulary import Vocabulary
from actdb.ingest.plans.work import Work
from actdb.store.format.tables import TABLES

Names = list[str | None]  # the edit of each copy


class OutputTables:
    """The scores and predictions of one window, which has a copy of its sequences for each variant.

    In each copy it reads the logits after every token of the owned prompts, if predictions are `described`, and then
    after `predictors`, the tokens that come before each token of each completion.
    """

    def __init__(
        self, head: Head, work: Work, sequences: WindowSequences, predictors: NDArray, names: Names, *, described: bool
    ) -> None:
        self._work, self._sequences, self._names, self._described = work, sequences, names, described
        n = int(work.bounds[work.n_owned]) if described else 0
        self._n_described = n
        tokens = np.concatenate([np.arange(n), predictors])
        targets = np.concatenate([np.roll(work.token_ids[:n], -1), *(c.token_ids for c in work.completions)])
        copies = range(len(names))
        self.reader = Logits(
            head, sequences.in_copies(tokens, copies), np.tile(targets, len(names)), described=described
        )
        self._prompts = sequences.prompts[tokens]

    def start_tables(self, vocabulary: Vocabulary | None, *, scored: bool) -> Callable[[], dict[str, pa.Table]]:
        """Once the reader has its tokens. The result waits for the device."""
        arrived = self.reader.start_copying()

        def finish() -> dict[str, pa.Table]:
            predicted = arrived()
            tables = {"scores": self._scores(predicted)} if scored else {}
            if self._described and vocabulary:
                tables["predictions"] = self._predictions(predicted, vocabulary)
            return tables

        return finish

    def _logprobs(self, predicted: Predicted) -> NDArray:
        logprobs = predicted.logprobs.reshape(len(self._names), len(self._prompts))
        if not np.isfinite(logprobs).all():
            copy, place = np.argwhere(~np.isfinite(logprobs))[0]
            under = f" under {self._names[copy]}" if self._names[copy] else ""
            raise BadValue(
                f"The logits of prompt {self._prompts[place]}{under} hold NaN or infinity. "
                f"Use {option('dtype', 'float32')}, or a weaker edit."
            )
        return logprobs

    def _scores(self, predicted: Predicted) -> pa.Table:
        completions = self._work.completions
        sizes = np.array([len(c.token_ids) for c in completions], np.int64)
        sums = np.add.reduceat(self._logprobs(predicted)[:, self._n_described :], sizes.cumsum() - sizes, 1, np.float64)
        prompts = self._work.prompt_ids[[c.place for c in completions]]
        n = len(self._names)
        return _table(
            "scores", self._names, prompts, [c.name for c in completions] * n, sums.ravel(), np.tile(sizes, n)
        )

    def _predictions(self, predicted: Predicted, vocabulary: Vocabulary) -> pa.Table:
        n, n_copies = self._n_described, len(self._names)
        kept = np.tile(np.arange(len(self._prompts)) < n, n_copies)
        pos, top = np.tile(self._sequences.pos[:n], n_copies), predicted.top[kept]
        # A token's own probability was given one place earlier.
        own = pa.array(np.roll(self._logprobs(predicted)[:, :n], 1, axis=1).ravel(), mask=pos == 0)
        columns = (pos, own, top, vocabulary.describe(top)[0], *predicted.statistics[kept].T)
        return _table("predictions", self._names, self._prompts[:n], *columns)


def draws(work: Work, edit: str | None, replies: list[NDArray]) -> pa.Table:
    """`replies` has the same number for each owned prompt."""
    prompts, samples = np.divmod(np.arange(len(replies)), len(replies) // work.n_owned)
    return _table("draws", [edit], work.prompt_ids[prompts], samples, replies)


def generations(work: Work, names: Names, new: list[NDArray], stop_ids: list[int], vocabulary: Vocabulary) -> pa.Table:
    stopped = [ids[-1] in stop_ids for ids in new]
    new = [ids[:-1] if has_stopped else ids for ids, has_stopped in zip(new, stopped, strict=True)]
    prompts = np.split(work.token_ids, work.bounds[1:-1])[: work.n_owned] * len(names)
    whole = [np.concatenate(pair) for pair in zip(prompts, new, strict=True)]
    texts = [vocabulary.continuation(prompt, ids) for prompt, ids in zip(prompts, new, strict=True)]
    return _table("generations", names, work.prompt_ids[: work.n_owned], texts, new, stopped, whole)


def _table(name: str, edits: Names, prompts: NDArray, *columns: object) -> pa.Table:
    edit = pa.array(edits, pa.string()).take(np.repeat(np.arange(len(edits)), len(prompts)))
    return pa.table([edit, np.tile(prompts, len(edits)), *columns], schema=TABLES[name])
