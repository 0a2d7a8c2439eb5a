"""Named directions, bases and probes: one Parquet file each, with a line per component or hidden unit."""

import json
from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from actdb._util.arrays import NDArray
from actdb._util.errors import Error, first_line, listing
from actdb.store.bucket.keys import Location
from actdb.store.files import list_names, open_parquet, replacing
from actdb.store.local import content_id
from actdb.store.store import Store

VECTORS = pa.schema(
    {
        "name": pa.string(),
        "component": pa.int32(),
        "vector": pa.list_(pa.float64()),
        "bias": pa.float64(),
        "origin": pa.string(),
    }
)


@dataclass(frozen=True)
class SavedVector:
    """An affine map, `x @ weights.T + bias`. A plain direction has one component and no bias."""

    name: str
    weights: NDArray  # [components, width]
    bias: NDArray  # [components]
    origin: dict[str, Any] = field(default_factory=dict)
    later_layers: tuple[tuple[NDArray, NDArray], ...] = ()  # of an MLP: the weights and bias after each ReLU

    @property
    def layers(self) -> tuple[tuple[NDArray, NDArray], ...]:
        return (self.weights, self.bias), *self.later_layers


def check_is_probe(saved: SavedVector) -> None:
    if "settings" not in saved.origin:
        raise Error(f"{saved.name!r} is a vector, not a probe. Read it from the vectors view.")


def as_weights(name: str, values: Any) -> NDArray:
    """Check a user's vector or matrix, and return it as float64 [components, width]."""
    if hasattr(values, "detach"):  # a tensor, recognised without importing torch
        values = values.detach().cpu().double().numpy()
    try:
        weights = np.asarray(values, np.float64)
    except (TypeError, ValueError) as error:
        raise Error(f"Vector {name!r} is not an array of numbers of one width ({error}).") from None
    if weights.ndim not in (1, 2) or not weights.size:
        raise Error(f"Vector {name!r} has shape {weights.shape}. Give [width] or [components, width].")
    if not np.isfinite(weights).all():
        raise Error(f"Vector {name!r} holds NULL, NaN or infinity. Give finite numbers.")
    return np.atleast_2d(weights)


def save_vector(store: Store, saved: SavedVector) -> None:
    if not isinstance(saved.name, str) or not saved.name.strip() or not saved.name.isprintable():
        raise Error(f"A vector cannot be named {saved.name!r}. Give printable text.")
    lines = [line for weights, _ in saved.layers for line in weights]
    sizes = {"layer_sizes": [len(bias) for _, bias in saved.layers]} if saved.later_layers else {}
    n, biases = len(lines), np.concatenate([bias for _, bias in saved.layers])
    columns = [[saved.name] * n, range(n), lines, biases, [json.dumps(saved.origin | sizes)] * n]
    table = pa.table(columns, schema=VECTORS)
    with store.lock(), replacing(vector_path(store, saved.name)) as temporary:
        pq.write_table(table, temporary, write_page_checksum=True)


def load_vector(store: Store, name: str) -> SavedVector:
    if not isinstance(name, str):
        raise Error(f"A {type(name).__name__} is no name. Save it with db.save_probe or db.save_vector, and give that.")
    path = vector_path(store, name)
    if not path.is_file():
        names = sorted(read_vector(other).name for other in vector_paths(store))
        raise Error(f"No vector is saved as {name!r}. Saved: {listing(names)}. Save one with db.save_vector.")
    return read_vector(path)


def read_vector(path: Location) -> SavedVector:
    try:
        table = open_parquet(path, page_checksum_verification=True).read()
        origin = msgspec.convert(json.loads(table["origin"][0].as_py()), dict[str, Any])
        cuts = np.cumsum(msgspec.convert(origin.pop("layer_sizes", []), list[int]))[:-1]
        lines, biases = (np.split(table[name].to_numpy(), cuts) for name in ("vector", "bias"))
        first, *later = ((np.stack(list(own)), bias) for own, bias in zip(lines, biases, strict=True))
        return SavedVector(table["name"][0].as_py(), *first, origin, tuple(later))
    except (OSError, ValueError, KeyError, IndexError, msgspec.ValidationError) as error:
        raise Error(f"{path} is damaged ({first_line(error)}). Delete it and save the vector again.") from None


def vector_path(store: Store, name: str) -> Location:
    return store.root / "vectors" / f"{content_id(name)}.parquet"


def vector_paths(store: Store) -> list[Location]:
    return [store.root / "vectors" / name for name in list_names(store.root / "vectors")]
