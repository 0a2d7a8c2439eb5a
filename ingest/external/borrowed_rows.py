"""Runs whose vectors stand for rows of another run. They share its dataset and its tokens, and so its labels."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import xxhash

from actdb._util.arrays import NDArray
from actdb._util.errors import Error, listing
from actdb._util.spelling import how_to_verify, option
from actdb.ingest.external.labels import whole_numbers
from actdb.ingest.prompts.columns import find_column
from actdb.ingest.prompts.tables import SpooledTables
from actdb.store.bucket.keys import Location
from actdb.store.contents.runs import Draft
from actdb.store.contents.shared_drafts import copy_file
from actdb.store.files import file_checksum, open_parquet, writing_to
from actdb.store.format.columns import BUILT_IN
from actdb.store.format.index import ROWS, IndexWriter, group_rows_for
from actdb.store.format.records import Plan, Run
from actdb.store.local import content_id
from actdb.store.store import Contents, Store

_KEY = np.dtype([("prompt_id", np.int64), ("pos", np.int64)])


def borrow_rows(store: Store, source: Run, rows: NDArray | None, folder: Path) -> Draft:
    """The draft for some ascending rows of a run, or with None for all."""
    contents = store.contents()
    if source.id not in contents.runs:
        raise Error(f"Run {source.name!r} was removed or replaced while it was being read. Try again.")
    dataset, plan = contents.datasets[source.dataset], contents.plans[source.plan]
    if rows is None or len(rows) == plan.n_rows:
        return Draft(dataset, plan, folder)
    with writing_to(folder):
        copy_file(_checked(store, plan, "tokens.parquet"), folder / "tokens.parquet")
        with (
            open_parquet(_checked(store, plan, "rows.parquet")) as file,
            IndexWriter(folder / "rows.parquet", ROWS, group_rows_for(len(rows))) as writer,
        ):
            start = 0
            for batch in file.iter_batches():
                first, stop = rows.searchsorted([start, start + len(batch)])
                kept = pa.table(batch).take(rows[first:stop] - start)
                writer.write(kept.set_column(0, ROWS.field("row"), [np.arange(first, stop)]))
                start += len(batch)
    chosen = content_id([plan.id, xxhash.xxh3_128_hexdigest(rows.tobytes())])
    own = replace(plan, id=chosen, n_rows=len(rows), completions=None, rows=chosen, checksums={})
    return Draft(dataset, own, folder)


def _checked(store: Store, plan: Plan, name: str) -> Location:
    """A copy gets a new checksum, which would hide any damage."""
    path = store.root / "plans" / plan.id / name
    if not path.is_file() or file_checksum(path) != plan.checksums.get(name):
        raise Error(f"{path} is missing or was altered. See: {how_to_verify()}")
    return path


def named_rows(store: Store, source: Run, metadata: SpooledTables | None, n_vectors: int) -> NDArray | None:
    """For `rows_of`: the rows that the metadata names by `prompt_id` and `pos`, or None for all of them."""
    if metadata is None:
        if n_vectors != source.n_rows:
            raise Error(
                f"There are {n_vectors:,} vectors, and run {source.name!r} has {source.n_rows:,} rows. Give one for "
                "each, or metadata with the prompt_id and pos of those that you have."
            )
        return None
    contents = store.contents()
    names = _key_names(next(iter(metadata)).column_names, contents, source)
    wanted = np.concatenate([_keys(*(whole_numbers(name, table[name]) for name in names)) for table in metadata])
    rows = np.full(len(wanted), -1)
    steps = np.diff(wanted["prompt_id"])
    is_sorted = (steps > 0) | ((steps == 0) & (np.diff(wanted["pos"]) > 0))
    if not is_sorted.all():
        raise Error(
            f"Row {is_sorted.argmin() + 1} is out of order or repeated. "
            "Sort the vectors and their metadata by prompt_id, then pos."
        )
    with open_parquet(_checked(store, contents.plans[source.plan], "rows.parquet")) as file:
        for batch in file.iter_batches(columns=["row", "prompt_id", "pos"]):
            keys = _keys(batch["prompt_id"].to_numpy(), batch["pos"].to_numpy())
            places = wanted.searchsorted(keys).clip(max=len(wanted) - 1)
            is_wanted = wanted[places] == keys
            rows[places[is_wanted]] = batch["row"].to_numpy()[is_wanted]
    if rows.min() < 0:
        prompt, pos = wanted[rows.argmin()].tolist()
        raise Error(f"Run {source.name!r} has no row for pos {pos} of prompt {prompt}. See the activations view.")
    return rows


def _keys(prompts: NDArray, positions: NDArray) -> NDArray:
    keys = np.empty(len(prompts), _KEY)
    keys["prompt_id"], keys["pos"] = prompts, positions
    return keys


def _key_names(given: list[str], contents: Contents, source: Run) -> list[str]:
    """How the metadata spells its keys. It may also have what `Selection.metadata` gives, which the rows keep."""
    names = [name for key in ("prompt_id", "pos") if (name := find_column(given, key))]
    known = {*BUILT_IN, *(column.shown_as.lower() for column in contents.columns())}
    others = [name for name in given if name not in names and name.lower() not in known]
    if len(names) < 2 or others:
        raise Error(
            f"With {option('rows_of')}, the metadata names rows of run {source.name!r} by prompt_id and pos, and this "
            f"has {listing(given)}. Give those two, and add other columns with annotate."
        )
    return names
