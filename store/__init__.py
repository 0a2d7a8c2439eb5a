"""The files of a store, as docs/format.md describes them. Internal: use `actdb.open`.

It takes records and blocks of rows from ingest, and gives records, arrays and the places of Parquet files to queries.
From the top, its layers are upkeep, backends, contents, store, format, files, bucket and local. Each may import those
below it, and `actdb._util`. None imports torch.
"""
