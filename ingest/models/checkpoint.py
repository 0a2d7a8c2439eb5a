"""A checkpoint: a model's config and weights, and any adapter."""

import copy
import os
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
import transformers

from actdb._util.errors import Error, first_line, notify
from actdb._util.spelling import option
from actdb.ingest.models.adapter import Adapter
from actdb.ingest.models.attaching import attach, changes_ends, vocabulary_size
from actdb.ingest.models.classes import count_layers, find_blocks, with_head, without_head
from actdb.ingest.models.fingerprint import fingerprint
from actdb.ingest.models.hooks import body_of, device_of
from actdb.ingest.models.hub import Files, building, loading, local_folder
from actdb.ingest.models.known_folders import Folders
from actdb.ingest.models.leftovers import (
    check_missing,
    check_scaled,
    check_shapes,
    check_unquantised,
    check_unused,
    is_unread,
)
from actdb.ingest.models.model import Model, hash_config, named_quantization
from actdb.ingest.models.weight_files import (
    MODEL_FILES,
    find_weights,
    is_wrapped,
    model_file_choices,
    read_tensors,
    unwrapped,
)
from actdb.ingest.options import NameOrPath
from actdb.ingest.parsing import as_list
from actdb.store.files import read_json
from actdb.store.local import content_id

_TRAINER_STEP = re.compile(r"checkpoint-(\d{1,15})")
_WITH_HEAD = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")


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
            has_own_weights = any((files.folder / choice).exists() for choice in MODEL_FILES)
            own, (model, files) = files.folder, adapter.find_base(base, weights=weights)
            if has_own_weights and base is None and files.folder.resolve() != own.resolve():
                notify(
                    f"{name} holds a whole model beside its adapter. The adapter goes on {model}, which it names. "
                    f"To put it on that whole model, name the folder in {option('base_model')} too."
                )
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

    @cached_property
    def text_config(self) -> Any:
        """With the vocabulary that an adapter leaves it."""
        config = self.config.get_text_config()
        if self.adapter and (changes_ends(self.adapter) or self.adapter.settings.get("trainable_token_indices")):
            config = copy.copy(config)
            config.vocab_size = vocabulary_size(self.adapter, self.skeleton())
        return config

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker in another process reads the config for itself."""
        return type(self), (self.name, self.files, self.adapter, self.step)

    def stop_ids(self) -> list[int]:
        path = self.files.folder / "generation_config.json"
        own = read_json(path).get("eos_token_id") if path.exists() else None
        return sorted(as_list(getattr(self.text_config, "eos_token_id", None) if own is None else own))

    def folders(self) -> list[Folders]:
        own = (self.adapter or self).files
        base = self.files.hub_name or str(self.files.folder)
        return [] if own.hub_name else [(str(own.folder), base if self.adapter else None)]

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
        return find_weights(self.name, folder, model_file_choices(folder))

    def tensors(self) -> dict[str, torch.Tensor]:
        """As the files have them."""
        return read_tensors(self.weight_files())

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

    def skeleton(self) -> Any:
        """The model's modules, with no weights and no head."""
        with building(self.name), torch.device("meta"):
            return body_of(without_head(self.config)._from_config(copy.deepcopy(self.config)))

    def load(self, dtype: torch.dtype, head: bool, **options: Any) -> Any:
        """The base model, with or without its LM head."""
        if head:
            self._check_has_head()
        tensors = self.tensors()
        model, unused = self._load(self.config, tensors, dtype, head, options)
        check_unused(self.name, model, unused, tensors)
        if self.quantization and model._forward_pre_hooks:
            # compressed-tensors unpacks its weights in the whole model's first pass, and we run the body alone.
            with loading(self.name), torch.no_grad():
                model(input_ids=torch.zeros(1, 1, dtype=torch.long, device=device_of(model)), use_cache=False)
        return model

    def _load(
        self, config: Any, tensors: dict[str, torch.Tensor], dtype: torch.dtype, head: bool, options: dict[str, Any]
    ) -> tuple[Any, list[str]]:
        """Also gives the names of the weights that found no place."""
        if self.quantization:
            check_scaled(self.name, tensors)
        else:
            check_unquantised(self.name, tensors, named_quantization(config))
        # A quantiser's settings name modules by their paths in the class that was saved.
        is_whole = head or (self.quantization and self.was_saved_with_head)
        kind = (with_head(config) if is_whole else None) or without_head(config)
        renamed = unwrapped(self.name, tensors) if any(map(is_wrapped, tensors)) else None
        attention = "eager" if self.needs_eager_attention else None
        with building(self.name):
            try:
                model, report = kind.from_pretrained(
                    None if renamed else self.files.with_weights,
                    state_dict=renamed,
                    config=config,
                    dtype=dtype,
                    use_safetensors=self.weight_files()[0].suffix == ".safetensors",
                    weights_only=True,
                    use_kernels=False,  # those are code from the hub
                    output_loading_info=True,
                    ignore_mismatched_sizes=True,  # so that we can name them
                    attn_implementation=attention,
                    **options,
                )
            except ImportError as error:
                if not self.quantization:
                    raise
                raise Error(
                    f"{self.name} is quantised with {self.quantization}, and a package for that is missing. "
                    f"{first_line(error)}"
                ) from None
        check_shapes(self.name, report["mismatched_keys"])
        # Some families' rules for renaming their weights fit only the class that has the head.
        if not is_whole and self.was_saved_with_head and not all(map(is_unread, report["missing_keys"])):
            del model
            return self._load(config, tensors, dtype, True, options)
        check_missing(self.name, report["missing_keys"])
        return model.eval().requires_grad_(False), list(report["unexpected_keys"])

    @property
    def was_saved_with_head(self) -> bool:
        return any(kind.endswith(_WITH_HEAD) for kind in self.config.architectures or ())

    def load_copy(self) -> Any:
        return self.load(torch.float32, True)

    def load_ends(self, blocks: str) -> Any:
        """Loaded as a model of no blocks, so that transformers itself finds and ties the weights that are left."""
        self._check_has_head()
        if self.adapter and changes_ends(self.adapter):  # PEFT cannot put it on a model that lacks its blocks
            model = self.load(torch.float32, True)
            attach(self.adapter, model)
            del model.get_submodule(find_blocks(model, count_layers(self.text_config)))[:]
            return model
        config = copy.deepcopy(self.config)
        text_config, n_layers = config.get_text_config(), count_layers(self.text_config)
        for key, value in list(vars(text_config).items()):
            if "layer" in key and isinstance(value, list) and len(value) == n_layers:
                setattr(text_config, key, [])
        text_config.num_hidden_layers = 0
        return self._load(config, self.tensors(), torch.float32, True, {})[0]

    def _check_has_head(self) -> None:
        if with_head(self.config) is None:
            raise Error(f"{self.name} has no LM head: no {self.config.model_type} model does. Use a decoder.")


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


def names_a_trainers_step(name: str) -> bool:
    """Such a name looks like one on the hub, and is none."""
    return bool(_TRAINER_STEP.fullmatch(name.rpartition("/")[2]))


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
