"""Rows in int8: how far they may be off, and that every reader sees the values that plain zarr does."""

import numpy as np
import pytest
import safetensors.numpy
import torch
import zarr
from numpy.testing import assert_allclose, assert_array_equal

import actdb
from actdb.ingest.engines.hf import engine
from actdb.query.scan.tiles import pick, widen
from actdb.query.scan.upload import upload_tiles
from actdb.store.format import casting
from actdb.store.format.encodings import decode, row_bytes
from tests.support.data import add_run
from tests.support.models import ragged
from tests.support.pretend import pretend_gpu

WIDTH = 61  # two whole blocks, then eight values, then five; and the scales lie at odd addresses
ROWS = np.random.default_rng(0).standard_t(3, (600, WIDTH)).astype(np.float32)


def errors(found, expected):
    expected = expected.astype(np.float64)
    return np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1).clip(1e-300)


def with_plain_zarr(folder, width):
    stored = zarr.open_array(folder, mode="r")[:]
    scales = (stored[:, width:].copy().view("<u2").astype(np.uint32) << 16).view(np.float32)
    return stored[:, :width] * scales.repeat(24, axis=1)[:, :width]


@pytest.mark.parametrize("width", [1, 2, 8, 23, 24, 25, 61, 512])
def test_no_row_is_off_by_more_than_two_percent(width):
    random = np.random.default_rng(width)
    # The worst case: one large value in each block, and all others half a step from two whole ones.
    worst = np.where(np.arange(width) % 24 == 0, 127, np.linspace(0.49, 0.51, 200)[:, None])
    shapes = np.vstack([worst / 127, random.standard_cauchy((200, width)), np.eye(1, width), np.zeros((1, width))])
    shapes /= np.abs(shapes).max(axis=1, keepdims=True).clip(1e-300)
    rows = np.vstack([shapes * size for size in (1.1e-32, 1e-20, 1, 127.01, 1e20, 3e38)]).astype(np.float32)
    stored = casting.to_stored(torch.from_numpy(rows), "int8")
    chunk, offsets = casting.as_array(stored), np.arange(len(rows))
    found = decode(chunk, "int8")
    assert (0.019 if width == 24 else 0) < errors(found, rows).max() + 0.0002 < 0.02
    assert_array_equal(casting.to_floats(stored), found)
    assert_array_equal(casting.to_floats(stored[1:2]), found[1:2])
    assert_array_equal(widen(chunk, offsets), found)
    assert_array_equal(pick(chunk, offsets, offsets % width), found[offsets, offsets % width])
    with pytest.raises((TypeError, ValueError)):  # so that no reader can take the bytes for the values
        chunk.astype(np.float32)


def test_the_share_of_bytes():
    assert all(row_bytes("int8", width) <= 0.55 * 2 * width for width in [64, 96, *range(116, 20_000)])


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (1e-35, "nothing above 1e-35, which is too small for int8"),
        (1e-60, "too small"),
        (1e39, "too large for int8"),
        (np.nan, "NaN or infinity"),
        (-np.inf, "NaN or infinity"),
    ],
)
def test_what_cannot_be_held_is_refused(db, value, message):
    with pytest.raises(actdb.Error, match=f"row 1, holds .*{message}"):
        db.import_activations(np.array([[1.0, 2], [0, value]]), run="base", store_dtype="int8")
    assert db._store.contents().runs == {}


@pytest.fixture(scope="module")
def twins(tmp_path_factory):
    """A store with a run in int8, and one in float32 of the values that plain zarr reads from it."""
    db, labels = actdb.open(tmp_path_factory.mktemp("int8")), {"label": np.arange(600) // 7 % 2}
    add_run(db, "int8", ROWS, labels, store_dtype="int8")
    x = with_plain_zarr(next(db.path.glob("runs/*/acts.zarr/resid_post/0")), WIDTH)
    add_run(db, "float32", x, labels)
    db.save_vector("v", ROWS[0])
    return db, x


def test_sql_functions(twins):
    db, x = twins
    assert errors(x, ROWS).max() < 0.02
    assert db.verify() == []
    calls = ["vec(act)", f"dim(act, row % {WIDTH})", "norm(act)", "dot(act, 'v')", "distance(act, 'v')"]
    query = f"SELECT {', '.join(calls)} FROM activations WHERE run = 'int8' ORDER BY row"
    expected = [x, x[np.arange(600), np.arange(600) % WIDTH], np.linalg.norm(x, axis=1), x @ ROWS[0]]
    expected.append(np.linalg.norm(x - ROWS[0], axis=1))
    for found, values in zip(zip(*db.sql(query).fetchall(), strict=True), expected, strict=True):
        assert_allclose(found, values, rtol=1e-5, atol=1e-4)
    with pytest.raises(actdb.Error, match=f"no dimension {WIDTH}"):
        db.sql(f"SELECT dim(act, {WIDTH}) FROM activations WHERE run = 'int8'").fetchall()


def test_selections(twins, tmp_path):
    db, x = twins
    rows = db.select("run = 'int8'")
    assert_array_equal(db.select().numpy(), np.vstack([x, x]))
    for batch in rows.batches(250, shuffle=True, columns="row"):
        assert_array_equal(batch["act"], x[batch["row"]])
    rows.save(tmp_path / "x.safetensors")
    assert_array_equal(safetensors.numpy.load_file(tmp_path / "x.safetensors")["act"], x)
    for label, moments in enumerate(rows.moments(by="label")):
        assert_allclose(moments.mean, x[np.arange(600) // 7 % 2 == label].mean(0, dtype=float), atol=1e-12)
    assert_allclose(next(rows.moments("variance")).variance, x.var(0, ddof=1, dtype=float))


def test_probes_and_comparisons(twins):
    db, _ = twins
    ours, theirs = (db.probe(f"run = '{run}'", kind="ridge", folds=2).table for run in ("int8", "float32"))
    assert ours["accuracy"] == theirs["accuracy"]
    (line,) = db.compare("float32", "int8").table.to_pylist()
    assert (line["relative_distance"], line["centroid_shift"]) == (0, 0)


def test_on_a_gpu(twins):
    db, x = twins
    handles, device = db.select("run = 'int8'")._rows.index, torch.device("cuda", 0)
    with pretend_gpu() as gpu:
        rows = torch.from_numpy(ROWS).bfloat16().to(device)
        gpu.waits.clear()
        stored = casting.to_stored(rows, "int8")
        casting.norms_of(stored)
        assert not gpu.waits
        assert errors(casting.to_floats(stored).cpu().numpy(), rows.float().cpu().numpy()).max() < 0.02
        assert_array_equal(torch.cat([tile for _, tile in upload_tiles(handles, WIDTH, device, 250)]).cpu(), x)


def test_ingest_audit_and_donors(db, tiny, monkeypatch):
    model, texts, options = tiny().folder, ragged(6), {"layers": 1, "dtype": "bfloat16"}
    db.ingest(texts, model, run="plain", **options)
    db.ingest(texts, model, run="small", store_dtype="int8", **options)
    db.ingest(texts, model, run="patched", edit="patch:from=small:site=resid_post:layers=1", layers=1)
    plain, small, patched = (db.select(f"run = '{run}'").numpy() for run in ("plain", "small", "patched"))
    assert 0 < errors(small, plain).max() < 0.02
    assert_array_equal(patched, small)
    with pytest.raises(actdb.Error, match="dtype cannot be 'int8'"):
        db.ingest(texts, model, run="refused", dtype="int8")
    real = engine.start_encoding
    monkeypatch.setattr(engine, "start_encoding", lambda rows, *rest: real([1.05 * rows[0]], *rest))
    with pytest.raises(actdb.Error, match="failed its audit"):
        db.ingest(texts, model, run="wrong", store_dtype="int8", **options)
