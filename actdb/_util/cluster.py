"""Joining a Ray cluster, or starting one on this machine, for as long as some work lasts."""

import os
import secrets
import site
import socket
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

from actdb._util.errors import Error, first_line, require


@contextmanager
def connected(address: str) -> Iterator[Any]:
    """Yield the `ray` module. A connection that the caller made is used as it is, and left open."""
    require("ray", "--ray", "ray")
    import ray

    with ExitStack() as stack:
        if not ray.is_initialized():
            quiet = {"logging_level": "error", "log_to_driver": False}
            stack.callback(ray.shutdown)
            try:
                if address == "local":
                    _start(ray, stack, quiet)
                else:
                    _check_listening(address)
                    ray.init(address, **quiet)
            except (OSError, ValueError, RuntimeError) as error:
                raise Error(
                    f"Cannot join Ray at {address!r}: {first_line(error).rstrip('.')}. Give its head's "
                    "HOST:PORT, auto on one of its nodes, or local to start one."
                ) from None
        try:
            yield ray
        except ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, Error):
                raise error.cause from None
            raise
        except ray.exceptions.RayError as error:
            raise Error(
                f"Ray gave up on a worker: {first_line(error)} Committed parts are kept. Check that each node has "
                "actdb and enough memory, then run the same command again."
            ) from error


def _check_listening(address: str) -> None:
    """Ray itself would keep trying for many minutes."""
    if address != "auto":
        host, _, port = address.removeprefix("ray://").rpartition(":")
        socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()


def _start(ray: Any, stack: ExitStack, options: dict[str, Any]) -> None:
    """On loopback, since Ray lets whoever reaches it run code, and asking nobody outside about anything."""
    from ray._private import ray_constants

    # Even with usage statistics off, the head asks cloud metadata services where it is, unless it finds this file.
    home = stack.enter_context(tempfile.TemporaryDirectory(prefix="actdb-"))
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")
    workers = {"env_vars": {"HOME": str(Path.home())}}
    environment = {"HOME": home, "PYTHONUSERBASE": site.getuserbase(), "RAY_USAGE_STATS_ENABLED": "0"}
    environment["RAY_AUTH_TOKEN_PATH"] = os.environ.get("RAY_AUTH_TOKEN_PATH") or str(_usual_token())
    environment[ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR] = "0"
    with patch.dict(os.environ, environment), patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False):
        ray.init("local", include_dashboard=False, runtime_env=workers, **options)


def _usual_token() -> Path:
    """The user's own access token, made where Ray would make it if it had the real home."""
    path = Path.home() / ".ray" / "auth_token"
    path.parent.mkdir(0o700, exist_ok=True)
    with suppress(FileExistsError), os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
        file.write(secrets.token_hex())
    return path
