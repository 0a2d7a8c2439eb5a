"""The wheel holds the whole source, and runs the demo from outside the checkout."""

import csv
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import actdb
from tests.support.models import assert_rows

ROOT = Path(__file__).parents[2]
FOLDERS = ("store", "ingest", "query", "probes")


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built without the links in actdb/, as from an archive that cannot hold them."""
    source = tmp_path_factory.mktemp("source")
    for name in (*FOLDERS, "actdb"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns(*FOLDERS, "__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    subprocess.run([sys.executable, "-m", "build", "--wheel", source], check=True, capture_output=True)
    return next(source.glob("dist/*.whl"))


def test_the_wheel_holds_every_source_file(wheel):
    walk = os.walk(ROOT / "actdb", followlinks=True)
    expected = {
        str(Path(folder, name).relative_to(ROOT))
        for folder, _, names in walk
        for name in names
        if "__pycache__" not in folder
    }
    assert {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name} == expected


def test_the_demo_from_the_wheel(wheel, tmp_path):
    zipfile.ZipFile(wheel).extractall(tmp_path / "site")
    code = "import actdb.store, actdb.cli.main; print(actdb.store.__file__); actdb.cli.main.main()"
    environment = {**os.environ, "PYTHONPATH": str(tmp_path / "site")}
    result = subprocess.run(
        [sys.executable, "-c", code, "demo"], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith(str(tmp_path / "site"))
    assert result.stdout.count("\n$ actdb ") == 4
    assert (tmp_path / "actdb-demo/probe.png").read_bytes().startswith(b"\x89PNG")
    assert "Note:" not in result.stderr  # the model was packed, and every probe converged

    db = actdb.open(tmp_path / "actdb-demo/store")
    assert db.probe("layer = 3", group="city").table["accuracy_low"][0].as_py() > 0.6
    with (tmp_path / "actdb-demo/cities.csv").open(newline="") as file:
        texts = [line["text"] for line in csv.DictReader(file)][::40]
    model = transformers.AutoModel.from_pretrained("EleutherAI/pythia-70m", dtype=torch.float32).requires_grad_(False)
    tokenizer = transformers.AutoTokenizer.from_pretrained("EleutherAI/pythia-70m")
    solo = [model(**tokenizer(text, return_tensors="pt"), output_hidden_states=True).hidden_states for text in texts]
    for layer, tolerance in ((1, 1e-4), (4, 5e-3)):  # this model's own float32 noise grows with depth
        expected = np.array([states[layer + 1][0, -1].numpy() for states in solo])
        assert_rows(db.select(f"layer = {layer} AND prompt_id % 40 = 0").numpy(), expected, tolerance)
