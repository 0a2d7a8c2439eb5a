"""The three tables of a run's features: the non-zeros, each feature's sums, and the sums over all of them."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

BYTES_PER_VALUE = 6  # about, on disk
# `set_no` is a place in the run's `feature_sets`.
FEATURE_TABLES = {
    "features": pa.schema(
        {"set_no": pa.int16(), "prompt_id": pa.int64(), "pos": pa.int32(), "feature": pa.int32(), "value": pa.float32()}
    ),
    "feature_stats": pa.schema(
        {"set_no": pa.int16(), "feature": pa.int32(), "n_active": pa.int64(), "sum": pa.float64(), "max": pa.float32()}
    ),
    "feature_totals": pa.schema(
        {
            "set_no": pa.int16(),
            "is_first": pa.bool_(),
            "n_rows": pa.int64(),
            "n_active": pa.int64(),
            "error": pa.float64(),
            "squares": pa.float64(),
            "sum": pa.list_(pa.float64()),
        }
    ),
}
_GROUP_LINES = 1 << 16
_WAITING_LINES = 1 << 21
_ENCODINGS = {"prompt_id": "DELTA_BINARY_PACKED", "value": "BYTE_STREAM_SPLIT"}


def write_features(path: Path, pieces: Iterable[pa.Table]) -> None:
    """Sorted by feature, so that one feature lies in one row group of each part, as one prompt lies in one part.

    That also makes the column of features cost next to nothing. Lines of one feature keep their order.
    """
    table = pa.concat_tables([FEATURE_TABLES["features"].empty_table(), *pieces])
    features = table["feature"].to_numpy().astype(np.int64)
    keys = table["set_no"].to_numpy() * (features.max(initial=0) + 1) + features
    # With its place in each key's low digits, the quickest sort is stable too.
    keys = keys * len(table) + np.arange(len(table))
    keys.sort()
    order, table = keys % max(1, len(table)), table.combine_chunks()
    plain = [name for name in table.column_names if name not in _ENCODINGS]
    options = {"compression": "zstd", "use_dictionary": plain, "column_encoding": _ENCODINGS}
    with pq.ParquetWriter(path, table.schema, **options) as writer:
        for start in range(0, len(table), _GROUP_LINES):
            writer.write_table(table.take(order[start : start + _GROUP_LINES]))


def summed_stats(pieces: Iterable[pa.Table]) -> pa.Table:
    """One line for each feature. The pieces are added up as they come, since all of them may not fit in memory."""
    schema = FEATURE_TABLES["feature_stats"]

    def add_up(table: pa.Table) -> pa.Table:
        groups = table.group_by(["set_no", "feature"], use_threads=False)
        return groups.aggregate([("n_active", "sum"), ("sum", "sum"), ("max", "max")]).rename_columns(schema.names)

    total, n_added = schema.empty_table(), 0
    for piece in pieces:
        total = pa.concat_tables([total, piece])
        if len(total) > n_added + _WAITING_LINES:
            total = add_up(total)
            n_added = len(total)
    return add_up(total).sort_by([("set_no", "ascending"), ("feature", "ascending")])


def summed_totals(pieces: Iterable[pa.Table]) -> pa.Table:
    """One line for each set's first tokens, and one for its others. An `error` of NaN is unknown."""
    schema = FEATURE_TABLES["feature_totals"]
    totals: dict[tuple[int, bool], dict[str, object]] = defaultdict(dict)
    for piece in pieces:
        for line in piece.to_pylist():
            total = totals[line.pop("set_no"), line.pop("is_first")]
            total |= {name: np.add(total.get(name, 0), value) for name, value in line.items()}  # type: ignore[call-overload]
    lines = [{"set_no": number, "is_first": is_first, **total} for (number, is_first), total in sorted(totals.items())]
    return pa.Table.from_pylist(lines, schema)
