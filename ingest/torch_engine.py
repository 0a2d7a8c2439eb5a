"""The engine that runs a transformers model in this process."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa
import torch

from actdb.ingest.anatomy import Tap
from actdb.ingest.behaviour import Behaviour, generations
from actdb.ingest.capture import Reader, Rows
from actdb.ingest.editing import Placed
from actdb.ingest.encode import BadValue, encode
from actdb.ingest.engine import Setup, Variant
from actdb.ingest.generate import generate
from actdb.ingest.loading import Loader
from actdb.ingest.logits import Head
from actdb.ingest.passes import Passes
from actdb.ingest.replay import Replay, first_block
from actdb.ingest.schedule import packed, padded
from actdb.ingest.selfcheck import SelfCheck
from actdb.ingest.sequences import Laid, lay_out
from actdb.ingest.shortcuts import Shortcuts
from actdb.ingest.tokenizer import load_tokenizer
from actdb.ingest.vocabulary import Vocabulary
from actdb.ingest.work import Work
from actdb.store.devices import choose_device
from actdb.store.encodings import NDArray
from actdb.store.errors import Error, notify
from actdb.store.parts import Block


class TorchEngine:
    def __init__(self, device: str) -> None:
        self._device, self._loader = choose_device(device), Loader()
        self.batch_tokens = 0
        self._passes: Passes | None = None
        self._replay: tuple[bytes, Replay] | None = None
        # Once it has freed a block this large, glibc keeps a pass's memory for the next, which saves the page faults.
        np.empty(31 << 20, np.uint8)

    def close(self) -> None:
        self._passes = self._replay = None
        vars(self).pop("_head", None)

    def load(self, setup: Setup) -> dict[Tap, int]:
        self.close()  # so that the last model can be freed
        self._setup, self._options = setup, setup.options
        self.batch_tokens = setup.batch_tokens(on_gpu=self._device.type == "cuda")
        config, head = setup.checkpoint.text_config, bool(self._options.tables)
        taps = list(dict.fromkeys([*setup.taps, *setup.edited_taps, *[setup.anatomy.output] * head]))
        try:
            model = self._loader.load(
                setup.checkpoint,
                getattr(torch, setup.dtype),
                self._device,
                self._options.device_map,
                head=setup.needs.head,
            )
            check = SelfCheck(model.base_model, taps, setup.checkpoint.context)
        except torch.OutOfMemoryError:
            raise Error(
                f"{setup.checkpoint.name} does not fit on {self._device}. Use a 16-bit --dtype, or --device-map auto."
            ) from None
        check.check_branches(setup.anatomy)
        self._widths = dict(zip(taps, check.widths, strict=True))
        for tap, width in self._widths.items():
            if tap.width not in (None, width):
                raise Error(f"Site {tap.site!r} is {width} wide here, not {tap.width}. Give a module path instead.")
        if head:
            self._head = Head(model, setup.anatomy.output)
        if self._options.predictions or self._options.generate:
            self._vocabulary = Vocabulary(load_tokenizer(setup.tokenizer.here().folder))
        passes = Passes(model.base_model, setup.anatomy, Shortcuts(model.base_model), self.batch_tokens)
        if self._options.pack:
            # Eight nodes a pass cuts the check's prompts across packs.
            if objection := check.objection(packed, 8):
                notify(f"{setup.checkpoint.name} cannot be packed ({objection}), so it takes the slower padded path.")
            else:
                passes.longest_packed = setup.checkpoint.plain_attention_length
        # LongRoPE scales every position by the longest prompt in the batch.
        may_pad = passes.longest_packed < np.inf and "longrope" not in str(getattr(config, "rope_parameters", ""))
        passes.may_pad = may_pad and not check.objection(padded, 1024)
        self._replays = setup.is_sweep and not check.objection_to([setup.anatomy.output], partial(_replayed, passes))
        self._passes = passes
        return self._widths

    def compute(self, work: Work, variants: list[Variant], advance: Callable[[float], None]) -> Block:
        assert self._passes
        while True:
            try:
                self._passes.batch_tokens = self.batch_tokens
                with suppress(BadValue):
                    return self._compute(self._passes, work, variants, advance)
                # A NaN passes through a mask into its neighbours. Apart, the prompt that it came from is named.
                self._replay = None
                return self._compute(replace(self._passes, longest_packed=0, may_pad=False), work, variants, advance)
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
            self.batch_tokens = max(1, min(self.batch_tokens, len(work.token_ids) * len(variants)) // 2)

    def _compute(self, passes: Passes, work: Work, variants: list[Variant], advance: Callable[[float], None]) -> Block:
        laid, predictors = lay_out(work)
        options, names = self._options, [variant.name for variant in variants]
        rows = Rows(self._setup.taps, work.row_starts, work.row_stops, self._setup.choice.pooling, work.skipped)
        readers: list[Reader] = [rows] if rows.taps else []
        if options.scored or options.predictions:
            behaviour = Behaviour(self._head, work, laid, predictors, names, described=options.predictions)
            readers += [behaviour.reader] if len(behaviour.reader.tokens) else []
        if readers:
            with ExitStack() as stack:
                common, own = self._placed(laid, variants)
                start = first_block((c for v in variants for c in v.own), passes.anatomy) if self._replays else 0
                if start:
                    common.append(
                        stack.enter_context(self._below(passes, laid, variants[0]).resuming(start, len(names)))
                    )
                passes.run(*laid.copied(len(names)), readers, common + own, advance)
        tables = {"scores": behaviour.scores()} if options.scored else {}
        if options.predictions:
            tables["predictions"] = behaviour.predictions(self._vocabulary)
        if options.generate and work.n_owned:
            tables["generations"] = self._generate(passes, work, variants, options.generate)
        if not rows.taps:
            return Block.without_vectors(work.n_rows, tables)
        return replace(
            encode(rows.finished(), self._setup.arrays(self._widths.__getitem__), work.name_row), tables=tables
        )

    def _placed(self, laid: Laid, variants: list[Variant]) -> tuple[list[Placed], list[Placed]]:
        """The edits of every copy, and those of one."""
        common = [Placed.of(change, laid, range(len(variants)), self._device) for change in variants[0].common]
        own = [Placed.of(c, laid, range(i, i + 1), self._device) for i, v in enumerate(variants) for c in v.own]
        return common, own

    def _below(self, passes: Passes, laid: Laid, variant: Variant) -> Replay:
        """Kept between calls, since a sweep goes through all its variants for one window of prompts."""
        key = laid.prompts.tobytes()
        if not self._replay or self._replay[0] != key:
            self._replay = None
            common, _ = self._placed(laid, [variant])
            layers = {tap.layer + step for tap in self._setup.edited_taps for step in (0, 1)}
            self._replay = key, Replay(passes, *laid.copied(1), common, {*layers, passes.anatomy.n_layers})
        return self._replay[1]

    def _generate(self, passes: Passes, work: Work, variants: list[Variant], n_new: int) -> pa.Table:
        laid = Laid(work, np.arange(work.n_owned), [np.zeros(n_new, np.int64)] * work.n_owned)
        common, own = self._placed(laid, variants)
        stops = self._setup.checkpoint.stop_ids()
        new = generate(passes, self._head, *laid.copied(len(variants)), common + own, n_new, stops)
        return generations(work, [variant.name for variant in variants], new, n_new, self._vocabulary)


def _replayed(passes: Passes, token_ids: NDArray, bounds: NDArray, rows: Rows) -> None:
    """Resume at the last block. That goes wrong where blocks hand on more than the residual stream."""
    start = max(1, passes.anatomy.n_layers - 1)
    with Replay(passes, token_ids, bounds, [], [start]).resuming(start, 1) as edit:
        passes.run(token_ids, bounds, [rows], [edit])
