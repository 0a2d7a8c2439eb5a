"""Writing a JSON record with its checksum, and checking one against that and the annotations of a dataclass.

A store may come from a stranger, so each field that reaches a path or a query has one of the types below.
"""

import json
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, TypeVar

import msgspec
import xxhash
from msgspec import Meta

from actdb._util.errors import Error
from actdb.store.bucket.keys import Location
from actdb.store.files import read_json, replacing

Record = TypeVar("Record")
_CHECKSUM_PREFIX = "xxh3:"


def matching(pattern: str) -> Meta:
    """msgspec only searches for a pattern, and `$` would let a final newline through."""
    return Meta(pattern=rf"\A(?:{pattern})\Z")


_INT32_MAX = (1 << 31) - 1
_INT64_MAX = (1 << 63) - 1
_COUNT_LIMIT = 1 << 40
# JSON can spell half of a surrogate pair, which is not valid in UTF-8, and so not in Arrow or SQL.
_SURROGATES = r"\ud800-\udfff"

Text = Annotated[str, matching(rf"[^{_SURROGATES}]*")]
ColumnName = Annotated[str, matching(rf"[^\0{_SURROGATES}]+")]
Hash = Annotated[str, matching("[0-9a-f]{32}")]
IndexFileName = Annotated[str, matching(r"[a-z]+\.parquet")]
Count = Annotated[int, Meta(ge=1, lt=_COUNT_LIMIT)]
CountOrZero = Annotated[int, Meta(ge=0, lt=_COUNT_LIMIT)]
Int32 = Annotated[int, Meta(ge=-_INT32_MAX - 1, le=_INT32_MAX)]
Int64 = Annotated[int, Meta(ge=-_INT64_MAX, le=_INT64_MAX)]
LayerNumber = Annotated[int, Meta(ge=0, le=_INT32_MAX)]
StepNumber = Annotated[int, Meta(ge=0, le=_INT64_MAX)]


def damaged(path: Location, reason: object) -> Error:
    return Error(f"{path} is damaged ({reason}).")


def convert(raw: object, record_type: type[Record], path: Location) -> Record:
    """Build a record from the JSON that was read from `path`. Unknown keys are ignored."""
    try:
        return msgspec.convert(raw, record_type)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise damaged(path, error) from None


def _checksum(values: Mapping[str, object]) -> str:
    return _CHECKSUM_PREFIX + xxhash.xxh3_128_hexdigest(json.dumps(values, separators=(",", ":")).encode())


def record_bytes(values: Mapping[str, object]) -> bytes:
    return json.dumps({**values, "checksum": _checksum(values)}, indent=1).encode()


def write_record(path: Location, values: Mapping[str, object]) -> None:
    with replacing(path) as temporary:
        temporary.write_bytes(record_bytes(values))


def check_checksum(raw: object, path: Location) -> dict[str, Any]:
    """The record's keys and values. Earlier releases wrote no checksum, so a record may have none."""
    values = convert(raw, dict[str, Any], path)
    if "checksum" in values:
        if values["checksum"] != _checksum({key: value for key, value in values.items() if key != "checksum"}):
            raise damaged(path, "its checksum is wrong")
    elif any(isinstance(last, str) and last.startswith(_CHECKSUM_PREFIX) for last in list(values.values())[-1:]):
        raise damaged(path, "the key `checksum` was altered")
    return values


def read_values(path: Location) -> dict[str, Any]:
    return check_checksum(read_json(path), path)


def read_record(path: Location, record_type: type[Record]) -> Record:
    return convert(read_values(path), record_type, path)


def require_keys(raw: dict[str, Any], keys: Iterable[str], path: Location) -> None:
    """For fields that have a default in Python and are always written. msgspec would hide the loss of one."""
    for key in keys:
        if key not in raw:
            raise damaged(path, f"it has no `{key}`")
