"""A TOML file that describes a grid of checkpoints, datasets and edits."""

import glob
import itertools
import math
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from actdb._util.errors import Error
from actdb._util.options import build_options
from actdb.ingest.options import IngestOptions, NameOrPath, as_list, parse_tags
from actdb.ingest.prompts.text_file import plain_name
from actdb.ingest.staging.request import Request, requests_for
from actdb.store.contents.runs import check_room

# Each axis, and the option that a bare entry of it gives.
_AXES = {"checkpoints": "model", "datasets": "prompts", "edits": "edit"}


def read_job(path: NameOrPath, overrides: dict[str, Any]) -> list[Request]:
    """Checkpoints vary slowest, so that each is loaded once."""
    path = Path(path).expanduser()
    try:
        shared = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise Error(f"Cannot read {path}: {error.strerror}. Give a TOML job file.") from None
    except ValueError as error:
        raise Error(f"{path} is not TOML in UTF-8: {error}.") from None
    try:
        axes = [_entries(name, shared) for name in _AXES]
        check_room(math.prod(map(len, axes)))
        return [request for cell in itertools.product(*axes) for request in _cell(path.parent, shared, cell, overrides)]
    except Error as error:
        raise Error(f"In {path}: {error}") from None


def _entries(axis: str, shared: dict[str, Any]) -> list[tuple[str | None, dict[str, Any]]]:
    """(name, options) pairs. Edits are a table by name, and the other axes are lists."""
    if axis not in shared and axis == "edits":
        return [(None, {})]
    given = shared.pop(axis, None)
    if not given or isinstance(given, dict) != (axis == "edits"):
        example = '[edits], then a line such as: no96 = "zero:heads=9.6"' if axis == "edits" else f'{axis} = ["a", "b"]'
        raise Error(f"{axis} is missing, empty or of the wrong kind. Above any [table], write {example}")
    named = given.items() if isinstance(given, dict) else [(None, entry) for entry in as_list(given)]
    return [(name, entry if isinstance(entry, dict) else {_AXES[axis]: entry}) for name, entry in named]


def _cell(folder: Path, shared: dict[str, Any], cell: Any, overrides: dict[str, Any]) -> Iterator[Request]:
    layers = [shared, *(options for _, options in cell), overrides]
    given = {key: value for layer in layers for key, value in layer.items()}
    given["tag"] = {name: value for layer in layers for name, value in parse_tags(layer.get("tag")).items()}
    given["edit"] = [edit for layer in layers for edit in as_list(layer.get("edit"))]
    prompts, edit = given.pop("prompts", None), cell[2][0]
    if not isinstance(prompts, str):
        raise Error(f'A dataset is {prompts!r}. Give a file or a glob, or a table with prompts = "FILE".')
    # Paths are relative to the file. A model that is no folder there is a hub name.
    for key in ("model", "tokenizer", "base_model"):
        if key in given:
            found = [_beside(folder, source) for source in as_list(given[key])]
            given[key] = found[0] if len(found) == 1 else found
    own = Path(prompts).expanduser()
    source = folder / own if (folder / own).exists() else glob.escape(str(folder)) / own
    given.setdefault("run", "{checkpoint}/{dataset}" + "/{edit}" * (edit is not None))
    known = {"dataset": plain_name(own).stem, **({} if edit is None else {"edit": edit})}
    yield from requests_for(str(source), build_options(IngestOptions, given), known)


def _beside(folder: Path, source: Any) -> Any:
    if not isinstance(source, str):
        return source
    if (folder / source).is_dir():
        return folder / source
    if Path(source).is_dir():
        raise Error(f"There is no folder {source!r} beside the job file, only one here. Give its full path.")
    return source
