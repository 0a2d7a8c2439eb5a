"""Checks on a loaded model. A wrong mask or a wrong site is silent, so neither is taken on trust."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from actdb.ingest.anatomy import Anatomy, Tap
from actdb.ingest.attention import CannotPack
from actdb.ingest.capture import Rows, capture
from actdb.ingest.hooks import device_of
from actdb.ingest.schedule import Schedule, Sequences, padded
from actdb.store.encodings import NDArray
from actdb.store.errors import Error, first_line

_BRANCHES = ("attn_out", "mlp_out")
BLOCK_SITES = ("resid_pre", *_BRANCHES, "resid_post")
_NOISE_FACTOR = 8
_FAILURES = (CannotPack, Error, RuntimeError, TypeError, ValueError, IndexError, KeyError, AttributeError)
Scheduler = Callable[[Sequences, int, torch.device], Schedule]


class SelfCheck:
    """Solo passes over a few prompts that share prefixes, and how far rounding alone moves them."""

    def __init__(self, model: Any, taps: list[Tap], context: int | None) -> None:
        self._model, self._taps = model, taps
        a, b, c = np.random.default_rng(0).integers(model.get_input_embeddings().weight.shape[0], size=(3, 9))
        self._prompts = [prompt[:context] for prompt in (a, np.concatenate([a[:4], b[:3]]), c[:3])]
        self._eps = torch.finfo(model.dtype).eps
        with model.get_input_embeddings().register_forward_hook(self._jitter_second):
            both = [self._run(taps, [prompt, prompt]) for prompt in self._prompts]
        self._solo, jittered = (
            [torch.cat([rows[i].chunk(2)[half] for rows in both]) for i in range(len(taps))] for half in (0, 1)
        )
        self._tolerances = [
            _NOISE_FACTOR * (_worst(noisy, solo) + self._eps) for noisy, solo in zip(jittered, self._solo, strict=True)
        ]

    @property
    def widths(self) -> list[int]:
        return [rows.shape[1] for rows in self._solo]

    def objection(self, scheduler: Scheduler, batch_tokens: int) -> str | None:
        """Why a way of batching cannot be trusted on this model, if it cannot."""
        return self.objection_to(self._taps, partial(self._capture, scheduler, batch_tokens))

    def objection_to(self, taps: list[Tap], fill: Callable[[NDArray, NDArray, Rows], None]) -> str | None:
        """The same for any way to fill rows from token ids and their bounds."""
        try:
            found = _every_token(taps, self._prompts, fill)
        except _FAILURES as error:
            return first_line(error)
        for tap, rows in zip(taps, found, strict=True):
            i = self._taps.index(tap)
            if not (error_size := _worst(rows, self._solo[i])) <= self._tolerances[i]:
                return f"{tap.site} {tap.layer} differs from solo passes by {error_size:.1e}"
        return None

    def check_branches(self, anatomy: Anatomy) -> None:
        """Refuse attn_out and mlp_out unless they are what each block adds to the residual stream."""
        asked = [tap for tap in self._taps if tap.site in _BRANCHES]
        layers = sorted({tap.layer for tap in asked})
        try:
            taps = [anatomy.tap(site, layer) for layer in layers for site in BLOCK_SITES]
        except Error as error:
            raise Error(f"Site {asked[0].site!r} cannot be checked against the other branch. {error}") from None
        rows = self._run(taps, self._prompts[:1]) if taps else []
        for i, layer in enumerate(layers):
            if not adds_up(rows[4 * i : 4 * i + 4]):
                raise Error(
                    f"Site {asked[0].site!r} is not available: in layer {layer} of this model, resid_pre + attn_out "
                    "+ mlp_out is not resid_post. Give a module path instead."
                )

    def _run(self, taps: list[Tap], prompts: list[Any]) -> list[Tensor]:
        return _every_token(taps, prompts, partial(self._capture, padded, sum(map(len, prompts))))

    def _capture(self, scheduler: Scheduler, batch_tokens: int, ids: NDArray, bounds: NDArray, rows: Rows) -> None:
        sequences = Sequences(ids, ids, bounds[:-1], bounds[1:], bounds[1:])
        capture(self._model, scheduler(sequences, batch_tokens, device_of(self._model)), [rows])

    def _jitter_second(self, module: Any, args: Any, embedded: Tensor) -> Tensor:
        noise = torch.randn(embedded.shape[1:], generator=torch.Generator().manual_seed(0))
        return torch.stack([embedded[0], embedded[1] * (1 + 2 * self._eps * noise).to(embedded)])


def adds_up(rows: list[Tensor]) -> bool:
    """Whether the last is the sum of the others, token by token, up to rounding."""
    terms, total = torch.stack(rows[:-1]).double(), rows[-1].double()
    allowed = _NOISE_FACTOR * torch.finfo(rows[-1].dtype).eps * terms.norm(dim=2).sum(0)
    return not ((terms.sum(0) - total).norm(dim=1) > allowed).any()


def _every_token(taps: list[Tap], prompts: list[Any], fill: Callable[[NDArray, NDArray, Rows], None]) -> list[Tensor]:
    bounds = np.cumsum([0, *map(len, prompts)])
    rows = Rows(taps, np.arange(bounds[-1]), np.arange(bounds[-1]) + 1)
    fill(np.concatenate(prompts), bounds, rows)
    return rows.finished()


def _worst(found: Tensor, expected: Tensor) -> float:
    """The largest relative error of any one token. Tokens that overflow in a solo pass tell nothing."""
    errors = (found.double() - expected.double()).norm(dim=1) / expected.double().norm(dim=1).clamp_min(1e-30)
    return float(torch.where(expected.isfinite().all(dim=1), errors, 0).max())
