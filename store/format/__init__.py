"""The files of a run: JSON records, Zarr arrays, Parquet indexes and tables, and the parts in which they are written.

It takes locations and rows, and gives checked records and arrays. It may import `files`, `bucket` and `local`.
"""
