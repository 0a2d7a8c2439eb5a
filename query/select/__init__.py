"""The work behind a `Selection`: finding its rows, grouping them, and getting them out.

It takes a SQL condition or a relation, and gives a `RowSet`, and from that arrays, files and training batches.
It may import `sql`, `scan`, `store` and `_util`.
"""
