"""A reader for each kind of file that needs more than a library call. `prompts.sources` chooses among them.

Each takes a file and a `Reading`, and gives pieces. May import `prompts.pieces`, `columns` and `skipping`.
"""
