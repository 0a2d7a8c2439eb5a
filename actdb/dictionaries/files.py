"""Finding a dictionary's files, in a folder or on the hub, and reading them. None is ever unpickled."""

import glob
import os
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from actdb._util.errors import Error, first_line, listing
from actdb.store.files import read_json

SAELENS, SPARSIFY = "sae_weights.safetensors", "sae.safetensors"
GEMMA_SCOPE = ("params.npz", "params.safetensors")
_WEIGHTS = (SAELENS, SPARSIFY, *GEMMA_SCOPE)
_CONFIGS = ("cfg.json", "config.json")
_REMEDY = f"Give a folder that has one of {listing(_WEIGHTS)}, or plain tensors."


def find_weights(source: str | os.PathLike[str]) -> Path:
    """From a file, its folder, or OWNER/REPOSITORY/FOLDER@REVISION on the hub."""
    # Links are not followed: the names above a file say where it belongs, and the hub's cache has them only so.
    path = Path(os.path.abspath(os.path.expanduser(source)))  # noqa: PTH100, PTH111
    if os.path.isfile(path):  # noqa: PTH113 (Path fails on a long name)
        return path
    if not os.path.isdir(path):  # noqa: PTH112
        if not isinstance(source, str) or source.startswith((".", "/", "~")) or "/" not in source:
            raise Error(f"There is no folder or file {str(source)!r}. {_REMEDY}")
        path = _download(source)
    found = next((path / name for name in _WEIGHTS if (path / name).is_file()), None)
    if found is None:
        inner = sorted({one.parent.name for name in _WEIGHTS for one in path.glob(f"*/{name}")})
        raise Error(f"{source} is no dictionary. " + (f"Name one within it: {listing(inner)}." if inner else _REMEDY))
    return found


def _download(source: str) -> Path:
    import huggingface_hub

    name, _, revision = source.partition("@")
    owner, repository, *folders = name.strip("/").split("/")
    wanted = [glob.escape("/".join([*folders, file])) for file in (*_WEIGHTS, *_CONFIGS)]
    try:
        root = huggingface_hub.snapshot_download(
            f"{owner}/{repository}", revision=revision or None, allow_patterns=wanted
        )
    except Exception as error:
        raise Error(
            f"{source!r} is not a folder, and the Hugging Face hub did not give it ({first_line(error)}). Check the "
            "name and the network. Write it as OWNER/REPOSITORY/FOLDER."
        ) from None
    return Path(root, *folders)


def read_tensors(path: Path) -> dict[str, Tensor]:
    suffix = path.suffix.lower()
    if suffix not in (".npz", ".safetensors"):
        raise Error(f"{path} is no .safetensors or .npz file, and actdb reads no pickle. {_REMEDY}")
    try:
        if suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        with path.open("rb") as file, np.load(file, allow_pickle=False) as arrays:
            return {name: torch.from_numpy(arrays[name]) for name in arrays}
    except (OSError, ValueError, TypeError, EOFError, zipfile.BadZipFile, safetensors.SafetensorError) as error:
        raise Error(f"Cannot read {path} as tensors ({first_line(error)}). Fetch or save it again.") from None


def read_config(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise Error(f"{path} is missing, and the weights do not say how they are used. Put it beside them.")
    config = read_json(path)
    if not isinstance(config, dict):
        raise Error(f"{path} holds no settings. Give the file that the library wrote.")
    return config
