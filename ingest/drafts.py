"""Reading and tokenising for a job's runs, each distinct piece of work once."""

from pathlib import Path

from actdb.ingest.dataset import stage_prompts
from actdb.ingest.keeping import Keeping
from actdb.ingest.plan import Planning, stage_plan
from actdb.ingest.request import Request
from actdb.ingest.tokenized_file import TOKENIZED_FILE
from actdb.ingest.tokenizer import TokenizerSource
from actdb.store.errors import Error
from actdb.store.records import Dataset
from actdb.store.runs import Draft


class Drafter:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._datasets: dict[object, tuple[Dataset, Path]] = {}
        self._drafts: dict[object, Draft] = {}

    def draft(self, request: Request, tokenizer: TokenizerSource, keeping: Keeping) -> Draft:
        options, checkpoint, scored = request.options, request.checkpoint, tuple(request.options.scored)
        verbatim = (*scored, *(keeping.span.columns if keeping.span and keeping.span.kind == "column" else ()))
        source = (
            request.prompts if isinstance(request.prompts, str) else id(request.prompts),
            options.reading,
            verbatim,
        )
        own = (source, tokenizer.id, checkpoint.config.model_type)
        if not (found := self._datasets.get(source) or self._datasets.get(own)):
            folder = self._new_folder()
            found = stage_prompts(request.prompts, options.reading, verbatim, folder, tokenizer.load), folder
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
            self._drafts[key] = Draft(dataset, stage_plan(folder, tokenizer.load(), planning), folder)
        return self._drafts[key]

    def _new_folder(self) -> Path:
        folder = self._folder / str(len(self._datasets) + len(self._drafts))
        folder.mkdir()
        return folder
