"""Adding things to a store of either kind: runs and their rows, labels, tags, saved vectors and measures.

It takes a `Store` and what is to go into it, and gives back what was stored or an `Error` that says why not.
It may import `store`, `format`, `files`, `bucket` and `local`, and never a back end.
"""
