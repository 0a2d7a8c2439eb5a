"""From a user's prompts to a dataset. Start at `dataset.stage_prompts`.

Takes files, tables or lists of texts, chats or token ids. Gives a `Dataset` record and its `prompts.parquet`, and
the tokens too where the text depends on the tokenizer. May import `ingest.options`, `ingest.tokenizing` and the store.
"""
