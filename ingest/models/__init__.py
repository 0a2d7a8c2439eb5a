"""Finding, identifying and loading a model.

Takes a hub name, a folder or a model in memory. Gives a `Model`, its fingerprint, its tokenizer, and an `Anatomy`
that says where each site lies. Of ingest, it may import only the modules at the bottom, such as `options`.
"""
