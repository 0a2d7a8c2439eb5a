"""The files that hold a model's weights: which they are, and reading them without running anything in them."""

import pickle
import re
import zipfile
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from actdb._util.errors import Error, first_line, listing
from actdb.store.files import read_json

# In the order that transformers and PEFT prefer them. An index names the shards of a large model.
MODEL_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
# torch.compile, DDP and FSDP each hold a module under one of these names, which a plain torch.save then keeps.
_WRAPPER = re.compile(r"(?<![^.])(_orig_mod|module|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")


def model_file_choices(folder: Path) -> tuple[str, ...]:
    """A config may name the file itself, and transformers then reads no other."""
    config = read_json(folder / "config.json")
    named = config.get("transformers_weights") if isinstance(config, dict) else None
    return (named,) if isinstance(named, str) else MODEL_FILES


def files_of(folder: Path, choice: str) -> list[Path]:
    """The file of that name, or the shards that it lists if it is an index. They may not be there."""
    path = folder / choice
    if not choice.endswith(".index.json") or not path.exists():
        return [path]
    index = read_json(path)
    places = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(places, dict) or not places or not all(isinstance(name, str) for name in places.values()):
        raise Error(f"{path} does not say which file holds each weight. Save the model again.")
    return [folder / name for name in sorted(set(places.values()))]


def find_weights(owner: str, folder: Path, choices: tuple[str, ...]) -> list[Path]:
    """The files of the first choice that is whole."""
    options = [files_of(folder, choice) for choice in choices if (folder / choice).exists()]
    if not options:
        names = " or ".join(choice for choice in choices if choice == choices[0] or "index" not in choice)
        raise Error(f"{owner} has no {names}. Give a folder that save_pretrained wrote.")
    for paths in options:
        if all(path.is_file() for path in paths):
            return paths
    lost = next(path for path in options[0] if not path.is_file())
    raise Error(f"{owner} lacks {lost.name}, which holds some of its weights. Copy or download it again.")


def is_pickled(path: Path) -> bool:
    return path.suffix != ".safetensors"


def read_tensors(paths: list[Path]) -> dict[str, Tensor]:
    """Under the files' own names. The files are mapped, so a tensor costs nothing until its values are read."""
    tensors: dict[str, Tensor] = {}
    for path in paths:
        try:
            tensors |= _unpickle(path) if is_pickled(path) else safetensors.torch.load_file(path)
        except Error:
            raise
        except Exception as error:
            raise Error(f"Cannot load {path}: {first_line(error)}") from error
    return tensors


def _unpickle(path: Path) -> dict[str, Tensor]:
    try:
        found: Any = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError:
        raise Error(
            f"{path} is damaged or holds more than tensors, and loading the rest could run any code. "
            "If you trust it, load the model yourself and call save_pretrained."
        ) from None
    if not isinstance(found, dict):
        raise Error(f"{path} holds a {type(found).__name__}, and not tensors by name. Save it with save_pretrained.")
    tensors = {str(name): value.detach() for name, value in found.items() if isinstance(value, Tensor)}
    # A note such as the epoch does no harm. A number under a module's name may be a scale.
    others = [str(name) for name, value in found.items() if not isinstance(value, Tensor)]
    odd = [name for name in others if not tensors or ("." in name and not name.endswith("_extra_state"))]
    if odd:
        raise Error(f"{path} holds no tensors under {listing(odd, 3)}. Save the model itself with save_pretrained.")
    return tensors


def is_wrapped(name: str) -> bool:
    return bool(_WRAPPER.search(name))


def unwrapped(owner: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """The tensors under the names that the bare model gives them."""
    found: dict[str, Tensor] = {}
    for name, tensor in tensors.items():
        bare = _WRAPPER.sub("", name)
        if bare in found:
            raise Error(f"{owner} has {bare!r} twice, under the prefixes of torch.compile or DDP. Save it again.")
        found[bare] = tensor
    return found
