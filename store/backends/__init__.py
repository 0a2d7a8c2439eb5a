"""The two kinds of store: in a folder, and in a bucket.

`open_store` takes a path or a URL, and gives a `Store`, so that no caller needs to know which kind it has.
It may import everything in `actdb.store` but `upkeep`.
"""
