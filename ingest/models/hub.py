"""A model's files: a folder, or a revision on the Hugging Face hub."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import huggingface_hub
import transformers

from actdb._util.errors import Error, first_line
from actdb._util.settings import shared_by_threads

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"]
_WEIGHTS = ["model*.safetensors", "adapter_model.safetensors"]
_whole: set[Path] = set()  # snapshots whose weights this process has fetched


@dataclass(frozen=True)
class Files:
    folder: Path
    hub_name: str | None = None

    @classmethod
    def find(cls, source: str | os.PathLike[str], *, weights: bool) -> Self:
        if folder := local_folder(source):
            return cls(folder)
        if os.path.isfile(source) or str(source).startswith((".", "/", "~")):  # noqa: PTH113 (Path fails on a long name)
            raise Error(f"Model {str(source)!r} is not a folder. Give the one that save_pretrained wrote.")
        return cls(_download(str(source), weights), str(source))

    @cached_property
    def with_weights(self) -> Path:
        """The folder, once any weights that are still on the hub have been fetched."""
        if self.hub_name and self.folder not in _whole and _download(self.hub_name, True) != self.folder:
            raise Error(f"{self.hub_name} changed on the hub just now. Run the command again.")
        return self.folder

    def here(self) -> "Files":
        """The same files on this machine, which may not be the one that found them."""
        if self.folder.is_dir():
            return Files(self.folder, self.hub_name)
        if not self.hub_name:
            raise Error(
                f"A worker's machine has no folder {self.folder}. Put it on a shared file system, or on the hub."
            )
        return Files.find(self.hub_name, weights=False)


def local_folder(source: str | os.PathLike[str]) -> Path | None:
    path = os.path.expanduser(source)  # noqa: PTH111 (Path fails on an unknown ~name)
    return Path(path).resolve() if os.path.isdir(path) else None  # noqa: PTH112 (and takes "" for ".")


def _download(source: str, weights: bool) -> Path:
    name, _, revision = source.partition("@")
    patterns = _SMALL_FILES + _WEIGHTS if weights else _SMALL_FILES
    try:
        with _quiet():
            folder = huggingface_hub.snapshot_download(
                name, revision=revision or None, allow_patterns=patterns, ignore_patterns=["*/*"]
            )
    except Exception as error:
        to_check = "the name, the revision" if revision else "the name"
        raise Error(
            f"Model {source!r} is not a folder, and the Hugging Face hub did not give it ({first_line(error)}). "
            f"Check {to_check} and the network; a gated model needs: hf auth login"
        ) from None
    if weights:
        _whole.add(Path(folder))
    return Path(folder)


@shared_by_threads
@contextmanager
def _quiet() -> Iterator[None]:
    """Keep transformers from reporting the LM head, left out on purpose, as an unexpected weight."""
    logging = transformers.utils.logging
    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    if not os.isatty(2):
        logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()


@contextmanager
def loading(what: str) -> Iterator[None]:
    """Around a call of a Hugging Face library: keep it quiet, and turn its failures into an `Error`."""
    try:
        with _quiet():
            yield
    except Error:
        raise
    except Exception as error:
        raise Error(f"Cannot load {what}: {first_line(error)}") from error
