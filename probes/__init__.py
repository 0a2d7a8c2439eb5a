"""Probes, their controls, and centroid analysis. Internal: use `Database.probe` and `.centroids`.

Takes a selection's rows and options, and gives Arrow tables and fitted estimators. `probe.py` and `centroids.py` are
the two entries. It may import `query`, `store` and `_util`, and never `ingest`: it runs no model.
"""
