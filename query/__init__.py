"""Reading a store: SQL, selections, reductions and comparisons. Internal: use `Database.sql` and `Database.select`.

It takes a store and SQL text, and gives relations, Arrow tables and arrays of vectors. Each layer may import only those
after it: compare, selection.py, reduce, select, sql, scan. All may import `store` and `_util`, and none `ingest`.
"""
