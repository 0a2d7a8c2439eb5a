"""What goes through the model: prompts, prompts with more tokens after them, and a copy of all for each variant."""

from collections.abc import Iterable

import numpy as np

from actdb.ingest.work import Work, spans
from actdb.store.encodings import NDArray


class Laid:
    """Sequences end to end. Sequence i is prompt `places[i]` of the work, followed by `tails[i]`."""

    def __init__(self, work: Work, places: NDArray, tails: Iterable[NDArray]) -> None:
        pieces = [
            (work.token_ids[work.bounds[i] : work.bounds[i + 1]], tail) for i, tail in zip(places, tails, strict=True)
        ]
        self.token_ids: NDArray = np.concatenate([piece for pair in pieces for piece in pair])
        self.bounds: NDArray = np.cumsum([0, *(len(prompt) + len(tail) for prompt, tail in pieces)])
        tokens, owners = spans(self.bounds[:-1], self.bounds[1:])
        # For each token: its prompt's id, its position, and its prompt's length.
        self.prompts: NDArray = work.prompt_ids[places][owners]
        self.pos: NDArray = tokens - self.bounds[owners]
        self.lengths: NDArray = np.diff(work.bounds)[places][owners]

    def __len__(self) -> int:
        return len(self.token_ids)

    def in_copies(self, tokens: NDArray, copies: range) -> NDArray:
        return np.asarray((np.array(copies)[:, None] * len(self) + tokens).reshape(-1))

    def copied(self, n_copies: int) -> tuple[NDArray, NDArray]:
        """The token ids and bounds of several copies, end to end."""
        starts = self.in_copies(self.bounds[:-1], range(n_copies))
        return np.tile(self.token_ids, n_copies), np.append(starts, n_copies * len(self))


def lay_out(work: Work) -> tuple[Laid, NDArray]:
    """The prompts first, as in the work. Also gives the token that predicts each token of each completion.

    A completion's last token is only predicted, so one of a single token needs no sequence of its own.
    """
    n_prompts = len(work.prompt_ids)
    owners = np.array([c.place for c in work.completions], np.int64)
    sizes = np.array([len(c.token_ids) for c in work.completions], np.int64)
    tails = [work.token_ids[:0]] * n_prompts + [c.token_ids[:-1] for c in work.completions if len(c.token_ids) > 1]
    laid = Laid(work, np.concatenate([np.arange(n_prompts), owners[sizes > 1]]), tails)
    sequences = np.where(sizes > 1, n_prompts + (sizes > 1).cumsum() - 1, owners)
    firsts = laid.bounds[sequences] + np.diff(work.bounds)[owners] - 1
    return laid, spans(firsts, firsts + sizes)[0]
