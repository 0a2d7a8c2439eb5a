"""Reading and tokenising for a job's runs, each distinct piece of work once."""

import sys
import tempfile
from contextlib import suppress
from dataclasses import replace
from importlib import metadata
from pathlib import Path

from actdb._util.errors import Error, notify
from actdb.ingest.models.tokenizer import TokenizerSource
from actdb.ingest.plans.batches import PlanSettings
from actdb.ingest.plans.plan import find_unusable, stage_plan
from actdb.ingest.plans.row_selection import RowSelection
from actdb.ingest.prompts.dataset import none_usable, stage_prompts, stage_without
from actdb.ingest.prompts.side_files import SIDE_FILES, TOKENIZED_FILE
from actdb.ingest.prompts.skipping import noting_skipped
from actdb.ingest.prompts.source_id import source_id
from actdb.ingest.staging.replies import Replies, stage_replies
from actdb.ingest.staging.request import Request
from actdb.ingest.staging.shared_plans import plan_once
from actdb.ingest.tokenizing import BadPrompt
from actdb.store.contents.runs import Draft
from actdb.store.format.records import Dataset, Plan
from actdb.store.local import content_id
from actdb.store.store import Store

# Another version of any of these may read, render or tokenise otherwise.
_PACKAGES = ("actdb", "duckdb", "jinja2", "openpyxl", "pyarrow", "sentencepiece", "tokenizers", "transformers")


class Drafter:
    """Makes each request's draft in a temporary folder. Requests that would get the same draft share one."""

    def __init__(self, folder: Path, store: Store) -> None:
        self._folder, self._store = folder, store
        self._datasets: dict[object, tuple[Dataset, Path]] = {}
        self._drafts: dict[object, Draft] = {}
        self._first_ids: dict[object, str] = {}  # each source's hash when this job first saw it

    def draft(self, request: Request, tokenizer: TokenizerSource, row_selection: RowSelection) -> Draft:
        options, checkpoint = request.options, request.checkpoint
        settings = PlanSettings.of(options, row_selection, checkpoint.context, checkpoint.text_config.vocab_size)
        settings = replace(settings, is_sampled=bool(request.reading))
        # These and the prompts decide a draft. The model's type is here since it may choose the tokenizer's class.
        inputs = (options.reading, settings, tokenizer.id, checkpoint.config.model_type)

        def plan() -> Draft:
            return self._plan(request, tokenizer, settings)

        def shared_key() -> str | None:
            prompts_id = source_id(request.prompts, options.encoding)
            if not prompts_id:
                return None
            # The prompts are read once for all of a job's runs, so a file that has changed since is not what we plan.
            if self._first_ids.setdefault(_identity(request.prompts), prompts_id) != prompts_id:
                return None
            return content_id([prompts_id, repr(inputs), _versions()])

        key = (_identity(request.prompts), inputs, _named_columns(request))
        if key not in self._drafts:
            if options.shard is None or options.dry_run or request.reading:
                self._drafts[key] = plan()
            else:
                self._drafts[key] = plan_once(self._store, request.name, shared_key, plan, self._new_folder())
        return self._named(self._drafts[key], options.dataset, is_new=not options.replace)

    def _named(self, draft: Draft, name: str | None, *, is_new: bool) -> Draft:
        """The name goes into the id, or prompts that the store has already would keep their old one."""
        if name is None:
            return draft
        dataset = replace(draft.dataset, name=name, id=content_id([draft.dataset.id, name]))
        stored = self._store.contents().datasets
        if is_new and dataset.id not in stored and any(other.name == name for other in stored.values()):
            notify(f"Other prompts have the name {name!r}, so these are shown as '{name}-{dataset.id:.6}'.")
        return replace(draft, dataset=dataset)

    def draft_replies(self, request: Request, tokenizer: TokenizerSource, prompts: Draft, replies: Replies) -> Draft:
        options, checkpoint, folder = request.options, request.checkpoint, self._new_folder()
        dataset = stage_replies(prompts, replies, tokenizer.load(), checkpoint.stop_ids(), folder)
        settings = PlanSettings.of(
            options, RowSelection.of(options), checkpoint.context, checkpoint.text_config.vocab_size
        )
        plan = stage_plan(folder, tokenizer.load(), replace(settings, max_tokens=None, truncate=False, keeps_end=False))
        return _draft(dataset, plan, folder)

    def _plan(self, request: Request, tokenizer: TokenizerSource, settings: PlanSettings) -> Draft:
        dataset, prompts = self._dataset(request, tokenizer)
        if settings.context and (settings.max_tokens or 0) > settings.context:
            raise Error(
                f"max_tokens is {settings.max_tokens:,}, and {request.checkpoint.name} reads at most "
                f"{settings.context:,}. Lower it."
            )
        folder = self._new_folder()
        for path in prompts.iterdir():
            (folder / path.name).symlink_to(path)
        try:
            plan = stage_plan(folder, tokenizer.load(), settings)
        except BadPrompt:
            if not request.options.skip_bad:
                raise
            # Prompts are numbered without gaps, so those that are left make a dataset of their own.
            folder = self._new_folder()
            with noting_skipped(folder, allowed=True, earlier=prompts) as skipped:
                bad = find_unusable(prompts, tokenizer.load(), settings, skipped)
            if len(bad) == dataset.n_prompts:
                raise none_usable(skipped.first) from None
            dataset = stage_without(dataset, prompts, bad, folder)
            plan = stage_plan(folder, tokenizer.load(), settings)
        return _draft(dataset, plan, folder)

    def _dataset(self, request: Request, tokenizer: TokenizerSource) -> tuple[Dataset, Path]:
        """A dataset of plain texts serves every tokenizer. One of chats, windows or ids serves only its own."""
        prompt_options = request.options.reading
        verbatim, fields = _named_columns(request)
        any_tokenizer = (_identity(request.prompts), prompt_options, verbatim, fields)
        this_tokenizer = (any_tokenizer, tokenizer.id, request.checkpoint.config.model_type)
        for key in (any_tokenizer, this_tokenizer):
            if key in self._datasets:
                return self._datasets[key]
        folder = self._new_folder()
        dataset = stage_prompts(request.prompts, prompt_options, verbatim, folder, tokenizer.load, fields)
        used_tokenizer = (folder / TOKENIZED_FILE).exists()
        self._datasets[this_tokenizer if used_tokenizer else any_tokenizer] = dataset, folder
        return dataset, folder

    def _new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self._folder))


def _draft(dataset: Dataset, plan: Plan, folder: Path) -> Draft:
    for name in SIDE_FILES:  # a draft holds only what goes into the store
        (folder / name).unlink(missing_ok=True)
    return Draft(dataset, plan, folder)


def _named_columns(request: Request) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Completions and values to search for, which stay text even if they spell numbers; and a span's columns."""
    options = (request.reading or request).options
    span = RowSelection.of(options).span
    fields = tuple(span.columns) if span else ()
    return (*options.scored, *(fields if span and span.kind == "column" else ())), fields


def _identity(prompts: object) -> object:
    """A cache key for a source within one job: a path's text, or else which object it is."""
    return prompts if isinstance(prompts, str) else id(prompts)


def _versions() -> dict[str, str]:
    # Python's own version decides what a regex matches, and how a text is spelt for a dataset's id.
    found = {"python": f"{sys.version_info.major}.{sys.version_info.minor}"}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found
