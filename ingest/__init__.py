"""Prompts -> plan -> engine -> store. Internal: use `Database.ingest`."""
