"""Reading and tokenising for a job's runs, each distinct piece of work once, before any weights are touched."""

from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from actdb.ingest.anatomy import Anatomy, Tap
from actdb.ingest.changes import about
from actdb.ingest.dataset import stage_prompts
from actdb.ingest.edits import Edit
from actdb.ingest.engine import Setup
from actdb.ingest.keeping import Keeping
from actdb.ingest.options import as_list
from actdb.ingest.plan import Planning, stage_plan
from actdb.ingest.positions import Prompts
from actdb.ingest.rendering import TOKENIZED_FILE
from actdb.ingest.request import Request
from actdb.ingest.sweep import Trial, trials
from actdb.ingest.targets import taps_of, target_at
from actdb.ingest.tokenizer import find_tokenizer, load_tokenizer, tokenizer_id
from actdb.ingest.vllm_support import check_request
from actdb.store.errors import Error
from actdb.store.files import writing_to
from actdb.store.records import Dataset
from actdb.store.runs import Draft


@dataclass(frozen=True)
class Staged:
    request: Request
    setup: Setup
    draft: Draft
    edits: list[Edit]  # those that hold throughout
    trials: list[Trial]


class Stager:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._datasets: dict[object, tuple[Dataset, Path]] = {}
        self._drafts: dict[object, Draft] = {}
        self._anatomies: dict[str, Anatomy] = {}

    def stage(self, request: Request) -> Staged:
        options, checkpoint = request.options, request.checkpoint
        keeping = Keeping.of(options)
        edits = [Edit.parse(edit) for edit in as_list(options.edit)]
        if (config := checkpoint.config_hash()) not in self._anatomies:
            self._anatomies[config] = Anatomy(checkpoint.skeleton(), checkpoint.text_config)
        anatomy = self._anatomies[config]
        taps = anatomy.taps(options.kept_sites, options.layers)
        tokenizer = find_tokenizer(checkpoint, options.tokenizer)
        with writing_to(self._folder):
            draft = self._draft(request, tokenizer.folder, keeping)
        prompts = Prompts(draft.folder)
        tried = trials(edits.pop(), request.sweep, anatomy, prompts.lengths) if request.sweep else []
        edited: list[Tap] = []
        for edit in (*edits, *(trial.edit for trial in tried)):
            with about(edit):
                prompts.positions(edit)
                if edit.positions() == ([], ["after"]) and not (options.scored or options.generate):
                    raise Error("Nothing comes after the prompts of this run. Add --score or --generate.")
                for tap in taps_of(edit, anatomy):
                    edited.append(tap)
                    if tap.width:
                        target_at(edit, anatomy, tap, tap.width)  # refuses a head or dimension that is not there
        edited = list(dict.fromkeys(edited))
        setup = Setup(request.name, checkpoint, tokenizer, anatomy, options, keeping.choice, taps, edited, bool(tried))
        if options.engine == "vllm":
            check_request(setup, draft.plan.longest)
        return Staged(request, setup, draft, edits, tried)

    def _draft(self, request: Request, tokenizer: Path, keeping: Keeping) -> Draft:
        options, checkpoint, scored = request.options, request.checkpoint, tuple(request.options.scored)
        verbatim = (*scored, *(keeping.span.columns if keeping.span and keeping.span.kind == "column" else ()))
        source = (
            request.prompts if isinstance(request.prompts, str) else id(request.prompts),
            options.reading,
            verbatim,
        )
        own, load = (
            (source, tokenizer_id(tokenizer), checkpoint.config.model_type),
            cache(partial(load_tokenizer, tokenizer)),
        )
        if not (found := self._datasets.get(source) or self._datasets.get(own)):
            folder = self._new_folder()
            found = stage_prompts(request.prompts, options.reading, verbatim, folder, load), folder
            self._datasets[own if (folder / TOKENIZED_FILE).exists() else source] = found
        dataset, prompts = found
        if checkpoint.context and (options.max_tokens or 0) > checkpoint.context:
            raise Error(
                f"max_tokens is {options.max_tokens:,}, and {checkpoint.name} reads at most {checkpoint.context:,}. "
                "Lower it."
            )
        limits = (options.max_tokens, options.truncate, checkpoint.context, checkpoint.text_config.vocab_size)
        encoding = (options.ids_column, options.add_special_tokens)
        planning = Planning(keeping, *limits, *encoding, scored, options.generate or 0)
        if (key := (own, planning)) not in self._drafts:
            folder = self._new_folder()
            for path in prompts.iterdir():
                (folder / path.name).symlink_to(path)
            self._drafts[key] = Draft(dataset, stage_plan(folder, load(), planning), folder)
        return self._drafts[key]

    def _new_folder(self) -> Path:
        folder = self._folder / str(len(self._datasets) + len(self._drafts))
        folder.mkdir()
        return folder
