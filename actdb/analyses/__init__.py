"""What stored rows say about a model's layers and tokens. Internal: use `Database.analyze`.

Takes a selection's rows and an analysis's name, and gives an Arrow table; some also save a value for each token.
Start at `run.py`. It may import `probes`, `query`, `ingest`, `store` and `_util`.
"""
