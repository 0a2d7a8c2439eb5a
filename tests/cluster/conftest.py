"""Run by `make test-cluster`. Without Ray or the S3 packages these tests fail; they never skip."""

import os
import secrets

import pytest

from tests.support.s3 import serving

# Read when Ray is imported: stay on loopback, and report nothing.
os.environ |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0", "OMP_NUM_THREADS": "1"}
os.environ |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex()}


@pytest.fixture(scope="session")
def server():
    with serving() as proxy:
        yield proxy


@pytest.fixture
def s3(server, tmp_path, monkeypatch):
    """With an empty cache, and no faults."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    yield server
    server.fault = lambda method, path: None
