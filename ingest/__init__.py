"""Making runs: prompts and a model go in, and committed parts of a store come out. Internal: use `Database.ingest`.

`job.py` tells the story. The data goes prompts/ -> plans/ -> engines/ -> the store, with models/ and edits/ beside
it. staging/ checks a job first, and workers/ place and feed the engines. external/ stores what no model of ours made.
It may import `store` and `_util`, and never `query`.
"""
