"""Probes, their controls, and centroid analysis. Internal: use `Database.probe` and `.centroids`."""
