"""A store as a DuckDB database: its views, the vector functions, and connections that threads can share.

It takes a store and SQL text, and gives relations and Arrow tables. `session.py` is the place to start; a view's SQL is
in `views.py`, and a function goes from `functions.py` to `kernels.py`. It may import `scan`, `store` and `_util`.
"""
