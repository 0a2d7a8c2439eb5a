"""Where on this machine the weights of a fingerprint were last seen, so that a run's model is found again.

A store names no paths, since it may be handed on. These are only hints: whoever follows one checks the weights.
"""

from contextlib import suppress
from pathlib import Path

import msgspec

from actdb._util.errors import Error
from actdb.store.files import read_json, write_json
from actdb.store.local import cache_folder, content_id

Folders = tuple[str, str | None]  # of a model or an adapter, and of an adapter's base
_MOST_KEPT = 8


def remember_folders(weights: str, folders: list[Folders]) -> None:
    known = recall_folders(weights)
    newest = list(dict.fromkeys([*folders, *known]))[:_MOST_KEPT]
    if newest != known:
        with suppress(OSError):  # the cache may be read-only
            _path(weights).parent.mkdir(parents=True, exist_ok=True)
            write_json(_path(weights), newest)


def recall_folders(weights: str) -> list[Folders]:
    try:
        return msgspec.convert(read_json(_path(weights)), list[Folders])
    except (Error, msgspec.ValidationError):
        return []


def _path(weights: str) -> Path:
    return cache_folder() / "folders" / f"{content_id(weights)}.json"
