"""Faults, injected through Python's audit hooks, which see every file operation without knowing actdb's code."""

import contextlib
import json
import multiprocessing
import os
import signal
import sys
import warnings

import actdb

_CHANGES = ("os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.truncate", "os.chmod", "os.link", "os.symlink")
_watchers = []


def _audit(event, args):
    if _watchers and event in (*_CHANGES, "open", "os.listdir", "os.scandir") and not isinstance(args[0], int | None):
        changes = event in _CHANGES or (event == "open" and bool(args[2] & (os.O_WRONLY | os.O_RDWR | os.O_CREAT)))
        _watchers[-1](os.fsdecode(args[0]), changes)


sys.addaudithook(_audit)


def unchecked_record(path):
    """A record's values without its checksum, so that they can be changed and written as an earlier release would."""
    return {key: value for key, value in json.loads(path.read_text()).items() if key != "checksum"}


@contextlib.contextmanager
def watching(see):
    """Call `see(path, changes)` before each file operation."""
    _watchers.append(see)
    try:
        yield
    finally:
        _watchers.pop()


def _child(store, step, number, call, args):
    steps = iter(range(1 << 30))

    def see(path, changes):
        if changes and path.startswith(str(store)) and next(steps) == step:
            os.kill(os.getpid(), number)

    warnings.simplefilter("ignore", actdb.Notice)
    with watching(see):
        call(actdb.open(store), *args)


def killed_at(step, db, call, *args, number=signal.SIGKILL):
    """Run `call(db, *args)` in a process that is signalled just before its change number `step`. Gives its status."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        [
            "tests.store.test_faults",
            "actdb.ingest.job",
            "actdb.ingest.external.imports",
            "zarr",
            "pyarrow.pandas_compat",
            "pandas",
            "transformers.models.gpt2.modeling_gpt2",
        ]
    )
    process = context.Process(target=_child, args=(db.path, step, number, call, args))
    process.start()
    process.join()
    return process.exitcode
