"""Reading and tokenising for a job's runs, each distinct piece of work once."""

import sys
import tempfile
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from actdb._util.errors import Error
from actdb.ingest.models.tokenizer import TokenizerSource
from actdb.ingest.plans.plan import PlanSettings, stage_plan
from actdb.ingest.plans.row_selection import RowSelection
from actdb.ingest.prompts.dataset import stage_prompts
from actdb.ingest.prompts.source_id import source_id
from actdb.ingest.prompts.tokenized_file import TOKENIZED_FILE
from actdb.ingest.staging.request import Request
from actdb.ingest.staging.shared_plans import plan_once
from actdb.store.contents.runs import Draft
from actdb.store.files import content_id
from actdb.store.format.records import Dataset
from actdb.store.store import Store

# Another version of any of these may read, render or tokenise otherwise.
_PACKAGES = ("actdb", "duckdb", "jinja2", "pyarrow", "sentencepiece", "tokenizers", "transformers")


class Drafter:
    def __init__(self, folder: Path, store: Store) -> None:
        self._folder, self._store = folder, store
        self._datasets: dict[object, tuple[Dataset, Path]] = {}
        self._drafts: dict[object, Draft] = {}
        self._first_ids: dict[object, str] = {}

    def draft(self, request: Request, tokenizer: TokenizerSource, row_selection: RowSelection) -> Draft:
        options, checkpoint = request.options, request.checkpoint
        limits = (options.max_tokens, options.truncate, checkpoint.context, checkpoint.text_config.vocab_size)
        encoding = (options.ids_column, options.add_special_tokens)
        planning = PlanSettings(row_selection, *limits, *encoding, tuple(options.scored), options.generate or 0)
        # With the prompts, all that decides a draft. The model's type may choose the tokenizer's class.
        settings = (options.reading, planning, tokenizer.id, checkpoint.config.model_type)

        def plan() -> Draft:
            return self._plan(request, tokenizer, planning)

        def shared_key() -> str | None:
            prompts = source_id(request.prompts, options.encoding)
            # The prompts are read once for all of a job's runs, so a file that has changed since is not what we plan.
            if not prompts or self._first_ids.setdefault(_identity(request.prompts), prompts) != prompts:
                return None
            return content_id([prompts, repr(settings), _versions()])

        if (key := (_identity(request.prompts), settings)) not in self._drafts:
            if options.shard is None or options.dry_run:
                self._drafts[key] = plan()
            else:
                self._drafts[key] = plan_once(self._store, request.name, shared_key, plan, self._new_folder())
        return self._drafts[key]

    def _plan(self, request: Request, tokenizer: TokenizerSource, planning: PlanSettings) -> Draft:
        dataset, prompts = self._dataset(request, tokenizer, planning)
        if planning.context and (planning.max_tokens or 0) > planning.context:
            raise Error(
                f"max_tokens is {planning.max_tokens:,}, and {request.checkpoint.name} reads at most "
                f"{planning.context:,}. Lower it."
            )
        folder = self._new_folder()
        for path in prompts.iterdir():
            (folder / path.name).symlink_to(path)
        plan = stage_plan(folder, tokenizer.load(), planning)
        (folder / TOKENIZED_FILE).unlink(missing_ok=True)  # a draft holds only what goes into the store
        return Draft(dataset, plan, folder)

    def _dataset(self, request: Request, tokenizer: TokenizerSource, planning: PlanSettings) -> tuple[Dataset, Path]:
        """Plain texts serve every tokenizer. Chats, windows and ids serve only their own."""
        reading, span = request.options.reading, planning.row_selection.span
        verbatim = (*planning.scored, *(span.columns if span and span.kind == "column" else ()))
        source = (_identity(request.prompts), reading, verbatim)
        own = (source, tokenizer.id, request.checkpoint.config.model_type)
        if not (found := self._datasets.get(source) or self._datasets.get(own)):
            folder = self._new_folder()
            found = stage_prompts(request.prompts, reading, verbatim, folder, tokenizer.load), folder
            self._datasets[own if (folder / TOKENIZED_FILE).exists() else source] = found
        return found

    def _new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self._folder))


def _identity(prompts: object) -> object:
    return prompts if isinstance(prompts, str) else id(prompts)


def _versions() -> dict[str, str]:
    # Python's own version decides what a regex matches, and how a text is spelt for a dataset's id.
    found = {"python": f"{sys.version_info.major}.{sys.version_info.minor}"}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found
