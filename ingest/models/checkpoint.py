"""A checkpoint: a model's config and weights, and any adapter."""

import copy
import os
import re
import threading
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import safetensors
import torch
import transformers

from actdb._util.errors import Error, listing
from actdb.ingest.models.adapter import Adapter
from actdb.ingest.models.fingerprint import fingerprint
from actdb.ingest.models.hub import Files, loading, local_folder
from actdb.ingest.models.model import Model, hash_config
from actdb.ingest.options import NameOrPath, as_list
from actdb.store.files import read_json
from actdb.store.local import content_id

_TRAINER_STEP = re.compile(r"checkpoint-(\d{1,15})")
# transformers changes torch's default type while it builds a model, so two threads must not do that at once.
_building = threading.Lock()


@dataclass(frozen=True)
class Checkpoint(Model):
    name: str
    files: Files  # of the base, if there is an adapter
    adapter: Adapter | None = None
    step: int | None = None

    @classmethod
    def find(cls, model: NameOrPath, base: NameOrPath | None = None, *, weights: bool = True) -> Self:
        """Without `weights`, a hub's are fetched only when they are needed."""
        files, adapter = Files.find(model, weights=weights), None
        name, step = name_and_step(model)
        if (files.folder / "adapter_config.json").exists():
            adapter = Adapter(name, files)
            model, files = adapter.find_base(base, weights=weights)
        if not (files.folder / "config.json").exists():
            raise Error(f"{model} has no config.json. Give a folder that save_pretrained wrote.")
        return cls(name, files, adapter, step)

    @cached_property
    def config(self) -> Any:
        with loading(f"the config of {self.name}"):
            config = transformers.AutoConfig.from_pretrained(self.files.folder, trust_remote_code=False)
        if getattr(config, "is_encoder_decoder", False):
            raise Error(f"{self.name} is an encoder-decoder model. Give a decoder or an encoder.")
        return config

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker in another process reads the config for itself."""
        return type(self), (self.name, self.files, self.adapter, self.step)

    def stop_ids(self) -> list[int]:
        path = self.files.folder / "generation_config.json"
        own = read_json(path).get("eos_token_id") if path.exists() else None
        return sorted(as_list(getattr(self.text_config, "eos_token_id", None) if own is None else own))

    def tokenizer_places(self) -> list[Files]:
        """Where its tokenizer may be. A Trainer often saves that once, above the checkpoints."""
        own = (self.adapter or self).files
        above = [Files(own.folder.parent)] if _TRAINER_STEP.fullmatch(own.folder.name) else []
        return [own, *above, self.files]

    def config_hash(self) -> str:
        return hash_config(read_json(self.files.folder / "config.json"))

    def here(self) -> "Checkpoint":
        adapter = self.adapter and Adapter(self.adapter.name, self.adapter.files.here())
        return Checkpoint(self.name, self.files.here(), adapter, self.step)

    def weight_files(self) -> list[Path]:
        folder = self.files.with_weights
        single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
        if single.exists():
            return [single]
        if index.exists():
            return [folder / name for name in sorted(set(read_json(index)["weight_map"].values()))]
        raise Error(
            f"{self.name} has no model.safetensors, and actdb never loads pickled weights. "
            "Load the model yourself and call save_pretrained."
        )

    def tensor_shapes(self) -> dict[str, list[int]]:
        shapes: dict[str, list[int]] = {}
        for path in self.weight_files():
            with loading(str(path)), safetensors.safe_open(path, "pt") as file:
                shapes |= {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118 (not a dict)
        return shapes

    def base_fingerprint(self) -> str:
        return fingerprint(self.weight_files())

    def fingerprint(self) -> str:
        base = self.base_fingerprint()
        return content_id([base, self.adapter.fingerprint()]) if self.adapter else base

    def check_unchanged(self, weights: str) -> None:
        if self.fingerprint() != weights:
            raise Error(
                f"The weights of {self.name} changed while they were loading, or differ between machines. "
                "Run the command again."
            )

    def skeleton(self) -> torch.nn.Module:
        """The model's modules, with no weights and no head."""
        with _building, loading(self.name), torch.device("meta"):
            model: torch.nn.Module = transformers.AutoModel.from_config(self.config, trust_remote_code=False)
        return model

    def load(self, dtype: torch.dtype, head: bool, **options: Any) -> Any:
        """The base model, with or without its LM head."""
        kind = transformers.AutoModelForCausalLM if head else transformers.AutoModel
        with _building, loading(self.name):
            model, report = kind.from_pretrained(
                self.files.with_weights,
                dtype=dtype,
                use_safetensors=True,
                trust_remote_code=False,
                output_loading_info=True,
                attn_implementation="eager" if self.needs_eager_attention else None,
                **options,
            )
        missing = sorted(key for key in report["missing_keys"] if not key.startswith("pooler."))
        if missing:
            raise Error(f"{self.name} has no weights for {listing(missing, 3)}, which would be random. Save it again.")
        return model.eval().requires_grad_(False)

    def load_copy(self) -> Any:
        return self.load(torch.float32, True)

    def load_ends(self, blocks: str) -> Any:
        """Loaded as a model of no blocks, so that transformers itself finds and ties the weights that are left."""
        if self.adapter and any(f".{blocks}." not in name for name in self.adapter.weight_names()):
            raise Error(f"Adapter {self.name} may change the head or the norm. Merge it, and ingest that.")
        config = copy.deepcopy(self.config)
        config.get_text_config().num_hidden_layers = 0
        if getattr(config.get_text_config(), "layer_types", None):
            config.get_text_config().layer_types = []
        return self.load(torch.float32, True, config=config)


def timeline(model: NameOrPath, *, wants_one: bool) -> list[NameOrPath]:
    """A Trainer's checkpoints in step order, then any final model. Anything else stands for itself.

    With `wants_one`, a folder that has a final model stands for just that.
    """
    folder = local_folder(model)
    if folder is None:
        return [model]
    matches = {path: _TRAINER_STEP.fullmatch(path.name) for path in folder.iterdir() if path.is_dir()}
    steps = {path: int(match[1]) for path, match in matches.items() if match}
    found: list[NameOrPath] = [*sorted(steps, key=lambda path: (steps[path], path))]
    if any((folder / name).exists() for name in ("config.json", "adapter_config.json")):
        return [model] if wants_one else [*found, model]
    return found or [model]


def name_and_step(model: NameOrPath) -> tuple[str, int | None]:
    """What `runs` shows as the checkpoint, and its training step if its name or a Trainer's state gives one."""
    if local_folder(model) is None:
        match = re.search(r"@.*?step[-_]?(\d{1,15})", str(model))
        return str(model), int(match[1]) if match else None
    folder = Path(os.path.abspath(os.path.expanduser(model)))  # noqa: PTH100, PTH111 (a link keeps its own name)
    if match := _TRAINER_STEP.fullmatch(folder.name):
        return f"{folder.parent.name}/{folder.name}", int(match[1])
    state = read_json(folder / "trainer_state.json") if (folder / "trainer_state.json").exists() else None
    step = state.get("global_step") if isinstance(state, dict) else None
    return folder.name, step if isinstance(step, int) else None
