"""What enters a store without a model: vectors that a user already has, and labels added later.

Takes arrays, tables and files. Gives an imported run (`imports.py`) or an annotation (`labels.py`).
May import the store and all of `ingest` but `job` and `staging`.
"""
