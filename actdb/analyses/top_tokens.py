"""Reading any vector through a run's head."""

import pyarrow as pa

from actdb._util.arrays import NDArray
from actdb._util.errors import Error
from actdb.analyses.ends import EndsFinder
from actdb.analyses.options import TopTokenOptions
from actdb.query.sql.snapshot import Snapshot


def top_tokens(snapshot: Snapshot, vectors: NDArray, options: TopTokenOptions) -> pa.Table:
    """`vectors` is [components, width]. Of several, each line starts with its component's number."""
    run = snapshot.contents.run(options.run)
    ends = EndsFinder(snapshot.runs, options, norm=options.norm).require(run)
    if vectors.shape[1] != ends.width:
        raise Error(
            f"The vector is {vectors.shape[1]:,} wide, and the head of run {run.name!r} reads {ends.width:,}. "
            "Give a vector from that model's residual stream."
        )
    tables = [ends.top_tokens(vector, options.k) for vector in vectors]
    if len(tables) == 1:
        return tables[0]
    numbers = [pa.repeat(pa.scalar(i, pa.int32()), len(table)) for i, table in enumerate(tables)]
    return pa.concat_tables(table.add_column(0, "component", own) for table, own in zip(tables, numbers, strict=True))
