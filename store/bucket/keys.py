"""A name in a bucket, which is joined, shown and read as a `Path` is."""

from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias, TypeVar

from actdb.store.bucket.objects import Bucket
from actdb.store.bucket.ranges import ObjectFile

DUCKDB_PROTOCOL = "actdb"  # DuckDB reads a key as actdb://KEY


@dataclass(frozen=True)
class Key:
    bucket: Bucket
    path: str = ""  # under the bucket's URL, with no leading slash

    def __truediv__(self, name: str) -> "Key":
        return Key(self.bucket, f"{self.path}/{name}".lstrip("/"))

    def __str__(self) -> str:
        return f"{self.bucket.url}/{self.path}".rstrip("/")

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def parent(self) -> "Key":
        return Key(self.bucket, self.path.rpartition("/")[0])

    def is_file(self) -> bool:
        try:
            self.bucket.head(self.path)
        except FileNotFoundError:
            return False
        return True

    def read_bytes(self) -> bytes:
        return bytes(self.bucket.get(self.path).data)

    def open(self) -> ObjectFile:
        return ObjectFile(self.bucket, self.path, self.bucket.head(self.path))


Location: TypeAlias = Path | Key
AnyLocation = TypeVar("AnyLocation", bound=Location)  # for a function that gives the kind that it was given
