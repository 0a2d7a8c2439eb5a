"""Comparing runs: whether they line up, how far their vectors moved, and how their scores changed.

It takes a session and the names of runs, and gives Arrow tables. `runs.py` is the place to start.
It may import the rest of `query`, `store` and `_util`.
"""
