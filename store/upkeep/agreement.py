"""Whether a record agrees with its files and with other records. Each function yields the reasons why not.

This is all that can show damage in a record of an earlier release, which has no checksum.
"""

from collections.abc import Iterator

import pyarrow as pa

from actdb.store.bucket.keys import Location
from actdb.store.files import open_parquet
from actdb.store.format.columns import kind_of
from actdb.store.format.index import PLAN_FILES
from actdb.store.format.records import Annotation, Column, Dataset, Plan, Run
from actdb.store.format.validation import read_values
from actdb.store.store import record_of

_PLAIN_KINDS = ("integer", "float", "text", "bool")  # Parquet may give other types back as near relatives
_TABLE_OPTIONS = {"scores": "score", "predictions": "predictions", "generations": "generate"}  # in a recipe


def has_checksum(record: Location) -> bool:
    return "checksum" in read_values(record)


def differ_slightly(first: str, second: str) -> bool:
    """Two hashes that differ in just one character are one hash, and a damaged copy of it."""
    return len(first) == len(second) and sum(a != b for a, b in zip(first, second, strict=True)) == 1


def run_disagreements(folder: Location, run: Run, plan: Plan | None) -> Iterator[str]:
    if not has_checksum(record_of(folder)):
        yield from _own_id(folder)
        if run.usual_id() != run.id:  # earlier releases could not rename, so there it always holds
            yield "its name, recipe and layout do not give its folder's name"
        if set(run.tables) != {table for table, key in _TABLE_OPTIONS.items() if run.recipe.get(key)}:
            yield "its tables are not its recipe's"
        if sorted({spec.layer for spec in run.arrays}) != run.recipe.get("layers"):
            yield "its layers are not its recipe's"
    if plan is None:
        return
    if not run.sweep and run.layout.n_rows != plan.n_rows:
        yield f"it has {run.layout.n_rows:,} rows, and plan {plan.id} has {plan.n_rows:,}"
    if "token_ids" in run.recipe:
        for key in ("token_ids", "rows", "completions"):
            if run.recipe.get(key) != getattr(plan, key):
                yield f"its {key} are not those of plan {plan.id}"


def disagreements(folder: Location, record: Dataset | Plan | Annotation, *, read_files: bool) -> Iterator[str]:
    yield from _own_id(folder)
    if isinstance(record, Plan):
        needed, optional = {"tokens.parquet", "rows.parquet"}, set(PLAN_FILES)
    else:
        needed, optional = {"prompts.parquet" if isinstance(record, Dataset) else "labels.parquet"}, set()
    names = set(record.checksums)
    # A later release may add files, but its records have a checksum.
    if not needed <= names or (names - needed - optional and not has_checksum(record_of(folder))):
        yield "it does not list the right files"
    elif read_files:
        try:
            if isinstance(record, Plan):
                yield from _plan_disagreements(folder, record)
            else:
                yield from _table_disagreements(folder / needed.pop(), record)
        except pa.ArrowException:
            yield "it lists a file that is not Parquet"


def _own_id(folder: Location) -> Iterator[str]:
    if read_values(record_of(folder)).get("id") != folder.name:
        yield "its id is not its folder's name"


def _plan_disagreements(folder: Location, plan: Plan) -> Iterator[str]:
    with open_parquet(folder / "tokens.parquet") as tokens, open_parquet(folder / "rows.parquet") as rows:
        if (tokens.metadata.num_rows, rows.metadata.num_rows) != (plan.n_tokens, plan.n_rows):
            yield "its numbers of tokens and rows are not those of its files"
        column = tokens.schema_arrow.get_field_index("pos")
        bounds = [tokens.metadata.row_group(i).column(column).statistics for i in range(tokens.num_row_groups)]
        if all(bounds) and max((own.max for own in bounds), default=-1) + 1 != plan.longest:
            yield "its longest prompt is not that of its tokens"


def _table_disagreements(path: Location, record: Dataset | Annotation) -> Iterator[str]:
    with open_parquet(path) as file:
        schema, n_lines = file.schema_arrow, file.metadata.num_rows
    if isinstance(record, Dataset):
        keys = ["prompt_id", "text"]
        if n_lines != record.n_prompts:
            yield f"it has {record.n_prompts:,} prompts, and its file has {n_lines:,}"
    else:
        keys = ["prompt_id", "pos"] if record.token_ids else ["prompt_id"]
    if schema.names != [*keys, *(column.name for column in record.columns)]:
        yield "its columns are not those of its file"
        return
    for column, type_ in zip(record.columns, schema.types[len(keys) :], strict=True):
        if not _describes(column, type_):
            yield f"it does not describe column {column.name!r} as its file does"


def _describes(column: Column, type_: pa.DataType) -> bool:
    kind = kind_of(type_)
    has_kind = kind == column.kind or kind not in _PLAIN_KINDS or column.kind.startswith("extension<")
    # A column is shown under its name, but for a suffix that keeps it apart from a column of another kind.
    short, long = sorted([column.name.lower(), column.shown_as.lower()], key=len)
    return has_kind and (short == long or long.startswith(f"{short}_"))
