"""Finding and loading a tokenizer."""

import re
from pathlib import Path
from typing import Any

import transformers

from actdb.ingest.checkpoint import Checkpoint
from actdb.ingest.hub import Files, loading
from actdb.ingest.options import Source
from actdb.store.errors import Error
from actdb.store.files import content_id, file_checksum

_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "tokenizer_config.json")


class TokenizerSource:
    """A tokenizer that is loaded when it is first needed."""

    def __init__(self, files: Files) -> None:
        self._files = files
        self._loaded: Any = None

    @property
    def id(self) -> str:
        return tokenizer_id(self._files.folder)

    def load(self) -> Any:
        if self._loaded is None:
            self._loaded = load_tokenizer(self._files.folder)
        return self._loaded


def find_tokenizer(checkpoint: Checkpoint, named: Source | None) -> Files:
    # Without these files transformers builds an empty tokenizer, and says nothing.
    for place in [Files.find(named, weights=False)] if named else checkpoint.tokenizer_places():
        if any((place.folder / file).exists() for file in _FILES):
            return place
    name = named or checkpoint.name
    raise Error(f"{name} has no tokenizer files. Save the tokenizer there, or name one with --tokenizer.")


def tokenizer_id(folder: Path) -> str:
    """The same for copies of one tokenizer, as each checkpoint of a training has."""
    paths = (path for path in folder.iterdir() if re.search(r"token|vocab|merges|chat_template|\.model$", path.name))
    return content_id({path.name: file_checksum(path) for path in paths if path.is_file()})


def load_tokenizer(folder: Path) -> Any:
    with loading(f"the tokenizer in {folder}"):
        return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)


def tokenizer_of(checkpoint: Checkpoint, named: Source | None = None) -> Any:
    return load_tokenizer(find_tokenizer(checkpoint, named).folder)
