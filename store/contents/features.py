"""The features in a store: adding a run of them to one of vectors, and what each set of them comes to."""

import math
import uuid
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from actdb._util.errors import Error
from actdb.store.bucket.keys import Location
from actdb.store.contents.runs import Draft, add_indexes, add_run, with_free_id
from actdb.store.files import open_parquet
from actdb.store.format.feature_tables import summed_totals
from actdb.store.format.records import FeatureSet, Run
from actdb.store.format.tables import table_paths
from actdb.store.store import Contents, Store

_LEAST_VARIANCE = 1e-9  # of the squares: below it, the rows are all one


@dataclass(frozen=True)
class StoredSet:
    """A set of features of a run, and where it lies: in that run itself, or in runs that are attached to it."""

    run: Run
    about: FeatureSet
    holders: list[tuple[Run, int]]  # each with the set's number there


def stored_sets(contents: Contents, run: Run) -> list[StoredSet]:
    found: dict[FeatureSet, StoredSet] = {}
    for holder in (run, *contents.attached_to(run)):
        for number, about in enumerate(holder.feature_sets):
            found.setdefault(about, StoredSet(run, about, [])).holders.append((holder, number))
    return list(found.values())


def files_of(
    store: Store, stored: StoredSet, table: str, committed: Mapping[str, Collection[int]]
) -> list[tuple[Location, int]]:
    """Each file of a table that has lines of a set, with their `set_no`. `committed` has the parts of each run."""
    return [
        (path, number)
        for holder, number in stored.holders
        for path in table_paths(store.folder(holder), table, committed[holder.id])
    ]


@dataclass(frozen=True)
class Fit:
    """How a dictionary does on some rows."""

    n_rows: int
    n_active: int
    variance_explained: float | None

    @property
    def features_per_row(self) -> float | None:
        return self.n_active / self.n_rows if self.n_rows else None

    @classmethod
    def of(cls, totals: pa.Table) -> "Fit":
        n_rows, n_active, error, squares = (sum(totals[n].to_pylist()) for n in totals.column_names[2:-1])
        variance = squares - np.square(np.sum(totals["sum"].to_pylist(), axis=0)).sum() / max(n_rows, 1)
        is_known = not math.isnan(error) and variance > _LEAST_VARIANCE * squares
        return cls(n_rows, n_active, float(1 - error / variance) if is_known else None)


def fits(store: Store, stored: StoredSet, committed: Mapping[str, Collection[int]]) -> tuple[Fit, Fit]:
    """On all rows, and on all but first tokens, whose huge norms may hide the others."""

    def read(place: tuple[Location, int]) -> pa.Table:
        try:
            with open_parquet(place[0]) as file:
                table = file.read()
        except (OSError, pa.ArrowException):
            raise Error(f"{place[0]} is missing or damaged. See what db.verify() says.") from None
        return table.filter(table["set_no"].to_numpy() == place[1])

    totals = summed_totals(store.read_each(read, files_of(store, stored, "feature_totals", committed)))
    return Fit.of(totals), Fit.of(totals.filter(~np.array(totals["is_first"], bool)))


def attach(store: Store, run: Run, draft: Draft, earlier: Collection[str]) -> Run:
    """Add a run of features, or return the one that has its recipe.

    `earlier` has the ids of the runs whose rows it leaves out. One more might hold some of its rows too.
    """
    with store.lock():
        contents = store.contents()
        if run.attached_to not in contents.runs:
            raise Error(f"The run was removed or replaced before {run.name!r} could be added to it.")
        for lost in contents.without_index.values():
            # Its rows are about to be encoded again, and it would come back if its plan did.
            if (lost.attached_to, lost.feature_sets) == (
                run.attached_to,
                run.feature_sets,
            ) and lost.recipe != run.recipe:
                store.discard(store.folder(lost))
        add_indexes(store, draft, contents)  # which may bring back a run that had lost its plan
        contents = store.contents()
        siblings = [one for one in contents.attached.values() if one.attached_to == run.attached_to]
        if same := next((one for one in siblings if one.recipe == run.recipe), None):
            return same
        if any(one.feature_sets == run.feature_sets and one.id not in earlier for one in siblings):
            raise Error(f"Other rows were encoded meanwhile, so {run.name!r} was not begun. Try again.")
        run = replace(with_free_id(store, run), instance=uuid.uuid4().hex)
        add_run(store, run)
        return run
