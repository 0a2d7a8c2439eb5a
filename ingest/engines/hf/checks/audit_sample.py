"""Choosing the prompts of a window that an audit computes again, and how far into each it goes."""

import numpy as np

from actdb._util.arrays import NDArray, expand_ranges
from actdb.ingest.engines.hf.forward.capture import Reader
from actdb.ingest.engines.hf.forward.passes import needed_stops
from actdb.ingest.engines.hf.window import Window
from actdb.ingest.engines.interface import Setup
from actdb.ingest.engines.rows import RowCollector
from actdb.ingest.models.anatomy import Tap

_MOST_PROMPTS = 3
_NODES_PER_PROMPT = 1024  # a smaller job audits fewer, since a pass for one prompt still reads all the weights
_COMPARED_TOKENS = 8  # the last that are computed of each prompt
_MOST_ROWS = 64  # of each prompt
# An audit's usual size: what the plain path does in this time, or this share of the job's tokens if that is more.
_USUAL_SECONDS = 0.15
_USUAL_SHARE = 0.001
# Its first prompt may be this large, to get past a shared prefix or to try a prompt that is too long to pack.
_MOST_SECONDS = 2
_MOST_SHARE = 0.005


class AuditSample:
    """Some sequences of a window, with the readers that note what the fast path makes of them."""

    def __init__(self, setup: Setup, window: Window, sequences: NDArray, stops: NDArray) -> None:
        """Sequence `sequences[i]` is computed again up to token `stops[i]` of the window."""
        self.sequences = sequences
        starts = np.maximum(window.bounds[sequences], stops - _COMPARED_TOKENS)
        self._tokens, places = expand_ranges(starts, stops)
        self.owners: NDArray = sequences[places]  # the sequence of each compared token
        self.taps = _compared_taps(setup, window)
        self.token_reader = self.new_token_reader()
        self.rows = _rows_of(window, sequences) if setup.taps else np.empty(0, np.int64)
        self.row_reader: RowCollector | None = None
        if len(self.rows):
            work = window.work
            ranges = work.row_starts[self.rows], work.row_stops[self.rows]
            self.row_reader = RowCollector(setup.taps, *ranges, setup.choice.pooling, work.skipped)

    @property
    def readers(self) -> list[Reader]:
        return [self.token_reader, self.row_reader] if self.row_reader else [self.token_reader]

    def new_token_reader(self) -> RowCollector:
        return RowCollector(self.taps, self._tokens, self._tokens + 1)


class Sampler:
    def __init__(self, setup: Setup, plain_tokens_per_second: float) -> None:
        self._setup = setup
        self._n_prompts = min(_MOST_PROMPTS, 1 + setup.n_nodes // _NODES_PER_PROMPT)
        usual = max(_USUAL_SECONDS * plain_tokens_per_second, _USUAL_SHARE * setup.n_nodes)
        self._usual_tokens = max(_COMPARED_TOKENS, int(usual / self._n_prompts))  # of one prompt
        most = max(_MOST_SECONDS * plain_tokens_per_second, _MOST_SHARE * setup.n_nodes)
        self._most_tokens = max(self._usual_tokens, int(most))
        self._random = np.random.default_rng(0)

    def choose(self, window: Window) -> AuditSample:
        """Faults like the far end of a pack and long prompts, so those come before a random one."""
        assert window.schedule
        starts, lengths = window.bounds[:-1], np.diff(window.bounds)
        needed = needed_stops(window.bounds, window.readers)
        # A prompt that can be packed can be stopped early. Any other must be computed whole.
        can_stop = lengths <= window.passes.longest_packed
        stops = np.where(can_stop, np.minimum(needed, starts + self._usual_tokens), needed)
        costs = np.where(can_stop, stops - starts, lengths).astype(float)
        costs[needed == starts] = np.inf  # nothing of these is read
        cheap = np.flatnonzero(costs <= max(self._usual_tokens, costs.min()))
        last = cheap[window.schedule.node_of_token[needed[cheap] - 1].argmax()]
        longest = cheap[(needed - starts)[cheap].argmax()]
        chosen = [last, longest, self._random.choice(cheap)][: self._n_prompts]
        if can_stop[last]:
            own_start = starts[last] + _n_shared(window.schedule.node_of_token, starts[last], needed[last])
            stop = min(own_start + _COMPARED_TOKENS, needed[last], starts[last] + self._most_tokens)
            stops[last] = max(stops[last], stop)
        unpacked = np.flatnonzero(~can_stop & (costs <= self._most_tokens))
        if len(unpacked) and can_stop[chosen].all():
            chosen.append(unpacked[costs[unpacked].argmin()])
        sequences = np.unique(chosen)
        return AuditSample(self._setup, window, sequences, stops[sequences])


def _n_shared(node_of_token: NDArray, start: int, stop: int) -> int:
    """How many of these tokens are computed for another sequence too."""
    n_users = np.bincount(node_of_token[node_of_token >= 0])
    return int((n_users[node_of_token[start:stop]] > 1).sum())


def _compared_taps(setup: Setup, window: Window) -> list[Tap]:
    """The job's own, and the first block's output, where rounding has had no depth to grow in."""
    taps = [tap for reader in window.readers for tap in reader.taps]
    if window.passes.has_one_stream and not window.first_block and any(tap.layer for tap in taps):
        taps.insert(0, setup.anatomy.tap("resid_post", 0))
    return list(dict.fromkeys(taps))


def _rows_of(window: Window, sequences: NDArray) -> NDArray:
    """The last rows of each of these sequences."""
    owners = window.bounds.searchsorted(window.work.row_starts, "right") - 1
    return np.concatenate([np.flatnonzero(owners == sequence)[-_MOST_ROWS:] for sequence in sequences])
