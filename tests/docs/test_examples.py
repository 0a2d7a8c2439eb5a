"""The manual's examples run, on the demo's store, and the format page is enough to read one."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import nbclient
import nbformat
import numpy as np
import pytest

import actdb
from actdb.query.sql.functions import FUNCTIONS
from actdb.store.format.columns import RESERVED
from tests.conftest import run_cli
from tests.released.surface import VIEWS
from tests.support.models import ragged

ROOT = Path(__file__).parents[2]


def examples(page):
    return re.findall(r"^```(sh|python|sql|toml)\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("docs") / "actdb-demo"
    assert run_cli("demo", folder).status == 0
    return folder


PAGES = ("ingest", "prompts", "sql", "cookbook", "selections", "probes", "analyses", "edits", "checkpoints", "studies")


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        *(
            f"docs/{name}.md"
            for name in (
                "concepts",
                "chats",
                "checks",
                "models",
                "own-data",
                "upkeep",
                "fine-tunes",
                "monitors",
                "features",
                "circuits",
                "explorer",
                *PAGES,
            )
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:1 prompts cannot be used")  # which an example is there to show
def test_examples(page, demo, tmp_path, monkeypatch):
    shutil.copytree(demo, tmp_path / demo.name)
    monkeypatch.chdir(tmp_path)
    variables = {}
    assert examples(page)
    for language, code in examples(page):
        if language == "python":
            exec(code, variables)
        elif language == "toml":
            Path("job.toml").write_text(code)
        elif language == "sql":
            rows = actdb.open("actdb-demo/store").sql(code).fetchall()
            assert rows, code
            assert None not in rows[0], code
        for command in re.split(r"^(?=actdb |make |pip )", code, flags=re.MULTILINE) if language == "sh" else ():
            if command.startswith("actdb "):
                result = run_cli(*shlex.split(command.replace("\\\n", ""), comments=True)[1:])
                assert result.status == 0, result.err


@pytest.mark.parametrize(
    ("name", "n_pictures", "n_pages"), [("cities", 2, 2), ("fine-tune", 0, 3), ("dictionary", 0, 1), ("circuit", 4, 1)]
)
def test_a_notebook(tmp_path, name, n_pictures, n_pages):
    notebook = nbformat.read(ROOT / f"examples/{name}.ipynb", 4)
    nbclient.execute(notebook, cwd=tmp_path)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    shown = [kind for output in outputs for kind in output.get("data", ())]
    assert (shown.count("image/png"), shown.count("text/html")) == (n_pictures, n_pages)
    assert [output.text for output in outputs if re.search("UserWarning|Notice", output.get("text", ""))] == []


@pytest.mark.parametrize("store_dtype", ["float32", "float16", "bfloat16", "int8"])
def test_the_format_page_reads_a_store_without_actdb(tiny, tmp_path, store_dtype):
    db = actdb.open(tmp_path / "actdb-demo/store")
    db.ingest(ragged(30), tiny().folder, store_dtype=store_dtype, part_tokens=100)
    for lost in ("manifest.json", "commits/1"):
        next(db.path.glob(f"runs/*/{lost}")).unlink()
    ((_, code),) = examples("docs/format.md")
    script = f"import sys; sys.modules['actdb'] = None\n{code}\nnp.savez('out', vectors, lines['text'].astype(str))"
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True, capture_output=True)
    with pytest.warns(actdb.Notice, match="incomplete"), np.load(tmp_path / "out.npz") as found:
        selection = db.select("layer = 2")
        np.testing.assert_array_equal(found["arr_0"], selection.numpy())
        assert found["arr_1"].tolist() == selection.metadata("text")["text"].to_pylist()


def test_the_reference_names_every_column_and_function(db):
    db.save_vector("so_that_the_store_exists", [1.0])
    page = (ROOT / "docs/sql.md").read_text()
    columns = [name for view in VIEWS for name in db.sql(f"FROM {view}").columns]
    assert [name for name in (*RESERVED, *FUNCTIONS, *columns) if not re.search(rf"`{name}[`(]", page)] == []
