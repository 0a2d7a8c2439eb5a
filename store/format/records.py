"""The JSON records of a store. Loading checks every field that reaches a path or a query."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Self

from actdb._util.errors import Error, listing
from actdb.store.bucket.keys import Location
from actdb.store.files import content_id, read_json
from actdb.store.format.encodings import DISK_TYPES
from actdb.store.format.tables import TABLES

SITE_NAME = re.compile(r"\w[\w.]{0,199}", re.ASCII)
KNOWN_FEATURES: frozenset[str] = frozenset()
ID = re.compile(r"[0-9a-f]{24}")
_HASH = re.compile(r"[0-9a-f]{32}")
_CHUNK_BYTES = 16 << 20
_ALL_CHUNKS_BYTES = 256 << 20
MAX_PARTS = 1 << 20
_MAX_CHUNKS = 1 << 22
_MAX_WIDTH = 1 << 24
_INDEX_FILE = re.compile(r"[a-z]+\.parquet")


@dataclass(frozen=True)
class ArraySpec:
    site: str
    layer: int
    width: int
    encoding: str

    @property
    def row_bytes(self) -> int:
        return self.width * DISK_TYPES[self.encoding].itemsize


@dataclass(frozen=True)
class Layout:
    """How a run's rows divide into chunks and parts. With no arrays, a row is just a prompt to do."""

    n_rows: int
    rows_per_chunk: int
    chunks_per_part: int

    def __post_init__(self) -> None:
        if self.n_parts > MAX_PARTS or self.n_parts * self.chunks_per_part > _MAX_CHUNKS:
            raise Error(
                f"A run cannot have {self.n_parts:,} parts of {self.chunks_per_part:,} chunks. "
                "Raise --part-tokens, or split the prompts."
            )

    @classmethod
    def even(cls, n_rows: int, rows_per_part: int, arrays: tuple[ArraySpec, ...]) -> Self:
        """Chunks of near-equal size, since Zarr pads the last one to full size."""
        sizes = [array.row_bytes for array in arrays]
        most_rows = max(1, min(_CHUNK_BYTES // max(sizes), _ALL_CHUNKS_BYTES // sum(sizes))) if sizes else n_rows
        part_rows = math.ceil(n_rows / math.ceil(n_rows / rows_per_part))
        chunks_per_part = math.ceil(part_rows / most_rows)
        return cls(n_rows, math.ceil(part_rows / chunks_per_part), chunks_per_part)

    @property
    def rows_per_part(self) -> int:
        return self.rows_per_chunk * self.chunks_per_part

    @property
    def n_parts(self) -> int:
        return math.ceil(self.n_rows / self.rows_per_part)

    def rows(self, part: int) -> range:
        return range(part * self.rows_per_part, min((part + 1) * self.rows_per_part, self.n_rows))

    def chunks(self, part: int) -> range:
        return range(part * self.chunks_per_part, math.ceil(self.rows(part).stop / self.rows_per_chunk))


@dataclass(frozen=True)
class SweptEdit:
    """One of a sweep's edits, and where it lies."""

    edit: str
    layer: int | None = None
    head: int | None = None
    pos: int | None = None
    group: int | None = None


@dataclass(frozen=True)
class Audit:
    """Of the prompts, if any, that were computed again on the plain path. Errors are relative to a row's norm."""

    n_prompts: int = 0
    worst_error: float = 0.0  # of any one row
    rounding: float = 0.0  # how far the model's type has put the plain path itself from float32

    def __add__(self, other: "Audit") -> "Audit":
        errors = max(self.worst_error, other.worst_error), max(self.rounding, other.rounding)
        return Audit(self.n_prompts + other.n_prompts, *errors)

    @classmethod
    def of_commit(cls, path: Location) -> Self | None:
        with _record(path) as raw:
            own = raw.get("audit")
            if own is None:
                return None
            return cls(_count(own["n_prompts"], 0), float(own["worst_error"]), float(own["rounding"]))


def tag_kind(value: object) -> str:
    kinds: dict[type, str] = {bool: "bool", int: "integer", float: "float", str: "text"}
    if type(value) not in kinds or (isinstance(value, int) and abs(value) >= 1 << 63):
        raise TypeError(f"{value!r} is not text, a number or a boolean")
    return kinds[type(value)]


@dataclass(frozen=True)
class Run:
    name: str
    checkpoint: str
    dataset: str
    plan: str
    recipe: dict[str, Any]
    layout: Layout
    arrays: tuple[ArraySpec, ...]
    features: tuple[str, ...] = ()
    id: str = ""
    step: int | None = None
    edit: str | None = None
    tags: dict[str, Any] = field(default_factory=dict)
    tables: tuple[str, ...] = ()
    sweep: tuple[SweptEdit, ...] = ()
    # Tells a run from an earlier one of the same id, whose bytes may be in a cache.
    instance: str = field(default="", compare=False)

    def __post_init__(self) -> None:
        if not self.id:
            # With the layout in the hash, a straggler's chunks can never land in a successor of another shape.
            shape = [self.layout.rows_per_chunk, self.layout.chunks_per_part]
            object.__setattr__(self, "id", content_id([self.name, self.recipe, shape]))

    def part_bytes(self, part: int) -> int:
        row_bytes = sum(array.row_bytes + 4 for array in self.arrays)
        return len(self.layout.chunks(part)) * self.layout.rows_per_chunk * row_bytes

    @property
    def n_rows(self) -> int:
        return self.layout.n_rows if self.arrays else 0

    @property
    def n_bytes(self) -> int:
        last = self.layout.n_parts - 1
        return self.part_bytes(0) * last + self.part_bytes(last)

    @classmethod
    def load(cls, folder: Location) -> Self:
        with _record(folder / "run.json") as raw:
            needs = {*raw["features"], *raw["tables"], *(a["encoding"] for a in raw["arrays"])}
            lacking = needs - {*KNOWN_FEATURES, *TABLES, *DISK_TYPES}
            if lacking:
                raise Error(
                    f"Run {raw['name']!r} needs {listing(sorted(lacking))}, which this actdb lacks. Upgrade actdb."
                )
            arrays = tuple(
                ArraySpec(
                    _match(SITE_NAME, a["site"]),
                    _count(a["layer"], 0, 1 << 31),
                    _count(a["width"], 1, _MAX_WIDTH),
                    a["encoding"],
                )
                for a in raw["arrays"]
            )
            sizes = (_count(raw["layout"][key]) for key in ("n_rows", "rows_per_chunk", "chunks_per_part"))
            return cls(
                _text(raw["name"]),
                _text(raw["checkpoint"]),
                _match(ID, raw["dataset"]),
                _match(ID, raw["plan"]),
                _recipe(raw["recipe"]),
                Layout(*sizes),
                arrays,
                tuple(raw["features"]),
                folder.name,
                None if raw["step"] is None else _count(raw["step"], 0, 1 << 63),
                None if raw["edit"] is None else _text(raw["edit"]),
                {_name(name): value for name, value in raw["tags"].items() if tag_kind(value)},
                tuple(raw["tables"]),
                tuple(
                    SweptEdit(_text(s["edit"]), *(_optional(s[k]) for k in ("layer", "head", "pos")))
                    for s in raw["sweep"]
                ),
                _text(raw["instance"]),
            )


@dataclass(frozen=True)
class Column:
    """A user's column: its name in the Parquet file, its name in SQL, and the kind of its values."""

    name: str
    shown_as: str
    kind: str


@dataclass(frozen=True)
class Dataset:
    id: str
    name: str
    n_prompts: int
    columns: tuple[Column, ...]
    checksums: dict[str, str] = field(default_factory=dict)

    @classmethod
    def load(cls, folder: Location) -> Self:
        with _record(folder / "dataset.json") as raw:
            return cls(folder.name, _text(raw["name"]), _count(raw["n_prompts"]), _columns(raw), _checksums(raw))


@dataclass(frozen=True)
class Plan:
    id: str
    token_ids: str
    n_tokens: int
    n_rows: int
    longest: int
    completions: str | None = None  # a hash of those that are scored
    rows: str | None = None  # a hash of the rows' places, if roles, spans or special tokens chose them
    checksums: dict[str, str] = field(default_factory=dict)

    @classmethod
    def load(cls, folder: Location) -> Self:
        with _record(folder / "plan.json") as raw:
            counts = (_count(raw["n_tokens"]), _count(raw["n_rows"]), _count(raw["longest"]))
            return cls(folder.name, _text(raw["token_ids"]), *counts, raw["completions"], raw["rows"], _checksums(raw))


@dataclass(frozen=True)
class Annotation:
    """Labels added to a dataset: per prompt, or per token of the tokenisation that `token_ids` names."""

    id: str
    dataset: str
    token_ids: str | None
    columns: tuple[Column, ...]
    checksums: dict[str, str] = field(default_factory=dict)

    @classmethod
    def load(cls, folder: Location) -> Self:
        with _record(folder / "annotation.json") as raw:
            token_ids = raw["token_ids"] and _match(_HASH, raw["token_ids"])
            return cls(folder.name, _match(ID, raw["dataset"]), token_ids or None, _columns(raw), _checksums(raw))


@contextmanager
def _record(path: Location) -> Iterator[Any]:
    try:
        yield read_json(path)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise Error(f"{path} is damaged ({type(error).__name__}: {error}).") from None


def _columns(raw: Any) -> tuple[Column, ...]:
    return tuple(Column(_name(c["name"]), _name(c["shown_as"]), _text(c["kind"])) for c in raw["columns"])


def _recipe(raw: Any) -> dict[str, Any]:
    for key in ("weights", "tokens", "dtype", "store_dtype"):  # the runs view shows these
        _text("" if raw.get(key) is None else raw[key])
    return dict(raw)


def _checksums(raw: Any) -> dict[str, str]:
    return {_match(_INDEX_FILE, name): _text(checksum) for name, checksum in raw["checksums"].items()}


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{value!r:.60} is not text")
    value.encode()  # JSON can spell half of a character
    return value


def _name(value: object) -> str:
    return _match(re.compile(r"[^\0]+"), _text(value))


def _match(pattern: re.Pattern[str], value: str) -> str:
    if not pattern.fullmatch(value):
        raise ValueError(f"{value!r} is not a valid name")
    return value


def _optional(value: object) -> int | None:
    return None if value is None else _count(value, -(1 << 31), 1 << 31)


def _count(value: object, minimum: int = 1, limit: int = 1 << 40) -> int:
    if type(value) is not int or not minimum <= value < limit:
        raise ValueError(f"{value!r} is not a valid count")
    return value
