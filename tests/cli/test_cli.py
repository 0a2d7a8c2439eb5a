"""The command line: formats, exit statuses, and what it does not import."""

import csv
import io
import json
import subprocess
import sys
from importlib import metadata

import numpy as np
import pyarrow.parquet as pq
import pytest

from tests.support.models import ragged

TEXTS = ["[bold red]x[/] \x1b[31m", "=SUM(A1)", 'a,"b"\nc']


@pytest.fixture
def store(db):
    db.import_activations(np.eye(3), {"text": TEXTS}, run="base")
    return db.path


def test_prompts_to_probe(db, tiny, tmp_path, cli):
    lines = [json.dumps({"prompt": text + "xy"[i % 2], "label": i % 2}) for i, text in enumerate(ragged(40))]
    for i in range(2):
        (tmp_path / f"{i}.jsonl").write_text("\n".join(lines[i::2]))
    command = ["ingest", db.path, *sorted(tmp_path.glob("*.jsonl")), "--model", tiny().folder, "--run", "r"]
    command += ["--layers", "0-1", "--tokens", "last", "--text-column", "prompt", "--no-pack"]
    assert "40 rows in each of 2 arrays" in cli(*command, "--dry-run").out
    assert cli("ls", db.path).status == 2
    assert "tokens/s" in cli(*command).err
    (run,) = json.loads(cli("ls", db.path, "--format", "json").out)
    assert (run["run"], run["layers"], run["complete"]) == ("r", [0, 1], True)
    result = cli(
        "probe", db.path, "--where", "run = 'r'", "--label", "label", "--by", "layer,if(true, 1, 2)", "--format", "csv"
    )
    assert [(line["layer"], float(line["auroc"]) > 0.9) for line in csv.DictReader(io.StringIO(result.out))] == [
        ("0", True),
        ("1", True),
    ]
    assert cli("rm", db.path, "r").status == 0
    assert json.loads(cli("ls", db.path, "--format", "json").out) == []


def test_text_stays_text_in_every_format(store, tmp_path, cli):
    query = "SELECT text, -1 AS n FROM activations ORDER BY row"
    assert [line["text"] for line in json.loads(cli("sql", store, query, "--format", "json").out)] == TEXTS
    rows = list(csv.reader(io.StringIO(cli("sql", store, query, "--format", "csv").out)))
    assert rows[1:] == [[TEXTS[0], "-1"], ["'=SUM(A1)", "-1"], [TEXTS[2], "-1"]]
    assert "[bold red]x[/] \\x1b[31m" in cli("sql", store, query).out
    cli("sql", store, query, "--output", tmp_path / "out.parquet")
    assert pq.read_table(tmp_path / "out.parquet")["text"].to_pylist() == TEXTS


def test_json_holds_only_json(store, cli):
    query = "SELECT sum(pos) AS n, 'nan'::DOUBLE AS n, 1.5 AS d, DATE '2020-01-02' AS day, centroid(act, row = $row) AS c FROM activations"
    found = json.loads(cli("sql", store, query, "--params", '{"row": 1}', "--format", "json").out)
    assert found == [{"n": 0, "n_1": None, "d": 1.5, "day": "2020-01-02", "c": [0, 1, 0]}]


def test_saving_a_vector(store, cli):
    assert (
        cli(
            "sql",
            store,
            "SELECT vec_sub(centroid(act, row = 0), centroid(act, row = 1)) FROM activations",
            "--save-vector",
            "d",
        ).status
        == 0
    )
    assert cli("sql", store, "SELECT dot(act, 'd') FROM activations ORDER BY row", "--format", "csv").out.split("\n")[
        1:4
    ] == ["1.0", "-1.0", "0.0"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["sql", "SELEC 1"], "syntax error"),
        (["sql", "SELECT dot(act, 'nope') FROM activations", "--format", "json"], "No vector is saved as 'nope'"),
        (["sql", "SELECT 1", "--format", "parquet"], "--output"),
        (["sql", "SELECT 1", "--output", "no/such/folder.csv"], "Cannot write"),
        (["probe", "--C", "big"], "--C cannot be 'big'"),
        (["probe", "--plot", "figure.doc"], "picture format"),
        (["probe", "--where", "true", "--where=false"], "--where is given twice"),
        (["sql", "SELECT avg(act) FROM activations"], "Use centroid(act)"),
        (["scatter", "--color", "[row]", "-o", "a.png"], "one class or number"),
        (["probe", "--plot", "no/such/figure.png"], "there is no folder no/such"),
        (["probe", "--where", "pos = -1"], "pos_from_end = 0"),
        (["rm", "other"], "no run 'other'"),
    ],
)
def test_a_mistake_is_one_message_and_status_2(store, cli, words, message):
    result = cli(words[0], store, *words[1:])
    assert (result.status, result.out) == (2, "")
    assert message in result.err
    assert "Traceback" not in result.err


@pytest.mark.parametrize("words", [["--help"], ["ls"], ["verify"], ["sql", "SELECT text, norm(act) FROM activations"]])
def test_looking_does_not_import_torch(store, words):
    command = [
        sys.executable,
        "-X",
        "importtime",
        "-m",
        "actdb",
        words[0],
        *[store] * (words != ["--help"]),
        *words[1:],
    ]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "duckdb" in imported
    assert not imported & {"torch", "transformers", "sklearn", "matplotlib"}


def test_the_version(cli):
    assert cli("--version").out == f"actdb {metadata.version('actdb')}\n"
