"""A bucket as DuckDB sees it. Its own S3 extension would have to be downloaded, and would go around the cache."""

import re
from datetime import UTC, datetime
from typing import Any

import fsspec

from actdb.store.bucket.keys import DUCKDB_PROTOCOL
from actdb.store.bucket.objects import Bucket, Object
from actdb.store.bucket.ranges import ObjectFile


class BucketFiles(fsspec.AbstractFileSystem):  # type: ignore[misc]
    """Reads `actdb://KEY`, and remembers each object's version until `forget`."""

    protocol = DUCKDB_PROTOCOL
    cachable = False

    def __init__(self, bucket: Bucket) -> None:
        super().__init__()
        self._bucket = bucket
        self._heads: dict[str, Object] = {}

    def forget(self) -> None:
        self._heads = {}

    def _head(self, path: str) -> tuple[str, Object]:
        key = self._strip_protocol(path)
        # Users' SQL can name any actdb:// path, so only the names of a store's Parquet files are served.
        if not re.fullmatch(r"\w+(/\w+)*\.parquet", key):
            raise FileNotFoundError(path)
        head = self._heads.get(key)
        if head is None:
            head = self._bucket.head(key)
            self._heads[key] = head
        return key, head

    def glob(self, path: str, **options: Any) -> list[str]:
        """Makes no request, since a view names hundreds of files and a query opens few of them."""
        return [self._strip_protocol(path)]

    def info(self, path: str, **options: Any) -> dict[str, Any]:
        key, head = self._head(path)
        return {"name": key, "size": head.size, "type": "file"}

    def isdir(self, path: str) -> bool:
        return False

    def modified(self, path: str) -> datetime:
        """Always the present time, so that DuckDB keeps no copy of its own."""
        return datetime.now(UTC)

    def _open(self, path: str, mode: str = "rb", **options: Any) -> ObjectFile:
        if mode != "rb":
            raise PermissionError(f"{path} is read-only")
        return ObjectFile(self._bucket, *self._head(path))
