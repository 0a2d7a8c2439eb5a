"""A model's files: a folder, or a revision on the Hugging Face hub."""

import glob
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import huggingface_hub
import transformers
from huggingface_hub.errors import IncompleteSnapshotError

from actdb._util.errors import Error, first_line
from actdb._util.settings import shared_by_threads
from actdb.ingest.models.weight_files import ADAPTER_FILES, files_of, model_file_choices

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"]
_CONFIGS = ["config.json", "adapter_config.json"]
_whole: set[Path] = set()  # snapshots whose weights this process has fetched
# transformers changes torch's default type while it builds a model, so two threads must not do that at once.
_building = threading.Lock()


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
        files = cls(_download(str(source), _SMALL_FILES, ["*/*"]), str(source))
        if weights:
            _ = files.with_weights
        return files

    @cached_property
    def with_weights(self) -> Path:
        """The folder, once any weights that are still on the hub have been fetched."""
        if self.hub_name and self.folder not in _whole:
            _fetch_weights(self.hub_name, self.folder)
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


def _fetch_weights(source: str, folder: Path) -> None:
    """Just the files that will be loaded: many repositories hold their weights in several formats."""
    if (folder / "adapter_config.json").exists():
        choices: tuple[str, ...] = ADAPTER_FILES
    else:
        choices = model_file_choices(folder) if (folder / "config.json").exists() else ()
    for choice in choices:
        paths = files_of(folder, choice)
        if not all(path.exists() for path in paths):
            names = [glob.escape(os.path.relpath(path, folder)) for path in paths]
            # A snapshot's folder is named after its commit, which cannot change meanwhile, as a branch can.
            _download(source, [*_CONFIGS, *names], [], commit=folder.name)
        if all(path.exists() for path in paths):
            _whole.add(folder)
            return


def _download(source: str, wanted: list[str], unwanted: list[str], commit: str | None = None) -> Path:
    name, _, revision = source.partition("@")
    try:
        with _quiet():
            folder = huggingface_hub.snapshot_download(
                name, revision=commit or revision or None, allow_patterns=wanted, ignore_patterns=unwanted
            )
    except IncompleteSnapshotError as error:
        # The hub is out of reach. transformers fetches fewer files than we ask for, and those may be enough.
        return Path(error.snapshot_path)
    except Exception as error:
        to_check = "the name, the revision" if revision else "the name"
        raise Error(
            f"Model {source!r} is not a folder, and the Hugging Face hub did not give it ({first_line(error)}). "
            f"Check {to_check} and the network; a gated model needs: hf auth login"
        ) from None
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
        lines = [line.strip() for line in str(error).splitlines() if line.strip()]
        reason = " ".join(lines[:2]) if first_line(error).endswith(":") else first_line(error)
        raise Error(f"Cannot load {what}: {reason}") from error


@contextmanager
def building(what: str) -> Iterator[None]:
    """The same, around a call that makes a model. The body must not make another."""
    with _building, loading(what):
        yield
