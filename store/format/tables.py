"""What a run keeps beside its vectors: a Parquet file for each part, and one for all of them once it is sealed."""

from collections.abc import Collection, Iterable

import pyarrow as pa
import pyarrow.parquet as pq

from actdb.store.bucket.keys import AnyLocation, Location
from actdb.store.files import file_checksum, replacing
from actdb.store.format.attention import ATTENTION, write_attention
from actdb.store.format.feature_tables import FEATURE_TABLES, summed_stats, summed_totals, write_features
from actdb.store.format.index import IndexWriter

_KEYS = {"edit": pa.string(), "prompt_id": pa.int64()}
LOGIT_STATISTICS = ("entropy", "top_logprob", "logit_max", "logit_mean", "logit_std", "logsumexp")
_MEASURED = {**_KEYS, "site": pa.string(), "layer": pa.int32()}
TABLES = {
    "scores": pa.schema({**_KEYS, "name": pa.string(), "logprob": pa.float64(), "n_tokens": pa.int32()}),
    "predictions": pa.schema(
        {
            **_KEYS,
            "pos": pa.int32(),
            "logprob": pa.float32(),
            "top_token_id": pa.int32(),
            "top_token": pa.string(),
            **dict.fromkeys(LOGIT_STATISTICS, pa.float32()),
        }
    ),
    "generations": pa.schema(
        {
            **_KEYS,
            "continuation": pa.string(),
            "continuation_ids": pa.list_(pa.int32()),
            "stopped": pa.bool_(),
            "token_ids": pa.list_(pa.int32()),
        }
    ),
    "measures": pa.schema(
        {**_MEASURED, "pos": pa.int32(), "name": pa.string(), "value": pa.float32(), "detail": pa.string()}
    ),
    "pooled_scores": pa.schema(
        {
            **_MEASURED,
            "turn": pa.int32(),
            "name": pa.string(),
            "score": pa.float32(),
            "flagged": pa.bool_(),
            "detail": pa.string(),
        }
    ),
    "draws": pa.schema({**_KEYS, "sample_no": pa.int32(), "token_ids": pa.list_(pa.int32())}),
    "attention": ATTENTION,
    "estimates": pa.schema({"edit_no": pa.int32(), "prompt_id": pa.int64(), "estimates": pa.list_(pa.float32())}),
    **FEATURE_TABLES,
}
_SUMMED = {"feature_stats": summed_stats, "feature_totals": summed_totals}


def table_path(run_folder: AnyLocation, name: str, part: int | None) -> AnyLocation:
    """The file of one part, or with None the merged file of a sealed run."""
    return run_folder / "tables" / name / f"{'all' if part is None else part}.parquet"  # type: ignore[return-value]


def merged(names: Iterable[str]) -> list[str]:
    """The tables that sealing joins. The others may be most of a store, so they stay in their parts alone."""
    return [name for name in names if name not in ("features", "attention", "estimates")]


def table_paths(run_folder: Location, name: str, committed: Collection[int]) -> list[Location]:
    """The files that hold a table. The store gives a sealed run's parts as a range."""
    parts = [None] if isinstance(committed, range) and merged([name]) else sorted(committed)
    return [table_path(run_folder, name, part) for part in parts]


def write_table(path: Location, name: str, pieces: Iterable[pa.Table]) -> str:
    """Write a synced file, and return its checksum."""
    with replacing(path) as temporary:
        if name == "features":
            write_features(temporary, pieces)
        elif name == "attention":
            write_attention(temporary, pieces)
        else:
            with IndexWriter(temporary, TABLES[name]) as writer:
                for piece in [_SUMMED[name](pieces)] if name in _SUMMED else pieces:
                    writer.write(piece)
        return file_checksum(temporary)


def merge_table(run_folder: Location, name: str, n_parts: int) -> str:
    """Join the parts' files into one, and return its checksum."""
    pieces = (
        pq.ParquetFile(pa.BufferReader(table_path(run_folder, name, part).read_bytes())).read()
        for part in range(n_parts)
    )
    return write_table(table_path(run_folder, name, None), name, pieces)
