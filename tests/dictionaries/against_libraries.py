"""Each kind of dictionary against its own library, on files that the library wrote.

python -m tests.dictionaries.against_libraries PEERS_PYTHON
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

import actdb
from actdb._util.errors import collecting_notices
from actdb.readouts.encoder import Encoder
from tests.support.dictionaries import assert_features


def check(folder):
    db, expected = actdb.open(folder / "store"), np.load(folder / "expected.npz")
    db.save_dictionary("sae", folder)
    assert db.sql("SELECT site, layer FROM dictionaries").fetchall() == [(str(expected["site"]), 3)]
    db.import_activations(expected["rows"], run="base", site=str(expected["site"]), layer=3)
    with collecting_notices():
        db.encode(None, "sae", progress=False)
    assert_features(db, db.select(), expected["features"], tolerance=1e-4)
    encoder, rows = Encoder.named(db._store, "sae"), torch.from_numpy(expected["rows"])
    np.testing.assert_allclose(encoder.rebuilt(rows, encoder.active(rows)), expected["rebuilt"], atol=1e-4, rtol=1e-4)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as root:
        subprocess.run([sys.argv[1], Path(__file__).with_name("write_with_libraries.py"), root], check=True)
        folders = sorted(path.parent for path in Path(root).rglob("expected.npz"))
        for folder in folders:
            print(folder.relative_to(root), flush=True)
            check(folder)
        print(f"All {len(folders)} agree.")
