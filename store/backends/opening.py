"""Which kind of store a path names."""

import os
from pathlib import Path

from actdb._util.errors import Error
from actdb.store.backends.bucket_store import BucketStore
from actdb.store.backends.folder_store import FolderStore
from actdb.store.store import Store


def open_store(path: str | os.PathLike[str]) -> Store:
    # Path("s3://a/b") drops one of the slashes.
    if isinstance(path, Path) and path.parts[:1] in (("s3:",), ("gs:",)):
        raise Error(f"{str(path)!r} is a URL that Path has spoilt. Give it as a string.")
    if "://" in str(path):
        return BucketStore(str(path))
    return FolderStore(Path(path).expanduser().resolve())
