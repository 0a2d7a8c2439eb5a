"""Checking and planning a job's runs, before any of them is computed."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pyarrow.compute as pc
import pyarrow.parquet as pq

from actdb._util.errors import Error
from actdb._util.spelling import option
from actdb.ingest.dictionaries import PlacedEncoder, resolve_encoders
from actdb.ingest.edits.changes import naming_edit
from actdb.ingest.edits.features import with_dictionary
from actdb.ingest.edits.positions import StagedPrompts
from actdb.ingest.edits.sweep import Trial, receivers, trials, with_features
from actdb.ingest.edits.syntax import Edit
from actdb.ingest.edits.targets import taps_of, target_at
from actdb.ingest.engines.interface import Setup
from actdb.ingest.engines.vllm.support import check_request
from actdb.ingest.measures import Measure, resolve_measures
from actdb.ingest.models.anatomy import Anatomy, Tap
from actdb.ingest.models.in_memory import InMemory, tokenizer_for
from actdb.ingest.models.model import Model
from actdb.ingest.models.source import ModelSource
from actdb.ingest.models.tokenizer import TokenizerSource
from actdb.ingest.options import IngestOptions
from actdb.ingest.parsing import as_list, parse_indices
from actdb.ingest.plans.row_selection import RowSelection
from actdb.ingest.plans.work import TYPES_FILE
from actdb.ingest.staging.drafts import Drafter
from actdb.ingest.staging.preloading import meanwhile
from actdb.ingest.staging.replies import Replies, check_can_reply
from actdb.ingest.staging.request import Request
from actdb.store.contents.runs import Draft, confirming_name
from actdb.store.files import writing_to
from actdb.store.format.attention import KeptAttention
from actdb.store.format.records import Run
from actdb.store.store import Store


@dataclass(frozen=True)
class StagedRun:
    """A run that has been checked and planned. Nothing of it is in the store yet."""

    request: Request
    setup: Setup
    source: ModelSource
    draft: Draft
    edits: list[Edit]  # those that hold throughout
    trials: list[Trial]  # of a sweep
    replied_to: Draft | None = None  # of a sampled run: its prompts without their replies

    @property
    def longest(self) -> int:
        """The most tokens of a prompt with its completion or continuation."""
        n_later = self.request.options.generate or 0
        if self.draft.plan.completions:
            with pq.ParquetFile(self.draft.folder / "completions.parquet") as file:
                sizes = (pc.list_value_length(batch[0]) for batch in file.iter_batches(columns=["token_ids"]))
                n_later = max(n_later, *(pc.max(own).as_py() - 1 for own in sizes))
        return self.draft.plan.longest + n_later


class Stager:
    def __init__(self, folder: Path, store: Store) -> None:
        self._folder, self._store = folder, store
        self._measures: dict[str, tuple[Measure, ...]] = {}  # by run, so that each notice is given once
        self._encoders: dict[str, tuple[PlacedEncoder, ...]] = {}
        self._drafter = Drafter(folder, store)
        self._anatomies: dict[str, Anatomy] = {}
        self._tokenizers: dict[str, TokenizerSource] = {}

    def stage(self, request: Request, preload: Callable[[], None] | None = None) -> StagedRun:
        """`preload` runs on another thread while the prompts are planned. Of a sampled run, this stages the drawing."""
        if request.sampling:
            self._setup(request)  # so that a mistake in what is to be kept shows before anything is drawn
            request = request.drawing()
        options, checkpoint, setup = request.options, request.checkpoint, self._setup(request)
        edits, anatomy, texts, sweep = [], setup.anatomy, as_list(options.edit), request.sweep
        if sweep:
            texts[-1] = with_features(texts[-1], sweep)
            setup = replace(setup, is_estimated=sweep.is_estimated, receivers=receivers(sweep, anatomy))
        for edit in map(Edit.parse, texts):
            with naming_edit(edit):
                edits.append(with_dictionary(self._store, edit, anatomy))
        found = tokenizer_for(checkpoint, options.tokenizer)
        tokenizer = self._tokenizers.setdefault(found.id, found)
        if preload:
            tokenizer.load()  # transformers' imports must not race
        with writing_to(self._folder), meanwhile(preload) if preload else nullcontext():
            draft = self._drafter.draft(request, tokenizer, RowSelection.of(options))
        if request.reading:
            check_can_reply(draft, options.chat_end)
        prompts = StagedPrompts(draft.folder)
        tried = trials(edits.pop(), sweep, anatomy, prompts.lengths) if sweep else []
        if setup.is_estimated and (held := next((edit for edit in edits if edit.dictionary), None)):
            raise Error(
                f"No gradient goes through edit {str(held)!r}. Leave it out, or use {option('method', 'exact')}."
            )
        all_edits = [*edits, *(trial.edit for trial in tried)]
        edited = _edited_taps(all_edits, anatomy, prompts, goes_on=bool(options.scored or options.generate))
        edited += [target.tap for target in setup.receivers or ()]
        has_types = (draft.folder / TYPES_FILE).exists()
        setup = replace(setup, edited_taps=edited, is_sweep=bool(tried), has_token_types=has_types)
        return _checked(StagedRun(request, setup, ModelSource(checkpoint, tokenizer), draft, edits, tried))

    def stage_reading(self, drawing: StagedRun, replies: Replies, request: Request) -> StagedRun:
        """The run that reads each prompt of a drawing with each of its replies."""
        with writing_to(self._folder):
            draft = self._drafter.draft_replies(request, drawing.source.tokenizer, drawing.draft, replies)
        setup = replace(self._setup(request), edited_taps=drawing.setup.edited_taps)
        return _checked(replace(drawing, request=request, setup=setup, draft=draft, replied_to=drawing.draft))

    def stage_confirming(self, estimated: StagedRun, run: Run, chosen: list[tuple[int, int]]) -> StagedRun:
        """The sweep that runs some of another's estimates exactly. Each is a place among its trials, and a unit."""
        name = confirming_name(run.name)
        # It replaces one that confirmed fewer. It is small, so it is not sharded.
        given: dict[str, Any] = {"replace": True, "shard": None, "dtype": run.recipe["dtype"], "part_tokens": None}
        request = replace(estimated.request, name=name, options=replace(estimated.request.options, **given))
        options = replace(estimated.setup.options, **given)
        setup = replace(estimated.setup, run=name, options=options, is_estimated=False, confirms=run.id)
        tried = [estimated.trials[number].of_unit(unit) for number, unit in sorted(chosen)]
        return replace(estimated, request=request, setup=setup, trials=tried)

    def _setup(self, request: Request) -> Setup:
        """As far as it is known without the prompts."""
        options, checkpoint = request.options, request.checkpoint
        choice, anatomy = RowSelection.of(options).choice, self._anatomy(checkpoint)
        taps = anatomy.taps(options.kept_sites, options.layers)
        if request.name not in self._measures:
            self._measures[request.name] = tuple(resolve_measures(self._store, options, anatomy))
            self._encoders[request.name] = tuple(resolve_encoders(self._store, options, anatomy))
        plain_options = replace(options, model=checkpoint.name, tokenizer=None)
        setup = Setup(request.name, checkpoint.name, anatomy, plain_options, choice, taps, [], is_sweep=False)
        setup = replace(
            setup,
            measures=self._measures[request.name],
            encoders=self._encoders[request.name],
            sampling=request.sampling if request.reading else None,
            attention=_kept_attention(options, anatomy, checkpoint.name),
        )
        if options.engine == "vllm":
            check_request(setup, checkpoint, 0)
        return setup

    def _anatomy(self, model: Model) -> Anatomy:
        if isinstance(model, InMemory):
            return model.anatomy
        if (config := model.config_hash()) not in self._anatomies:
            self._anatomies[config] = Anatomy(model.skeleton(), model.text_config)
        return self._anatomies[config]


def _kept_attention(options: IngestOptions, anatomy: Anatomy, model: str) -> KeptAttention | None:
    if options.attention is None:
        return None
    layers = sorted({*parse_indices(options.layers, anatomy.n_layers)} & {*anatomy.attention_layers})
    try:
        sizes = [anatomy.head_size(layer) for layer in layers]
    except Error:
        sizes = []
    if not sizes:
        raise Error(
            f"The attention of {model} cannot be kept: no heads were found in those layers. Leave out "
            f"{option('attention')}."
        )
    k = None if options.attention == "all" else int(options.attention)
    return KeptAttention(tuple(layers), anatomy.n_heads, k, anatomy.sees_ahead)


def _checked(staged: StagedRun) -> StagedRun:
    if staged.request.options.engine == "vllm":
        check_request(staged.setup, staged.request.checkpoint, staged.longest)
    return staged


def _edited_taps(edits: list[Edit], anatomy: Anatomy, prompts: StagedPrompts, *, goes_on: bool) -> list[Tap]:
    """Where these edits land. Refuses one that cannot. `goes_on`: whether tokens follow the prompts."""
    taps = []
    for edit in edits:
        with naming_edit(edit):
            prompts.positions(edit)  # refuses a position that some prompt lacks
            if edit.positions() == ([], ["after"]) and not goes_on:
                remedy = f"Add {option('score')} or {option('generate')}."
                raise Error(f"Nothing comes after the prompts of this run. {remedy}")
            taps += [edit.dictionary.tap] if edit.dictionary else []
            for tap in taps_of(edit, anatomy):
                taps.append(tap)
                if tap.width:
                    target_at(edit, anatomy, tap, tap.width)  # refuses a head or dimension that is not there
    return list(dict.fromkeys(taps))
