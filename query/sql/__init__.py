"""A store as a DuckDB database: its views, the vector functions, and connections that threads can share.

It takes a store and SQL text, and gives relations and Arrow tables. `session.py` is the place to start; `needs.py`
reads what a query needs, and `catalog.py` makes views of just that, from the SQL in `views.py`. A function goes from
`functions.py` to `kernels.py`. It may import `scan`, `store` and `_util`.
"""
