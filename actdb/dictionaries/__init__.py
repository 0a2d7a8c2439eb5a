"""Sparse dictionaries: reading other libraries' files into a store, and encoding rows that are stored.

`formats.py` reads files, `saving.py` puts them in one form, and `encoding.py` applies them. The arithmetic is in
`readouts/encoder.py`. It may import `query`, `ingest` and all below them.
"""
