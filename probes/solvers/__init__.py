"""Fitting linear models to rows that need not fit in memory, for every fold in the same passes.

Takes a `Problem` and gives a `LinearPredictor` for each training set and penalty: start at `problem.py`.
It may import the probes' options, `query`, `store` and `_util`.
"""
