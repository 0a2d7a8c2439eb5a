"""Means, variances and covariances by group, in one pass over the rows.

It takes a `RowSet` and gives `Moments`. `reductions.py` is the place to start.
It may import `select`, `sql`, `scan`, `store` and `_util`.
"""
