"""Reading a query that gives a new vector for each of some stored rows, as `Database.derive` takes it."""

from collections.abc import Iterator
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa

from actdb._util.arrays import NDArray
from actdb._util.errors import Error, listing, notify
from actdb.query.scan.handles import Handles, as_handle_type, is_handle_type
from actdb.query.sql.session import Session
from actdb.store.format.records import ArraySpec, Run

_BATCH_ROWS = 2048


def vectors_by_array(session: Session, source: Any) -> Iterator[tuple[Run, ArraySpec, NDArray, pa.Array]]:
    """Yield some rows of one array, and their vectors as lists of float32. `source` is SQL, a relation or a table."""
    if isinstance(source, str):
        source = session.sql(source)
    elif isinstance(source, pa.Table):
        source = session.relation_of(source)
    if not isinstance(source, duckdb.DuckDBPyRelation):
        raise Error(
            f"Cannot derive a run from a {type(source).__name__}. Give a query with `act` and `vector`. "
            "It can read a data frame by its variable's name: FROM frame"
        )
    names = [name.lower() for name in source.columns]
    if names.count("act") != 1 or names.count("vector") != 1:
        raise Error(
            f"The relation has the columns {listing(source.columns)}. Give it one `act`, the row that a vector stands "
            "for, and one `vector`."
        )
    if others := [name for name in source.columns if name.lower() not in ("act", "vector")]:
        notify(f"Only `act` and `vector` are stored, not {listing(others)}. Add columns with annotate.")
    type_ = source.types[names.index("vector")]
    is_list = type_.id in ("list", "array")
    if not is_list and type_.id != "struct":
        raise Error(f"`vector` holds {type_} values. Give lists of numbers, such as vec_sub(a.act, b.act).")
    reader = source.project("act, vector::FLOAT[]" if is_list else "act, vec(vector)").to_arrow_reader(_BATCH_ROWS)
    if not is_handle_type(reader.schema.field(0).type):
        raise Error("`act` does not hold handles. Select act from the activations view.")
    session.current()  # so that the handles of a table can be looked up
    stored_arrays = session.scope.stored_arrays
    for batch in reader:
        acts = as_handle_type(batch[0], stored_arrays)
        if any(column.null_count for column in acts.flatten()):
            raise Error("The relation has rows whose act is NULL. Leave them out with: WHERE act IS NOT NULL")
        handles = Handles(stored_arrays, *(column.to_numpy() for column in acts.flatten()))
        for stored_array, places, rows in handles.by_array():
            array = stored_array.values
            array.check_rows(rows)
            yield array.run, array.spec, rows.copy(), batch[1].take(np.r_[places])
