"""The on-disk format, as docs/format.md describes it. Internal: use `actdb.open`."""
