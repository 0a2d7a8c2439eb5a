"""From a dataset to a plan: its tokens, and the rows to keep. Start at `plan.stage_plan`.

Takes `prompts.parquet` and a tokenizer. Gives a `Plan` record and its Parquet files, which `work.py` reads back for
an engine. No model runs here. May import `ingest.prompts`, `ingest.options`, `ingest.tokenizing` and the store.
"""
