"""Finding a model's files, and telling its weights from any others."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import huggingface_hub
import safetensors
import torch
import transformers
import xxhash

from actdb.store.errors import Error, first_line, listing
from actdb.store.files import content_id, read_json, write_json

_FINGERPRINT_VERSION = 1
_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"]
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "tokenizer_config.json")
_IDLE_CONFIG_KEYS = {
    "transformers_version",
    "_name_or_path",
    "architectures",
    "dtype",
    "torch_dtype",
    "use_cache",
}


@dataclass(frozen=True)
class Checkpoint:
    name: str
    folder: Path

    @classmethod
    def find(cls, model: str | os.PathLike[str], *, weights: bool = True) -> Self:
        folder = _locate(model, [*_SMALL_FILES, *(["model*.safetensors"] if weights else [])])
        if (folder / "adapter_config.json").exists():
            raise Error(f"{model} is a PEFT adapter. Merge it into its base model and save that.")
        if not (folder / "config.json").exists():
            raise Error(f"{model} has no config.json. Give a folder that save_pretrained wrote.")
        return cls(folder.name if Path(model).expanduser().is_dir() else str(model), folder)

    @cached_property
    def config(self) -> Any:
        with _loading(f"the config of {self.name}"):
            config = transformers.AutoConfig.from_pretrained(self.folder, trust_remote_code=False)
        if getattr(config, "is_encoder_decoder", False):
            raise Error(f"{self.name} is an encoder-decoder model. Give a decoder or an encoder.")
        return config

    @property
    def text_config(self) -> Any:
        return self.config.get_text_config()

    def config_hash(self) -> str:
        raw = read_json(self.folder / "config.json")
        return content_id({key: value for key, value in raw.items() if key not in _IDLE_CONFIG_KEYS})

    def fingerprint(self) -> str:
        """A hash over the tensors, the same however they are divided into files."""
        tensors: dict[str, str] = {}
        for path in self._weight_files():
            with _loading(str(path)):
                tensors |= _tensor_hashes(path)
        return content_id([_FINGERPRINT_VERSION, tensors])

    def skeleton(self) -> torch.nn.Module:
        """The model's modules, with no weights."""
        with _loading(self.name), torch.device("meta"):
            model: torch.nn.Module = transformers.AutoModel.from_config(self.config, trust_remote_code=False)
        return model

    def load(self, dtype: torch.dtype) -> torch.nn.Module:
        """The model without its LM head."""
        # The fused attention kernel has no soft cap, and some versions of transformers drop it in silence.
        capped = getattr(self.text_config, "attn_logit_softcapping", None)
        with _loading(self.name):
            model, report = transformers.AutoModel.from_pretrained(
                self.folder,
                dtype=dtype,
                use_safetensors=True,
                trust_remote_code=False,
                output_loading_info=True,
                attn_implementation="eager" if capped else None,
            )
        missing = sorted(key for key in report["missing_keys"] if not key.startswith("pooler."))
        if missing:
            raise Error(f"{self.name} has no weights for {listing(missing, 3)}, which would be random. Save it again.")
        loaded: torch.nn.Module = model.eval().requires_grad_(False)
        return loaded

    def _weight_files(self) -> list[Path]:
        single, index = self.folder / "model.safetensors", self.folder / "model.safetensors.index.json"
        if single.exists():
            return [single]
        if index.exists():
            return [self.folder / name for name in sorted(set(read_json(index)["weight_map"].values()))]
        raise Error(
            f"{self.name} has no model.safetensors, and actdb never loads pickled weights. "
            "Load the model yourself and call save_pretrained."
        )


def load_tokenizer(source: str | os.PathLike[str]) -> Any:
    folder = _locate(source, _SMALL_FILES)
    # Without these files transformers builds an empty tokenizer, and says nothing.
    if not any((folder / name).exists() for name in _TOKENIZER_FILES):
        raise Error(f"{source} has no tokenizer files. Save the tokenizer there, or name one with --tokenizer.")
    with _loading(f"the tokenizer of {source}"):
        return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)


def _locate(model: str | os.PathLike[str], patterns: list[str]) -> Path:
    if str(model) and Path(model).expanduser().is_dir():
        return Path(model).expanduser().resolve()
    name, _, revision = str(model).partition("@")
    try:
        with _quiet():
            folder = huggingface_hub.snapshot_download(
                name, revision=revision or None, allow_patterns=patterns, ignore_patterns=["*/*"]
            )
    except Exception as error:
        raise Error(
            f"Model {str(model)!r} is not a folder, and the Hugging Face hub did not give it ({first_line(error)}). "
            "Check the name and the network; a gated model needs: hf auth login"
        ) from None
    return Path(folder)


def _tensor_hashes(path: Path) -> dict[str, str]:
    status = path.stat()
    key = [_FINGERPRINT_VERSION, str(path.resolve()), status.st_ino, status.st_size, status.st_ctime_ns]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "actdb", f"{content_id(key)}.json")
    with suppress(Error):
        return dict(read_json(cache))
    # A file this new could be overwritten again without its timestamp moving.
    settled = time.time() - status.st_ctime > 2
    hashes = {}
    with safetensors.safe_open(path, "pt") as file:
        for name in file.keys():  # noqa: SIM118 (not a dict)
            tensor = file.get_tensor(name)
            digest = xxhash.xxh3_128_hexdigest(tensor.reshape(-1).view(torch.uint8).numpy())
            hashes[name] = f"{tensor.dtype} {list(tensor.shape)} {digest}"
    if settled:
        with suppress(OSError):
            cache.parent.mkdir(parents=True, exist_ok=True)
            write_json(cache, hashes)
    return hashes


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
def _loading(what: str) -> Iterator[None]:
    try:
        with _quiet():
            yield
    except Exception as error:
        raise Error(f"Cannot load {what}: {first_line(error)}") from error
