"""What goes through the model: prompts, prompts with more tokens after them, and a copy of all for each variant."""

from functools import cached_property

import numpy as np

from actdb._util.arrays import NDArray, expand_ranges
from actdb.ingest.plans.work import Work


class WindowSequences:
    """Sequences end to end. Sequence i is prompt `places[i]` of the work, followed by any `tails[i]`."""

    def __init__(self, work: Work, places: NDArray, tails: dict[int, NDArray]) -> None:
        self._work, self._places = work, places
        self._prompt_lengths = np.diff(work.bounds)[places]
        sizes = self._prompt_lengths.copy()
        sizes[list(tails)] += np.array([len(tail) for tail in tails.values()], np.int64)
        self.bounds: NDArray = np.append(0, sizes.cumsum())
        if not tails and np.array_equal(places, np.arange(len(work.prompt_ids))):
            self.token_ids: NDArray = work.token_ids
            return
        self.token_ids = np.empty(self.bounds[-1], np.int64)
        heads = expand_ranges(self.bounds[:-1], self.bounds[:-1] + self._prompt_lengths)[0]
        self.token_ids[heads] = work.token_ids[expand_ranges(work.bounds[places], work.bounds[places + 1])[0]]
        for i, tail in tails.items():
            self.token_ids[self.bounds[i + 1] - len(tail) : self.bounds[i + 1]] = tail

    # A window may have millions of tokens, so these are made only if they are asked for.
    @cached_property
    def prompts(self) -> NDArray:
        """For each token, its prompt's id."""
        return np.repeat(self._work.prompt_ids[self._places], np.diff(self.bounds))

    @cached_property
    def pos(self) -> NDArray:
        return np.asarray(np.arange(len(self)) - np.repeat(self.bounds[:-1], np.diff(self.bounds)))

    @cached_property
    def lengths(self) -> NDArray:
        """For each token, its prompt's length."""
        return np.repeat(self._prompt_lengths, np.diff(self.bounds))

    def __len__(self) -> int:
        return len(self.token_ids)

    def in_copies(self, tokens: NDArray, copies: range) -> NDArray:
        """Where these tokens are in each of those copies."""
        return np.asarray((np.array(copies)[:, None] * len(self) + tokens).reshape(-1))

    def copied(self, n_copies: int) -> tuple[NDArray, NDArray]:
        """The token ids and bounds of several copies, end to end."""
        if n_copies == 1:
            return self.token_ids, self.bounds
        starts = self.in_copies(self.bounds[:-1], range(n_copies))
        return np.tile(self.token_ids, n_copies), np.append(starts, n_copies * len(self))


def sequences_of(work: Work) -> tuple[WindowSequences, NDArray]:
    """The prompts first, as in the work. Also gives the token that predicts each token of each completion.

    A completion's last token is only predicted, so one of a single token needs no sequence of its own.
    """
    n_prompts = len(work.prompt_ids)
    owners = np.array([c.place for c in work.completions], np.int64)
    sizes = np.array([len(c.token_ids) for c in work.completions], np.int64)
    tails = dict(enumerate((c.token_ids[:-1] for c in work.completions if len(c.token_ids) > 1), n_prompts))
    sequences = WindowSequences(work, np.concatenate([np.arange(n_prompts), owners[sizes > 1]]), tails)
    own_sequence = np.where(sizes > 1, n_prompts + (sizes > 1).cumsum() - 1, owners)
    firsts = sequences.bounds[own_sequence] + np.diff(work.bounds)[owners] - 1
    return sequences, expand_ranges(firsts, firsts + sizes)[0]
