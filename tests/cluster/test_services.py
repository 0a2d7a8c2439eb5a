"""What S3's console, AWS's expiring keys and Ray's resources mean to actdb."""

from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import boto3
import numpy as np
import pytest
from botocore.credentials import RefreshableCredentials

import actdb
from actdb._util.cluster import node_resources
from actdb.query.reduce.partial import Reduction
from actdb.store.backends.opening import open_store
from actdb.store.bucket import objects
from actdb.store.files import list_names


def test_folders_that_a_console_made_are_not_content(s3):
    url = s3.new_url()
    prefix = url.removeprefix("s3://acts/")
    s3.client.put_object(Bucket="acts", Key=f"{prefix}/")
    db = actdb.open(url)
    db.import_activations({0: np.eye(3, dtype=np.float32)}, run="r")
    for folder in ("runs", "vectors"):
        s3.client.put_object(Bucket="acts", Key=f"{prefix}/{folder}/")
    assert list_names(open_store(url).root / "vectors") == []
    assert actdb.open(url).verify() == []
    db.remove("r")
    assert len(db.select()) == 0


def test_keys_are_not_used_after_they_expire(s3, monkeypatch):
    """The worst case: boto3 must renew keys only in their last 10 minutes."""
    expiry = datetime.now(UTC) + timedelta(minutes=10, seconds=30)
    keys = RefreshableCredentials("dummy", "dummy", "dummy", expiry, lambda: 1 / 0, "sso")
    monkeypatch.setattr(boto3.Session, "get_credentials", lambda session: keys)
    assert datetime.now(UTC) < objects._aws_credentials("s3://acts")()["expires_at"] < expiry


def fake_ray(*kinds, submit=None):
    nodes = [{"Alive": True, "Resources": {"CPU": 1, "GPU": 1, f"accelerator_type:{kind}": 1}} for kind in kinds]
    return SimpleNamespace(
        nodes=lambda: nodes,
        put=lambda value: value,
        cluster_resources=lambda: {"CPU": len(nodes), "GPU": len(nodes)},
        remote=lambda **resources: lambda task: SimpleNamespace(remote=lambda *args: submit(resources, *args)),
    )


def test_only_cuda_devices_count_as_gpus():
    nodes = node_resources(fake_ray("M1", "M4-Max", "Intel-GPU-Max-1550", "M60", "H100", "AMD-Instinct-MI300X-OAM"))
    assert ["GPU" in node for node in nodes] == [False, False, False, True, True, True]
    with pytest.raises(actdb.Error, match="The Ray cluster has no GPU"):
        Reduction("variance", 3, None, "cuda").run_on_ray(fake_ray("M2"), [], 1)


@pytest.mark.parametrize(("asked", "expected"), [("auto", (0, "cpu")), ("cuda", (1, "cuda")), ("cuda:1", (1, "cuda"))])
def test_a_reduction_uses_only_a_gpu_that_ray_gave_it(asked, expected, monkeypatch):
    class Submitted(Exception):
        pass

    def submit(resources, work, rows):
        raise Submitted(resources["num_gpus"], work.args[0].device)

    monkeypatch.setattr("actdb.query.reduce.partial.by_parts", lambda *piece: [piece])
    with pytest.raises(Submitted) as submitted:
        Reduction("variance", 3, None, asked).run_on_ray(fake_ray("H100", submit=submit), [()], 1)
    assert submitted.value.args == expected
