"""Finding and loading a tokenizer."""

import copy
import os
import re
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import transformers
import xxhash

from actdb._util.errors import Error
from actdb._util.spelling import option
from actdb.ingest.models.checkpoint import Checkpoint
from actdb.ingest.models.hub import Files, loading
from actdb.ingest.models.model import Model
from actdb.ingest.options import NameOrPath
from actdb.store.files import file_checksum, read_json
from actdb.store.local import content_id

_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "tokenizer_config.json")
_DECIDING_FILE = re.compile(r"token|vocab|merges|chat_template|\.(model|codes|spm)$")


class TokenizerSource:
    """A tokenizer's files, loaded when they are first needed, or a tokenizer that the user holds."""

    def __init__(self, files: Files | None, loaded: Any = None) -> None:
        self._files, self._loaded = files, loaded

    @classmethod
    def first_of(cls, places: list[Files], name: object) -> Self:
        # Without these files transformers builds an empty tokenizer, and says nothing.
        for place in places:
            if any((place.folder / file).exists() for file in _FILES):
                return cls(place)
        raise Error(f"{name} has no tokenizer files. Save the tokenizer there, or name one with {option('tokenizer')}.")

    @cached_property
    def id(self) -> str:
        """The same for copies of one tokenizer, as each checkpoint of a training has."""
        return _files_id(self._files.folder) if self._files else _loaded_id(self._loaded)

    def load(self) -> Any:
        if self._loaded is None and self._files:
            self._loaded = load_tokenizer(self._files.here().folder)
        return self._loaded

    def settle(self) -> None:
        """Read the files now, or copy the user's tokenizer, so that they may change or go."""
        if not self._files:
            self._loaded = copy.deepcopy(self._loaded)
        self.load()
        _ = self.id

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker in another process loads the files for itself, if it needs them."""
        return type(self), (self._files, None if self._files else self._loaded)


def find_tokenizer(model: Model, given: Any) -> TokenizerSource:
    if isinstance(given, transformers.PreTrainedTokenizerBase):
        return TokenizerSource(None, given)
    if isinstance(given, str | os.PathLike):
        return TokenizerSource.first_of([Files.find(given, weights=False)], given)
    if given is not None:
        raise Error(f"tokenizer cannot be a {type(given).__name__}. Give a transformers tokenizer, or its folder.")
    return TokenizerSource.first_of(model.tokenizer_places() if isinstance(model, Checkpoint) else [], model.name)


def load_tokenizer(folder: Path) -> Any:
    with loading(f"the tokenizer in {folder}"):
        return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)


def tokenizer_of(checkpoint: Checkpoint, named: NameOrPath | None = None) -> Any:
    return find_tokenizer(checkpoint, named).load()


def _files_id(folder: Path) -> str:
    paths = [path for path in folder.iterdir() if _DECIDING_FILE.search(path.name)]
    paths += folder.glob("additional_chat_templates/*")
    checksums = {str(path.relative_to(folder)): file_checksum(path) for path in paths if path.is_file()}
    # A model's config beside them may choose the tokenizer's class.
    config = read_json(folder / "config.json") if (folder / "config.json").is_file() else None
    kinds = [config.get("model_type"), config.get("tokenizer_class")] if isinstance(config, dict) else []
    return content_id([checksums, kinds])


def _loaded_id(tokenizer: Any) -> str:
    rules = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else repr(sorted(tokenizer.get_vocab().items()))
    # Its repr leaves out switches such as split_special_tokens.
    switches = {name: value for name, value in vars(tokenizer).items() if isinstance(value, bool)}
    digest = xxhash.xxh3_128_hexdigest(rules.encode())
    return content_id([digest, repr(tokenizer), repr(tokenizer.chat_template), switches])
