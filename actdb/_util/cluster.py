"""Joining a Ray cluster, or starting one on this machine, for as long as some work lasts."""

import faulthandler
import logging
import os
import re
import resource
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

from actdb._util import ray_head
from actdb._util.errors import Error, first_line, require
from actdb._util.scratch import Scratch
from actdb._util.spelling import option

_CONNECT_SECONDS = 10
_STOP_SECONDS = 60
_VARIABLES_THAT_RAY_SETS = ("PYTHONBREAKPOINT", "RAY_CLIENT_MODE")
# Ray counts these as GPUs too, and torch does not reach them as `cuda`. NVIDIA's M10 and M60 have two digits.
_OTHER_GPUS = re.compile(r"accelerator_type:(M\d(-\w+)?|Intel-.*)")


@contextmanager
def connected(address: str) -> Iterator[Any]:
    """Yield the `ray` module. A connection that the caller made is used as it is, and left open."""
    require("ray", option("ray"), "ray")
    with ExitStack() as stack:
        for name in _VARIABLES_THAT_RAY_SETS:
            stack.callback(_set_variable, name, os.environ.get(name))
        import ray

        if not ray.is_initialized():
            try:
                if address == "local":
                    _start_and_join(ray, stack)
                else:
                    _check_listening(address)
                    _join(ray, address, stack)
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


def node_resources(ray: Any) -> list[dict[str, float]]:
    """What each living node has. `GPU` is there only for CUDA devices."""
    nodes = [dict(node["Resources"]) for node in ray.nodes() if node["Alive"]]
    for node in nodes:
        if any(_OTHER_GPUS.fullmatch(name) for name in node):
            node.pop("GPU", None)
    return nodes


def _check_listening(address: str) -> None:
    """Fail soon if nothing is there. Ray itself would keep trying for many minutes."""
    if address != "auto":
        host, _, port = address.removeprefix("ray://").rpartition(":")
        socket.create_connection((host.strip("[]"), int(port)), timeout=_CONNECT_SECONDS).close()


def _join(ray: Any, address: str, stack: ExitStack, **options: Any) -> None:
    """Connect until the stack closes, and then undo all that `ray.init` did to this process."""
    logger = logging.getLogger("ray")
    stack.callback(logger.setLevel, logger.level)
    for handler in logger.handlers:
        stack.callback(handler.setFormatter, handler.formatter)
    stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE))
    if not faulthandler.is_enabled():
        stack.callback(faulthandler.disable)

    @stack.callback
    def leave() -> None:
        with _sigterm_handler_kept():
            ray.shutdown()

    with _sigterm_handler_kept():
        ray.init(address, logging_level="error", log_to_driver=False, **options)


@contextmanager
def _sigterm_handler_kept() -> Iterator[None]:
    """Ray replaces the handler when it connects, and again when it disconnects."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        # Python can set a handler only from the main thread, and only one that it knows.
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


def _set_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value


def _start_and_join(ray: Any, stack: ExitStack) -> None:
    from ray._private import ray_constants

    address = stack.enter_context(_local_head())
    # Workers inherit the head's stand-in home, and need the real one for their caches and credentials.
    runtime_env = {"env_vars": {"HOME": str(Path.home())}}
    # Without this, Ray swaps a loopback address for the machine's outward one, where the head does not listen.
    with patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False):
        _join(ray, address, stack, runtime_env=runtime_env)


@contextmanager
def _local_head() -> Iterator[str]:
    """Run `ray_head.py` in a child process, and yield its cluster's address."""
    token_path = os.environ.get("RAY_AUTH_TOKEN_PATH") or str(_default_token_path())
    with (
        Scratch() as home,
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(
            [sys.executable, "-P", ray_head.__file__, home],  # -P keeps its neighbours from hiding other modules
            env=os.environ | {"RAY_AUTH_TOKEN_PATH": token_path},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            start_new_session=True,  # Ctrl-C is for this process, which then stops the head in good order
        ) as head,
    ):
        try:
            for line in head.stdout or ():
                if line.startswith(ray_head.ADDRESS_PREFIX):
                    yield line.removeprefix(ray_head.ADDRESS_PREFIX).strip()
                    return
            log.seek(0)
            last_line = log.read().strip().rpartition("\n")[2]
            raise RuntimeError(f"its head did not start ({last_line or 'it gave no reason'})")
        finally:
            try:
                # A line, since closing the pipe says nothing while a fork of this process holds it too.
                head.communicate("\n", timeout=_STOP_SECONDS)
            except subprocess.TimeoutExpired:
                head.kill()  # Ray's own processes end with their parent


def _default_token_path() -> Path:
    """The file where this process looks for Ray's access token, made if need be. The head must use the same."""
    path = Path.home() / ".ray" / "auth_token"
    path.parent.mkdir(0o700, exist_ok=True)
    with suppress(FileExistsError), os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
        file.write(secrets.token_hex())
    return path
