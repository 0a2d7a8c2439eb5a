"""The engine that runs a transformers model in this process."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from actdb.ingest.anatomy import Anatomy
from actdb.ingest.capture import capture, spans
from actdb.ingest.checkpoint import Checkpoint
from actdb.ingest.encode import encode
from actdb.ingest.options import IngestOptions, TokenChoice
from actdb.ingest.schedule import Schedule, packed, padded
from actdb.ingest.selfcheck import SelfCheck
from actdb.ingest.work import Work
from actdb.store.devices import choose_device
from actdb.store.encodings import NDArray
from actdb.store.errors import Error, notify
from actdb.store.records import ArraySpec
from actdb.store.writer import Block

Scheduler = Callable[[Work, int, torch.device], Schedule]
_unpadded = partial(padded, equal_lengths=True)


class TorchEngine:
    def __init__(self, checkpoint: Checkpoint, options: IngestOptions, choice: TokenChoice) -> None:
        self._checkpoint, self._pooling, self._pack = checkpoint, choice.pooling, options.pack
        self._device = choose_device(options.device)
        self._anatomy = Anatomy(checkpoint.skeleton(), checkpoint.text_config)
        self._taps = self._anatomy.taps(options.sites, options.layers)
        self._widths = [tap.width or 0 for tap in self._taps]
        on_gpu = self._device.type == "cuda"
        saved = str(checkpoint.config.dtype).removeprefix("torch.")
        self.dtype = options.dtype or (saved if on_gpu and saved in ("float16", "bfloat16") else "float32")
        self.store_dtype = options.store_dtype or self.dtype
        self.batch_tokens = options.batch_tokens or (16_384 if on_gpu else 2048)
        self._model: Any = None
        self._plain: Scheduler = _unpadded
        self._longest_packed = 0.0

    def arrays(self) -> tuple[ArraySpec, ...]:
        if not all(self._widths):
            self.load()
        places = zip(self._taps, self._widths, strict=True)
        return tuple(ArraySpec(tap.site, tap.layer, width, self.store_dtype) for tap, width in places)

    def load(self) -> None:
        if self._model is not None:
            return
        config = self._checkpoint.text_config
        try:
            self._model = self._checkpoint.load(getattr(torch, self.dtype)).to(self._device)
            check = SelfCheck(self._model, self._taps, getattr(config, "max_position_embeddings", None))
        except torch.OutOfMemoryError:
            raise Error(
                f"{self._checkpoint.name} does not fit on {self._device}. Use a 16-bit --dtype or another --device."
            ) from None
        check.check_branches(self._anatomy)
        for tap, width in zip(self._taps, check.widths, strict=True):
            if tap.width not in (None, width):
                raise Error(f"Site {tap.site!r} is {width} wide here, not {tap.width}. Give a module path instead.")
        self._widths = check.widths
        if self._pack:
            # Eight nodes a pass cuts the check's prompts across packs.
            if objection := check.objection(packed, 8):
                notify(f"{self._checkpoint.name} cannot be packed ({objection}), so it takes the slower padded path.")
            else:
                self._longest_packed = _plain_attention_length(config)
        # LongRoPE scales every position by the longest prompt in the batch.
        may_pad = self._longest_packed < np.inf and "longrope" not in str(getattr(config, "rope_parameters", ""))
        if may_pad and not check.objection(padded, 1024):
            self._plain = padded

    def compute(self, work: Work, advance: Callable[[float], None]) -> Block:
        def name_row(row: int) -> str:
            return f"prompt {work.prompt_ids[work.prompt_at(work.row_starts[row])]}"

        while True:
            try:
                return encode(self._rows(work, advance), self.arrays(), name_row)
            except RuntimeError as error:
                if not isinstance(error, torch.OutOfMemoryError) and "can't allocate memory" not in str(error):
                    raise
            # Outside the handler, whose traceback would keep the failed pass's tensors alive.
            torch.cuda.empty_cache()
            if self.batch_tokens == 1:
                raise Error(
                    f"{self._device} ran out of memory even at the smallest batch. Free some, or keep fewer "
                    "layers or shorter prompts. Committed parts are kept."
                )
            self.batch_tokens = max(1, min(self.batch_tokens, len(work.token_ids)) // 2)

    def _rows(self, work: Work, advance: Callable[[float], None]) -> list[torch.Tensor]:
        def run(part: Work, scheduler: Scheduler, report: Callable[[float], None]) -> list[torch.Tensor]:
            schedule = scheduler(part, self.batch_tokens, self._device)
            return capture(self._model, self._taps, part, schedule, self._pooling, report)

        short = np.diff(work.bounds) <= self._longest_packed
        if short.all() or not short.any():
            return run(work, packed if short.all() else self._plain, advance)
        rows = short[work.prompt_at(work.row_starts)]
        halves = (
            run(_subset(work, short), packed, lambda share: None),
            run(_subset(work, ~short), self._plain, advance),
        )
        order = torch.as_tensor(np.argsort(np.argsort(~rows, kind="stable")), device=self._device)
        return [torch.cat(pair)[order] for pair in zip(*halves, strict=True)]


def _plain_attention_length(config: Any) -> float:
    """The longest prompt for which sliding windows, chunks and length-dependent rotations change nothing."""
    limits = [getattr(config, name, None) for name in ("sliding_window", "attention_chunk_size", "window_size")]
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        limits.append(rope.get("original_max_position_embeddings") or config.original_max_position_embeddings)
    return min((limit for limit in limits if isinstance(limit, int) and limit > 0), default=np.inf)


def _subset(work: Work, keep: NDArray) -> Work:
    tokens, _ = spans(work.bounds[:-1][keep], work.bounds[1:][keep])
    rows = keep[work.prompt_at(work.row_starts)]
    starts = tokens.searchsorted(work.row_starts[rows])
    bounds = np.cumsum([0, *np.diff(work.bounds)[keep]])
    stops = starts + (work.row_stops - work.row_starts)[rows]
    return Work(work.token_ids[tokens], bounds, work.prompt_ids[keep], starts, stops)
