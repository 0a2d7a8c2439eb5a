"""How much of this machine the process may use. A Slurm job or a container gets less than the machine has."""

import os
from functools import cache
from typing import Any

from actdb._util.errors import parse_size

_DUCKDB_SHARE = 0.8  # of the memory that it finds, DuckDB takes this much as its limit


def usable_memory() -> int:
    """In bytes."""
    import duckdb

    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    try:
        limit = parse_size("DuckDB's memory limit", _duckdb_default("memory_limit"), 0)
    except duckdb.OutOfMemoryException:  # Slurm's `--mem=0` asks for all the memory, and DuckDB reads it as none
        return physical
    return min(physical, int(limit / _DUCKDB_SHARE))


def usable_cores() -> int:
    n_threads = int(_duckdb_default("threads", memory_limit="100MB"))
    # DuckDB overlooks the CPU set, which is how taskset and most schedulers share out a node. macOS has none.
    return min(n_threads, len(os.sched_getaffinity(0))) if hasattr(os, "sched_getaffinity") else n_threads


@cache
def _duckdb_default(setting: str, **config: Any) -> Any:
    """What DuckDB chooses for a setting, from Slurm's variables and the process's cgroup."""
    import duckdb

    with duckdb.connect(config=config) as connection:
        return connection.execute(f"SELECT current_setting('{setting}')").fetchall()[0][0]
