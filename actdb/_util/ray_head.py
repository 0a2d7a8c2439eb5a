"""A script that holds a Ray cluster on this machine. `cluster.py` runs it in a child process.

It prints the cluster's address, and stops the cluster when its input gives a line or ends, as it does if the parent
is killed. It is a process of its own because the cluster needs another environment than the user's program has.
"""

import os
import site
import sys
from pathlib import Path

ADDRESS_PREFIX = "address: "


def main(home: str) -> None:
    """`home` is an empty folder, which the parent removes."""
    # Even with usage statistics off, the head asks cloud metadata services where it is, unless it finds this file.
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")
    os.environ["PYTHONUSERBASE"] = site.getuserbase()  # packages in the real home must still be found
    os.environ["HOME"] = home
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    # Despite its name, this keeps Ray on loopback on any system. Whoever can reach Ray can run code on it.
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    import ray  # only now, since it reads those variables as it is imported

    # A head from `ray start` would report that its usage statistics are off. One from `ray.init` sends nothing.
    # If it found TPUs, it would ask the metadata service about them.
    context = ray.init(
        "local", include_dashboard=False, resources={"TPU": 0}, logging_level="error", log_to_driver=False
    )
    try:
        print(ADDRESS_PREFIX + context.address_info["gcs_address"], flush=True)
        sys.stdin.readline()
    finally:
        ray.shutdown()


if __name__ == "__main__":
    main(sys.argv[1])
