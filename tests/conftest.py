import contextlib
import functools
import io
import sys
import warnings
from types import SimpleNamespace
from unittest import mock

import hypothesis
import pytest

import actdb
from actdb.cli.main import main

hypothesis.settings.register_profile("actdb", derandomize=True, deadline=None, database=None, max_examples=25)
hypothesis.settings.load_profile("actdb")


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    import huggingface_hub.constants

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", huggingface_hub.constants.HF_HOME)
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    from tests.support.models import Tiny, build

    return functools.cache(lambda family="gpt2", bos=False: Tiny(build(family), tmp_path_factory.mktemp(family), bos))


@pytest.fixture
def db(tmp_path):
    return actdb.open(tmp_path / "store")


def run_cli(*words):
    """Run a command in this process, as the console script would."""
    out, err, status = io.StringIO(), io.StringIO(), 0
    with (
        mock.patch.object(sys, "argv", ["actdb", *map(str, words)]),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("always", actdb.Notice)
        try:
            main()
        except SystemExit as exit_:
            status = exit_.code or 0
    return SimpleNamespace(status=status, out=out.getvalue(), err=err.getvalue())


@pytest.fixture
def cli():
    return run_cli


@pytest.fixture(scope="session")
def world(tmp_path_factory):
    from tests.support.data import random_store

    db = actdb.open(tmp_path_factory.mktemp("world"))
    frame, x = random_store(db)
    return SimpleNamespace(db=db, frame=frame, x=x)
