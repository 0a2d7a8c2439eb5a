"""Models that are in memory before a job begins: from `actdb.load_model`, or the user's own."""

import copy
import json
import os
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

import torch
import transformers

from actdb._util.devices import choose_device
from actdb._util.errors import Error, listing
from actdb.ingest.loaded import LoadedModel
from actdb.ingest.models.anatomy import Anatomy
from actdb.ingest.models.borrowing import borrowed, strip
from actdb.ingest.models.checkpoint import Checkpoint, name_and_step, timeline
from actdb.ingest.models.head_hash import hash_head
from actdb.ingest.models.held_weights import fingerprint_held
from actdb.ingest.models.hooks import body_of, device_of
from actdb.ingest.models.hub import Files, loading, local_folder
from actdb.ingest.models.known_folders import Folders
from actdb.ingest.models.loading import Loader
from actdb.ingest.models.model import Model, hash_config
from actdb.ingest.models.tokenizer import TokenizerSource, find_tokenizer
from actdb.ingest.options import NameOrPath, RunOptions
from actdb.ingest.parsing import as_list, dtype_name

# What DTensor (FSDP2, tensor parallelism), FSDP and DeepSpeed's ZeRO-3 put on a parameter.
_MARKS_OF_SHARDS = ("placements", "_fsdp_flattened", "_is_flat_param", "ds_id")


@dataclass(eq=False, repr=False)
class InMemory(Model):
    """Its fingerprint is taken when this object is made, so it serves only while the weights stay as they are."""

    module: Any
    name: str
    step: int | None
    weights: str
    hashed_config: str
    stops: list[int]
    tokenizer: TokenizerSource | None
    own_folders: list[Folders]
    saved_quantization: str | None = None  # a quantiser that widens the weights takes its name out of the config
    is_from_files: bool = False  # whether its fingerprint is that of the files that it was loaded from
    adapter = None

    @property
    def config(self) -> Any:
        return self.module.config

    @property
    def quantization(self) -> str | None:
        return self.saved_quantization or super().quantization

    @property
    def device(self) -> torch.device:
        return device_of(self.module)

    @property
    def dtype(self) -> str:
        return str(self.module.dtype).removeprefix("torch.")

    @cached_property
    def anatomy(self) -> Anatomy:
        return Anatomy(self.skeleton(), self.text_config)

    def fingerprint(self) -> str:
        return self.weights

    def config_hash(self) -> str:
        return self.hashed_config

    def folders(self) -> list[Folders]:
        return self.own_folders

    def head_hash(self) -> str | None:
        return None if self.is_from_files else hash_head(self.module, self.anatomy, self.dtype)

    def stop_ids(self) -> list[int]:
        return self.stops

    def here(self) -> Model:
        return self

    def skeleton(self) -> Any:
        return body_of(self.module)

    def default_dtype(self, *, on_gpu: bool) -> str:
        return self.dtype

    def load_copy(self) -> Any:
        return self._copy({})

    def load_ends(self, blocks: str) -> Any:
        return self._copy({id(self.skeleton().get_submodule(blocks)): torch.nn.ModuleList()})

    def _copy(self, replaced: dict[int, Any]) -> Any:
        if self.module.get_output_embeddings() is None:
            raise Error(f"{self.name} has no LM head. Give the model that has it, such as an AutoModelForCausalLM.")
        with self.borrowed(), loading(f"a copy of {self.name}"):
            for module in self.module.modules():
                strip(module)
            return copy.deepcopy(self.module, replaced).float().requires_grad_(False)

    def check_options(self, options: RunOptions) -> None:
        """Refuse what would take moving, converting or loading it again."""
        given = [name for name in ("ray", "device_map", "base_model") if getattr(options, name)]
        if getattr(options, "engine", "torch") != "torch":
            given.append("engine")
        if given:
            raise Error(
                f"{self.name} is already in this process's memory, so {given[0]}= cannot apply to it. Leave that "
                "out, or give the model's folder or hub name."
            )
        names = {"auto", self.device.type, f"{self.device.type}:{self.device.index or 0}"}
        if ",".join(map(str, as_list(options.device))) not in names:
            raise Error(
                f"device cannot be {options.device!r}: {self.name} is on {self.device}. Leave device out, and put "
                "the model where you want it."
            )
        if options.dtype not in (None, self.dtype):
            raise Error(
                f"dtype cannot be {options.dtype!r}: {self.name} is loaded in {self.dtype}. Leave dtype out, and "
                "load the model in the type that you want."
            )

    def borrowed(self) -> AbstractContextManager[None]:
        return borrowed(self.module, "eager" if self.needs_eager_attention else "sdpa")


def load(source: NameOrPath, device: str, dtype: object, tokenizer: Any, base_model: NameOrPath | None) -> LoadedModel:
    if not isinstance(source, str | os.PathLike):
        raise Error(f"model cannot be a {type(source).__name__}. Give a hub name or a saved model's folder.")
    found = timeline(source, wants_one=True)
    if len(found) > 1:
        raise Error(f"{source} holds {len(found)} checkpoints, such as {listing(map(str, found[-1:]))}. Name one.")
    place, checkpoint = choose_device(device, for_model=True), Checkpoint.find(found[0], base_model)
    name = checkpoint.default_dtype(on_gpu=place.type != "cpu") if dtype is None else dtype_name("dtype", dtype)
    tokens = find_tokenizer(checkpoint, tokenizer)
    tokens.settle()
    identity = checkpoint.fingerprint(), checkpoint.config_hash(), checkpoint.stop_ids()
    module = Loader().load(checkpoint, getattr(torch, name), place, None, head=checkpoint.was_saved_with_head)
    checkpoint.check_unchanged(identity[0])
    # Weights on a CPU may still be a map of the file, which a later save could change under them.
    if place.type == "cpu":
        for tensor in (*module.parameters(), *module.buffers()):
            tensor.data = tensor.data.clone()
    details = tokens, checkpoint.folders(), checkpoint.quantization
    return LoadedModel(InMemory(module, checkpoint.name, checkpoint.step, *identity, *details, is_from_files=True))


def in_memory(model: Any) -> InMemory:
    """A user's own model is fingerprinted at each call, since training changes it."""
    if isinstance(model, LoadedModel):
        return cast(InMemory, model._model)
    module = _unwrapped(model)
    check_whole(module, f"this {type(module).__name__}")
    if not isinstance(module, transformers.PreTrainedModel):
        raise Error(f"model cannot be a {type(module).__name__}. Give a transformers or PEFT model, or its folder.")
    origin = module.name_or_path
    name = name_and_step(origin)[0] if origin else type(module).__name__
    if getattr(module.config, "is_encoder_decoder", False):
        raise Error(f"{name} is an encoder-decoder model. Give a decoder or an encoder.")
    dtype_name(f"The type of {name}", module.dtype)
    stops = getattr(getattr(module, "generation_config", None), "eos_token_id", None)
    stops = getattr(module.config.get_text_config(), "eos_token_id", None) if stops is None else stops
    config = hash_config(json.loads(module.config.to_json_string()))
    folder = local_folder(origin)
    folders: list[Folders] = [(str(folder), None)] if folder else []
    return InMemory(module, name, None, fingerprint_held(model, module), config, sorted(as_list(stops)), None, folders)


def check_whole(module: Any, name: str, *, is_sharded: bool = False) -> None:
    """Refuse a model of which this process holds only a part."""
    parameters = module.parameters()
    if is_sharded or any(one.is_meta or any(hasattr(one, mark) for mark in _MARKS_OF_SHARDS) for one in parameters):
        raise Error(
            f"Some weights of {name} are offloaded or sharded, as by FSDP or ZeRO-3, so this process cannot run it "
            "alone. Save it, and ingest the folder."
        )


def tokenizer_for(model: Model, given: Any) -> TokenizerSource:
    if given is not None or not isinstance(model, InMemory):
        return find_tokenizer(model, given)
    if model.tokenizer:
        return model.tokenizer
    try:
        return TokenizerSource.first_of([Files.find(model.module.name_or_path, weights=False)], model.name)
    except Error:
        raise Error(f"The tokenizer of {model.name} is not known. Give it as tokenizer=.") from None


def _unwrapped(model: Any) -> Any:
    """What torch.compile, DDP and PEFT hold. PEFT puts its layers into that model itself."""
    if isinstance(model, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
        return _unwrapped(model.module)
    if hasattr(model, "_orig_mod"):
        return _unwrapped(model._orig_mod)
    return model.get_base_model() if hasattr(model, "get_base_model") else model
