"""The engine that runs a transformers model in this process."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa
import torch

from actdb._util.devices import choose_device, with_float64
from actdb._util.errors import Error
from actdb._util.spelling import option
from actdb.ingest.engines.encode import BadValue, start_encoding
from actdb.ingest.engines.hf.checks.audit import Auditor
from actdb.ingest.engines.hf.checks.checked_model import CheckedModel, checked_in_memory
from actdb.ingest.engines.hf.checks.self_check import REPLAY, SelfCheck
from actdb.ingest.engines.hf.checks.token_types import check_token_types, count_token_types
from actdb.ingest.engines.hf.forward.capture import Reader
from actdb.ingest.engines.hf.forward.editing import EditHook
from actdb.ingest.engines.hf.forward.passes import Passes
from actdb.ingest.engines.hf.forward.replay import Replay, first_block
from actdb.ingest.engines.hf.generate import Generator
from actdb.ingest.engines.hf.gradients import Estimator, Objective
from actdb.ingest.engines.hf.paths import Path
from actdb.ingest.engines.hf.patterns import PatternReader, check_patterns
from actdb.ingest.engines.hf.window import Window
from actdb.ingest.engines.interface import Advance, Setup, Variant
from actdb.ingest.engines.memory import is_out_of_memory
from actdb.ingest.engines.outputs.logits import Head
from actdb.ingest.engines.outputs.measures import Measurer
from actdb.ingest.engines.outputs.tables import OutputTables, draws, generations
from actdb.ingest.engines.rows import RowCollector
from actdb.ingest.engines.sequences import WindowSequences, sequences_of
from actdb.ingest.models.anatomy import Tap
from actdb.ingest.models.checkpoint import Checkpoint
from actdb.ingest.models.hooks import body_of, device_of
from actdb.ingest.models.in_memory import InMemory
from actdb.ingest.models.loading import Loader
from actdb.ingest.models.model import Model
from actdb.ingest.models.source import ModelSource
from actdb.ingest.plans.vocabulary import Vocabulary
from actdb.ingest.plans.work import Work
from actdb.store.format.parts import Block
from actdb.store.format.records import Audit

_LEAST_BATCH = 64  # below this, a self-check that runs out of memory is not tried again
_LEAST_CHECKED = 128  # tokens: a small job does not shrink the batch below this


class TorchEngine:
    def __init__(self, device: str) -> None:
        self._device, self._loader = choose_device(device, for_model=True), Loader()
        self.batch_tokens = 0
        self._checked: tuple[object, CheckedModel] | None = None  # of the last checkpoint, under what identifies it
        self._run: _Run | None = None
        self._borrowed = ExitStack()

    def close(self) -> None:
        self._run = self._checked = None
        self._borrowed.close()

    def preload(self, checkpoint: Checkpoint, dtype: str, *, head: bool) -> None:
        self._loader.load_base(checkpoint, getattr(torch, dtype), self._device, None, head=head)

    def load(self, setup: Setup, source: ModelSource) -> dict[Tap, int]:
        self._run = None
        self._borrowed.close()
        taps = [*setup.taps, *setup.measured_taps, *setup.attention_taps, *setup.edited_taps]
        if setup.options.tables or not taps:  # a run that keeps only its replies has none
            taps.append(setup.anatomy.output)
        checked = self._checked_model(setup, source.model)
        head = checked.head if setup.options.tables else None  # first, since a model may be refused for it
        n_types = count_token_types(body_of(checked.module), setup) if setup.has_token_types else 0
        check, passes = self._self_check(checked, setup, source.model, taps)
        if setup.options.generate:
            passes = checked.for_generation(passes, sampled=bool(setup.sampling))
        if setup.attention:
            check_patterns(checked.plain, setup.attention, source.model.context)
        self._run = _Run(checked, head, setup, source, check, passes, n_types)
        return checked.widths(taps)

    def _checked_model(self, setup: Setup, model: Model) -> CheckedModel:
        if isinstance(model, InMemory):
            self._borrowed.enter_context(model.borrowed())
            return checked_in_memory(model)
        assert isinstance(model, Checkpoint)
        key = (model.fingerprint(), model.config_hash(), setup.dtype, setup.options.device_map, setup.needs.head)
        if not self._checked or self._checked[0] != key:
            self._checked = None  # so that the last model can be freed
            dtype, device_map = getattr(torch, setup.dtype), setup.options.device_map
            module = self._loader.load(model, dtype, self._device, device_map, head=setup.needs.head)
            self._checked = key, CheckedModel(module, model, setup.anatomy)
        return self._checked[1]

    def _self_check(
        self, checked: CheckedModel, setup: Setup, model: Model, taps: list[Tap]
    ) -> tuple[SelfCheck, Passes]:
        """Sets the batch size to what was checked. A small job is spared the check of a batch that it cannot fill."""
        device = device_of(checked.module)
        usual = setup.batch_tokens(on_gpu=device.type == "cuda")
        self.batch_tokens = min(usual, max(_LEAST_CHECKED, 1 << setup.most_tokens.bit_length()))
        if setup.options.pack:
            self.batch_tokens = min(self.batch_tokens, model.largest_pack or usual)
        while True:
            try:
                checked.widths(taps)
                check = checked.self_check(taps, self.batch_tokens, typed=setup.has_token_types)
                if setup.is_estimated:
                    return check, checked.differentiable_passes(check)
                return check, checked.fast_passes(check, pack=setup.options.pack, replay=setup.is_sweep)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            # Outside the handler, whose traceback would keep the failed pass's tensors alive.
            checked.forget_check()
            torch.cuda.empty_cache()
            if self.batch_tokens <= _LEAST_BATCH:
                raise Error(
                    f"{model.name} leaves no room on {device} to run it. Free some memory, "
                    f"or use a 16-bit {option('dtype')} or {option('device_map', 'auto')}."
                )
            self.batch_tokens //= 2

    def prepare(self, work: Work, variants: list[Variant]) -> Window:
        assert self._run
        return self._run.prepare(work, variants, replace(self._run.passes, batch_tokens=self.batch_tokens))

    def start(self, window: Window, advance: Advance) -> Callable[[], Block]:
        run = self._run
        assert run

        first_try = run.start(window, advance)

        def finish() -> Block:
            try:
                return first_try()
            except BadValue:
                # In a pack, a NaN gets through the mask into other prompts. The plain path keeps the prompts apart,
                # so its error names the right one.
                plain = replace(window.passes, fast=frozenset())
                return run.start(run.prepare(window.work, window.variants, plain), advance)()

        return finish


class _Run:
    """The engine's state for one run."""

    def __init__(
        self,
        checked: CheckedModel,
        head: Head | None,
        setup: Setup,
        source: ModelSource,
        check: SelfCheck,
        passes: Passes,
        n_token_types: float,
    ) -> None:
        self.passes, self._setup, self._options = passes, setup, setup.options
        self._arrays = setup.arrays(checked.widths(setup.taps))
        self._auditor = Auditor(setup, check.plain_tokens_per_second, is_quantised=bool(source.model.quantization))
        self._head, self._n_token_types = head, n_token_types
        self._measurer = Measurer(setup, checked.widths(setup.measured_taps))
        has_text = setup.options.predictions or setup.options.generate
        self._vocabulary = Vocabulary(source.tokenizer.load()) if has_text else None
        self._stop_ids = source.model.stop_ids() if setup.options.generate else []
        self._replay: tuple[bytes, Replay] | None = None

    def prepare(self, work: Work, variants: list[Variant], passes: Passes) -> Window:
        check_token_types(work, self._n_token_types, self._setup.model_name)
        sequences, predictors = sequences_of(work)
        rows = RowCollector(self._setup.taps, work.row_starts, work.row_stops, self._setup.choice.pooling, work.skipped)
        readers: list[Reader] = [rows] if rows.taps else []
        measured = outputs = patterns = estimator = path = None
        if work.measured is not None and work.n_owned:
            starts, stops, _ = work.measured
            measured = RowCollector(self._measurer.taps, starts, stops, self._setup.choice.pooling, work.skipped)
            readers.append(measured)
        if self._head and (self._options.scored or self._options.predictions):
            names = [variant.name for variant in variants]
            outputs = OutputTables(self._head, work, sequences, predictors, names, described=self._options.predictions)
            if len(outputs.reader.tokens):
                readers.append(outputs.reader)
            if self._setup.is_estimated:
                objective = Objective.of(work, self._options.scored, described=self._options.predictions)
                estimator = Estimator(
                    passes, self._head, work, sequences, variants[0].estimated, outputs.reader, objective
                )
        token_ids, bounds = sequences.copied(len(variants))
        if self._setup.attention:
            patterns = PatternReader(passes, self._setup.attention, token_ids, bounds, work.row_stops - 1)
            readers.append(patterns)
        common, own = self._edit_hooks(sequences, variants)
        changes = (change for variant in variants for change in variant.own)
        first = first_block(changes, passes.anatomy)
        if own and self._setup.receivers is not None:
            path = Path(self._setup.receivers, token_ids, bounds, len(sequences), common, own)
            first = path.first_edited
        # Nothing follows a prompt that has types, so its sequences are the work's own.
        types = None if work.token_types is None else np.tile(work.token_types, len(variants))
        schedule = passes.schedule(token_ids, bounds, readers, common + own, types) if readers else None
        return Window(
            work=work,
            variants=variants,
            passes=passes,
            sequences=sequences,
            token_ids=token_ids,
            bounds=bounds,
            token_types=types,
            common_edits=common,
            own_edits=own,
            first_block=first if REPLAY in passes.fast else 0,
            rows=rows,
            measured=measured,
            outputs=outputs,
            patterns=patterns,
            estimator=estimator,
            path=path,
            readers=readers,
            schedule=schedule,
        )

    def start(self, window: Window, advance: Advance) -> Callable[[], Block]:
        """Queue the window's passes on the device. The result waits for them."""
        work, outputs = window.work, window.outputs
        sample = self._auditor.choose(window)
        self._run_passes(window, [*window.readers, *sample.readers] if sample else window.readers, advance)
        tables = outputs.start_tables(self._vocabulary, scored=bool(self._options.scored)) if outputs else None
        edit, sampling = window.variants[0].name, self._setup.sampling
        measured = self._measurer.start(work, window.measured.finished(), edit) if window.measured else dict
        others: dict[str, Callable[[], pa.Table]] = {}
        if window.patterns:
            others["attention"] = window.patterns.start_table(window.sequences.prompts[window.patterns.tokens])
        if window.estimator:
            others["estimates"] = window.estimator.start_table()
        replies = self._generator(window).sampled(sampling, work.prompt_ids, advance) if sampling else None
        rows = [with_float64(values) for values in window.rows.finished()]  # for their norms
        encoded = start_encoding(rows, self._arrays, work.name_row) if self._arrays else None

        def finish() -> Block:
            lines: dict[str, pa.Table] = (tables() if tables else {}) | measured()
            lines |= {name: arrived() for name, arrived in others.items()}
            if replies:
                lines["draws"] = draws(work, edit, replies)
            elif self._options.generate and self._vocabulary and work.n_owned:
                names, new = [variant.name for variant in window.variants], self._generator(window).greedy()
                lines["generations"] = generations(work, names, new, self._stop_ids, self._vocabulary)
            block = replace(encoded(), tables=lines) if encoded else Block.without_vectors(work.n_rows, lines)
            # On a GPU the previous window finishes after this one starts, and its audit may have met the need.
            if sample and self._auditor.is_due():
                return replace(block, audit=self._auditor.judge(window, sample, block))
            return replace(block, audit=Audit())

        return finish

    def _run_passes(self, window: Window, readers: list[Reader], advance: Advance) -> None:
        if not window.schedule:
            return
        own, resume = window.own_edits, partial(self._resuming, window)
        if window.path:
            own = window.path.edits(window.passes, np.arange(len(window.token_ids)), resume)
        watcher = window.patterns or window.estimator
        around = [watcher.around(window.schedule)] if watcher else []
        with resume(window.first_block) as restoring:
            edits = [*window.common_edits, *restoring, *own]
            window.passes.run_schedule(window.schedule, readers, edits, advance, *around)

    @contextmanager
    def _resuming(self, window: Window, block: int) -> Iterator[list[EditHook]]:
        """Skip the blocks below this one, if the model allows it. Gives the edits that put back what they computed."""
        if not block or REPLAY not in window.passes.fast:
            yield []
            return
        with self._replay_for(window).resuming(block, len(window.variants)) as edit:
            yield [edit]

    def _edit_hooks(self, sequences: WindowSequences, variants: list[Variant]) -> tuple[list[EditHook], list[EditHook]]:
        """The edits that apply to every variant's copy of the sequences, and those that apply to one copy."""
        common = [EditHook.of(change, sequences, range(len(variants))) for change in variants[0].common]
        own = [EditHook.of(change, sequences, range(i, i + 1)) for i, one in enumerate(variants) for change in one.own]
        return common, own

    def _replay_for(self, window: Window) -> Replay:
        """What enters the blocks under the common edits alone. It is kept for the next group on these prompts."""
        key = window.sequences.prompts.tobytes()
        if not self._replay or self._replay[0] != key:
            self._replay = None
            common, _ = self._edit_hooks(window.sequences, window.variants[:1])
            layers = {tap.layer + step for tap in self._setup.edited_taps for step in (0, 1)}
            starts = {*layers, window.passes.anatomy.n_layers}
            self._replay = key, Replay(window.passes, *window.sequences.copied(1), common, starts)
        return self._replay[1]

    def _generator(self, window: Window) -> Generator:
        work, variants, n_new = window.work, window.variants, self._options.generate
        assert self._head
        assert n_new
        sequences = WindowSequences(
            work, np.arange(work.n_owned), dict.fromkeys(range(work.n_owned), np.zeros(n_new, np.int64))
        )
        common, own = self._edit_hooks(sequences, variants)
        return Generator(
            window.passes, self._head, *sequences.copied(len(variants)), common + own, n_new, self._stop_ids
        )
