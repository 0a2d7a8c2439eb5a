"""Telling some weights from any others."""

import time
from contextlib import suppress
from pathlib import Path

import safetensors
import torch
import xxhash

from actdb.ingest.hub import loading
from actdb.store.errors import Error
from actdb.store.files import cache_folder, content_id, read_json, write_json

_VERSION = 1


def fingerprint(paths: list[Path]) -> str:
    """A hash over the tensors, the same however they are divided into files."""
    tensors: dict[str, str] = {}
    for path in paths:
        with loading(str(path)):
            tensors |= _tensor_hashes(path)
    return content_id([_VERSION, tensors])


def _tensor_hashes(path: Path) -> dict[str, str]:
    status = path.stat()
    key = [_VERSION, str(path.resolve()), status.st_ino, status.st_size, status.st_ctime_ns]
    cache = cache_folder() / f"{content_id(key)}.json"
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
