"""A fingerprint of a model's weights: a hash of every tensor, cached for each file.

It goes into a run's recipe, so `check_recipe` in `store/contents/runs.py` refuses to resume a run with other weights.
"""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import torch
import xxhash

from actdb._util.errors import Error
from actdb.ingest.models.hub import loading
from actdb.ingest.models.weight_files import read_tensors
from actdb.store.files import read_json, write_json
from actdb.store.local import cache_folder, content_id

_VERSION = 1
_MOST_THREADS = 8


def fingerprint(paths: list[Path]) -> str:
    """A hash over the tensors, the same however they are divided into files."""
    tensors: dict[str, str] = {}
    for path in paths:
        with loading(str(path)):
            tensors |= _tensor_hashes(path)
    return fingerprint_of(tensors)


def fingerprint_of(hashes: dict[str, str]) -> str:
    return content_id([_VERSION, hashes])


def hash_tensors(tensors: dict[str, torch.Tensor]) -> dict[str, str]:
    with ThreadPoolExecutor(min(_MOST_THREADS, torch.get_num_threads())) as threads:
        return dict(zip(tensors, threads.map(_hash, tensors.values()), strict=True))


def _hash(tensor: torch.Tensor) -> str:
    digest = xxhash.xxh3_128_hexdigest(tensor.cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return f"{tensor.dtype} {list(tensor.shape)} {digest}"


def _tensor_hashes(path: Path) -> dict[str, str]:
    status = path.stat()
    key = [_VERSION, str(path.resolve()), status.st_ino, status.st_size, status.st_ctime_ns]
    cache = cache_folder() / f"{content_id(key)}.json"
    with suppress(Error):
        return dict(read_json(cache))
    # A file this new could be overwritten again without its timestamp moving.
    settled = time.time() - status.st_ctime > 2
    hashes = hash_tensors(read_tensors([path]))
    if settled:
        with suppress(OSError):
            cache.parent.mkdir(parents=True, exist_ok=True)
            write_json(cache, hashes)
    return hashes
