"""A TOML file that describes a grid of checkpoints, datasets and edits."""

import glob
import itertools
import math
import tomllib
from pathlib import Path
from typing import Any

from actdb._util.errors import Error
from actdb._util.options import build_options
from actdb.ingest.options import IngestOptions, NameOrPath
from actdb.ingest.parsing import as_list, parse_tags
from actdb.ingest.prompts.formats.text_file import plain_name
from actdb.ingest.staging.request import Request, requests_for
from actdb.store.contents.runs import check_room

_Entry = tuple[str | None, dict[str, Any]]  # its name, which only an edit has, and its options
# Each axis of the grid, and the option that an entry sets if it is a bare value and not a table.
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
        axes = [_pop_axis(name, shared) for name in _AXES]
        check_room(math.prod(map(len, axes)))
        return [request for cell in itertools.product(*axes) for request in _cell(path.parent, shared, cell, overrides)]
    except Error as error:
        raise Error(f"In {path}: {error}") from None


def _pop_axis(axis: str, shared: dict[str, Any]) -> list[_Entry]:
    """Take an axis out of the file's settings. Edits are an optional table by name, and the other axes are lists."""
    if axis == "edits" and axis not in shared:
        return [(None, {})]
    given = shared.pop(axis, None)
    if not given or isinstance(given, dict) != (axis == "edits"):
        example = '[edits], then a line such as: no96 = "zero:heads=9.6"' if axis == "edits" else f'{axis} = ["a", "b"]'
        raise Error(f"{axis} is missing, empty or of the wrong kind. Above any [table], write {example}")
    named = given.items() if isinstance(given, dict) else [(None, entry) for entry in as_list(given)]
    return [(name, entry if isinstance(entry, dict) else {_AXES[axis]: entry}) for name, entry in named]


def _cell(folder: Path, shared: dict[str, Any], cell: tuple[_Entry, ...], overrides: dict[str, Any]) -> list[Request]:
    """The requests for one checkpoint, dataset and edit. Later options win, but tags and edits add up."""
    (_, checkpoint), (_, dataset), (edit_name, edit) = cell
    levels = [shared, checkpoint, dataset, edit, overrides]
    given = {key: value for level in levels for key, value in level.items()}
    given["tag"] = {name: value for level in levels for name, value in parse_tags(level.get("tag")).items()}
    given["edit"] = [text for level in levels for text in as_list(level.get("edit"))]
    prompts = given.pop("prompts", None)
    if not isinstance(prompts, str):
        raise Error(f'A dataset is {prompts!r}. Give a file or a glob, or a table with prompts = "FILE".')
    for key in ("model", "tokenizer", "base_model"):
        if key in given:
            found = [_beside(folder, source) for source in as_list(given[key])]
            given[key] = found[0] if len(found) == 1 else found
    pattern = Path(prompts).expanduser()
    # If no file has that name, it is a glob, and the folder's own name must not be read as one.
    source = folder / pattern if (folder / pattern).exists() else glob.escape(str(folder)) / pattern
    name_fields = {"dataset": given.get("dataset") or plain_name(pattern).stem}
    if edit_name is None:
        given.setdefault("run", "{checkpoint}/{dataset}")
    else:
        given.setdefault("run", "{checkpoint}/{dataset}/{edit}")
        name_fields["edit"] = edit_name
    return requests_for(str(source), build_options(IngestOptions, given), name_fields)


def _beside(folder: Path, source: Any) -> Any:
    """A model's folder is relative to the job file. A name that is no folder there is a hub name."""
    if not isinstance(source, str):
        return source
    if (folder / source).is_dir():
        return folder / source
    if Path(source).is_dir():
        raise Error(f"There is no folder {source!r} beside the job file, only one here. Give its full path.")
    return source
