"""The JSON records of a store. Their annotations are what loading checks, as validation.py describes."""

import math
import re
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from datetime import UTC, datetime
from typing import Annotated, Any, Literal, Self

from msgspec import Meta

from actdb._util.errors import Error, Unreadable, listing
from actdb._util.spelling import option
from actdb.store.bucket.keys import Location
from actdb.store.format.attention import KeptAttention
from actdb.store.format.encodings import ENCODINGS, n_columns, row_bytes
from actdb.store.format.tables import TABLES
from actdb.store.format.validation import (
    ColumnName,
    Count,
    CountOrZero,
    Hash,
    IndexFileName,
    Int32,
    Int64,
    LayerNumber,
    Record,
    StepNumber,
    Text,
    convert,
    matching,
    read_record,
    read_values,
    require_keys,
)
from actdb.store.local import ID_DIGITS, content_id

SITE_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.]{0,199}")
ID = re.compile(f"[0-9a-f]{{{ID_DIGITS}}}")
GENERATIONS = "generations"  # the feature of a run that may share its name with the run that it replaces
KNOWN_FEATURES = frozenset({GENERATIONS})
MAX_PARTS = 1 << 20
_MAX_CHUNKS = 1 << 22
_MAX_WIDTH = 1 << 24
_CHUNK_BYTES = 16 << 20  # the most in a chunk of one array
_ALL_CHUNKS_BYTES = 256 << 20  # the most in one chunk of every array, which a writer holds in memory together
_NORM_BYTES = 4
_USUAL_ACTIVE = 64
_PART_ACTIVE = 1 << 22
_NOT_IN_EARLY_RUNS: dict[str, Any] = {
    **dict.fromkeys(("head", "attached_to", "attention", "created")),
    **{"generation": 0, "feature_sets": [], "donor_scores": []},
}

_Id = Annotated[str, matching(ID.pattern)]
SiteName = Annotated[str, matching(SITE_NAME.pattern)]
_Width = Annotated[int, Meta(ge=1, lt=_MAX_WIDTH)]


@dataclass(frozen=True)
class ArraySpec:
    site: SiteName
    layer: LayerNumber
    width: _Width
    encoding: str  # one of ENCODINGS

    @property
    def n_columns(self) -> int:
        return n_columns(self.encoding, self.width)

    @property
    def row_bytes(self) -> int:
        return row_bytes(self.encoding, self.width)


@dataclass(frozen=True)
class Layout:
    """How a run's rows divide into chunks and parts. In a run with no arrays, each prompt counts as a row."""

    n_rows: Count
    rows_per_chunk: Count
    chunks_per_part: Count

    def __post_init__(self) -> None:
        if self.n_parts > MAX_PARTS or self.n_parts * self.chunks_per_part > _MAX_CHUNKS:
            raise Error(
                f"A run cannot have {self.n_parts:,} parts of {self.chunks_per_part:,} chunks. "
                f"Raise {option('part_tokens')}, or split the prompts."
            )

    @classmethod
    def even(cls, n_rows: int, rows_per_part: int, arrays: tuple[ArraySpec, ...]) -> Self:
        """Chunks of near-equal size, since Zarr pads the last one to full size."""
        sizes = [array.row_bytes for array in arrays]
        max_chunk_rows = n_rows
        if sizes:
            rows_that_fit = min(_CHUNK_BYTES // max(sizes), _ALL_CHUNKS_BYTES // sum(sizes))
            max_chunk_rows = max(1, rows_that_fit)
        n_parts = math.ceil(n_rows / rows_per_part)
        part_rows = math.ceil(n_rows / n_parts)
        chunks_per_part = math.ceil(part_rows / max_chunk_rows)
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

    edit: Text
    layer: Int32 | None = None
    head: Int32 | None = None
    pos: Int32 | None = None
    # With g groups, part p holds group p % g, and group 0 is the unedited variant. Older records do not say.
    group: Count | None = None
    scale: float | None = None  # of a steering vector
    position: Text | None = None  # a column of positions, or a number beside such
    neuron: Int32 | None = None
    feature: Int32 | None = None
    # An estimated edit that ends in `all` stands for many: one for each head, neuron or feature there.
    unit: Literal["head", "neuron", "feature"] | None = None
    n_units: Count | None = None


@dataclass(frozen=True)
class FeatureSet:
    """The features of one dictionary, or the largest neurons, at one site and layer."""

    dictionary: Text
    dictionary_id: _Id | None  # None for neurons
    site: SiteName
    layer: LayerNumber
    width: _Width
    n_features: _Width
    k: Count | None  # the most that a row has


def usual_active(sets: tuple[FeatureSet, ...]) -> int:
    """About how many non-zeros a row has in all of these sets, before any is computed."""
    return sum(min(one.k or _USUAL_ACTIVE, one.n_features) for one in sets)


def most_part_rows(sets: tuple[FeatureSet, ...]) -> int:
    """A part's non-zeros are sorted in memory, and a query for one prompt reads them all."""
    return max(1, _PART_ACTIVE // usual_active(sets))


@dataclass(frozen=True)
class Audit:
    """What was found when some prompts were computed again on the plain path. Errors are relative to a row's norm."""

    n_prompts: CountOrZero = 0
    worst_error: float = 0.0  # of any one row
    rounding: float = 0.0  # how far the model's dtype puts the plain path itself from float32

    def __add__(self, other: "Audit") -> "Audit":
        return Audit(
            n_prompts=self.n_prompts + other.n_prompts,
            worst_error=max(self.worst_error, other.worst_error),
            rounding=max(self.rounding, other.rounding),
        )

    @classmethod
    def of_commit(cls, path: Location) -> Self | None:
        """None if the part was written without audits."""
        raw = read_values(path).get("audit")
        return None if raw is None else _convert_whole(raw, cls, path)


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def tag_kind(value: object) -> str:
    kinds: dict[type, str] = {bool: "bool", int: "integer", float: "float", str: "text"}
    if type(value) not in kinds or (isinstance(value, int) and abs(value) >= 1 << 63):
        raise TypeError(f"{value!r} is not text, a number or a boolean")
    return kinds[type(value)]


@dataclass(frozen=True)
class Run:
    """run.json. docs/format.md says what each field means."""

    name: Text
    checkpoint: Text
    dataset: _Id
    plan: _Id
    recipe: dict[str, Any]
    layout: Layout
    arrays: tuple[ArraySpec, ...]
    features: tuple[str, ...] = ()
    id: str = ""
    step: StepNumber | None = None
    edit: Text | None = None
    tags: dict[ColumnName, bool | Int64 | float | Text] = field(default_factory=dict)
    tables: tuple[str, ...] = ()
    sweep: tuple[SweptEdit, ...] = ()
    # Tells a run from an earlier one of the same id, whose bytes may be in a cache.
    instance: Text = field(default="", compare=False)
    generation: CountOrZero = 0  # one more than that of the run that it replaces
    head: Text | None = None  # of a model in memory: a hash of its final norm and LM head
    feature_sets: tuple[FeatureSet, ...] = ()
    attached_to: _Id | None = None  # of a run that only holds the features of another's stored rows
    attention: KeptAttention | None = None
    donor_scores: tuple[float | None, ...] = ()  # of a sweep that patches: the donor's mean of each score
    created: Text | None = field(default_factory=_now, compare=False)  # None in older records

    def __post_init__(self) -> None:
        if not self.id:
            object.__setattr__(self, "id", self.usual_id())

    def usual_id(self) -> str:
        # The layout is in the hash, so that a writer left over from a removed run can never put its chunks into
        # a new run that is cut differently.
        return content_id([self.name, self.recipe, [self.layout.rows_per_chunk, self.layout.chunks_per_part]])

    def as_ordinary(self) -> Self:
        """The run once it is alone under its name, and so safe for any release to read."""
        return replace(self, features=tuple(name for name in self.features if name != GENERATIONS))

    def part_bytes(self, part: int) -> int:
        n_rows = len(self.layout.chunks(part)) * self.layout.rows_per_chunk
        return n_rows * sum(array.row_bytes + _NORM_BYTES for array in self.arrays)

    @property
    def created_at(self) -> datetime | None:
        """No value depends on it, so one that cannot be read is only unknown."""
        with suppress(ValueError, OverflowError):
            return datetime.fromisoformat(self.created or "").astimezone(UTC)
        return None

    @property
    def n_rows(self) -> int:
        return self.layout.n_rows if self.arrays else 0

    @property
    def n_bytes(self) -> int:
        last = self.layout.n_parts - 1
        return self.part_bytes(0) * last + self.part_bytes(last)

    @classmethod
    def load(cls, folder: Location) -> Self:
        path = folder / "run.json"
        raw = read_values(path)
        raw = _NOT_IN_EARLY_RUNS | raw
        # This comes first, because a newer actdb's run may differ in ways that would look like damage.
        convert(raw, _Requirements, path).check()
        run = _convert_whole(raw, cls, path, id=folder.name)
        convert(run.recipe, _ShownRecipe, path)
        for edit in raw["sweep"]:
            require_keys(edit, ("layer", "head", "pos"), path)
        return run


@dataclass(frozen=True)
class _Encoded:
    encoding: str


@dataclass(frozen=True)
class _Requirements:
    """The fields of run.json that say what a reader must know."""

    name: Text
    features: list[str]
    tables: list[str]
    arrays: list[_Encoded]

    def check(self) -> None:
        unknown = set(self.features) - KNOWN_FEATURES
        unknown |= set(self.tables) - TABLES.keys()
        unknown |= {array.encoding for array in self.arrays} - set(ENCODINGS)
        if unknown:
            raise Error(f"Run {self.name!r} needs {listing(sorted(unknown))}, which this actdb lacks. Upgrade actdb.")


@dataclass(frozen=True)
class _ShownRecipe:
    """The keys of a recipe that the runs view shows. The others are only ever compared."""

    weights: Text | None = None
    tokens: Text | None = None
    dtype: Text | None = None
    store_dtype: Text | None = None


@dataclass(frozen=True)
class _Instance:
    instance: str


def stored_instance(run_folder: Location) -> str | None:
    """The `instance` of the run that is in a folder now, or None if its record is missing or damaged."""
    path = run_folder / "run.json"
    try:
        return read_record(path, _Instance).instance
    except Unreadable:
        raise
    except Error:
        return None


@dataclass(frozen=True)
class Column:
    """A user's column: its name in the Parquet file, its name in SQL, and the kind of its values."""

    name: ColumnName
    shown_as: ColumnName
    kind: Text


@dataclass(frozen=True)
class Dataset:
    """dataset.json: some prompts, with the user's columns."""

    id: str
    name: Text
    n_prompts: Count
    columns: tuple[Column, ...]
    checksums: dict[IndexFileName, Text] = field(default_factory=dict)

    @classmethod
    def load(cls, folder: Location) -> Self:
        return _load(folder / "dataset.json", cls)


@dataclass(frozen=True)
class Plan:
    """plan.json: the tokens of a dataset, and which of them become rows."""

    id: str
    token_ids: Text  # a hash of them all
    n_tokens: Count
    n_rows: Count
    longest: Count  # the tokens in the longest prompt
    completions: Text | None = None  # a hash of those that are scored
    rows: Text | None = None  # a hash of the rows' positions, if roles, spans or special tokens chose them
    checksums: dict[IndexFileName, Text] = field(default_factory=dict)

    @classmethod
    def load(cls, folder: Location) -> Self:
        return _load(folder / "plan.json", cls)


@dataclass(frozen=True)
class Annotation:
    """Labels added to a dataset: per prompt, or per token of the tokenisation that `token_ids` names."""

    id: str
    dataset: _Id
    token_ids: Hash | None
    columns: tuple[Column, ...]
    checksums: dict[IndexFileName, Text] = field(default_factory=dict)

    @classmethod
    def load(cls, folder: Location) -> Self:
        return _load(folder / "annotation.json", cls)


def _load(path: Location, record_type: type[Record]) -> Record:
    return _convert_whole(read_values(path), record_type, path, id=path.parent.name)


def _convert_whole(raw: object, record_type: type[Record], path: Location, **trusted: str) -> Record:
    """Every field must be there. `trusted` replaces fields: an id is its folder's name, whatever the file says."""
    values = convert(raw, dict[str, Any], path) | trusted
    require_keys(values, (field.name for field in fields(record_type)), path)  # type: ignore[arg-type]
    return convert(values, record_type, path)
