"""The texts that the studies train on and ask: invented from a seed, or read from the user's files.

Takes a study's options and gives plain lists of facts, texts and prompts. It runs no model and opens no store.
It may import the studies' options and `rewording`, ingest's file readers, and query's word lists.
"""
