"""DuckDB views, vector functions, selections and reductions. Internal: use `Database.sql` and `.select`."""
