"""The two kinds of store: in a folder, and in a bucket.

`open_store` takes a path or a URL, and gives a `Store`, so that no caller needs to know which kind it has.
A `*_store.py` has the lock and adds or removes folders, and its `*_part.py` writes and commits one part. The bucket's
lock itself is in `bucket/lease.py`. This package may import everything in `actdb.store` but `upkeep`.
"""
