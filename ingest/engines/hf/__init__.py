"""The engine that runs a transformers model in this process, chosen by `engine="torch"`.

`engine.py` takes a window of prompts and gives its rows. It runs them with forward/, continues them with
`generate.py`, and trusts a fast path only after checks/ has. Each of those may import the ones before it.
"""
