"""The page of a comparison, against NumPy, and by running the code that it shows."""

import html
import re
import shutil

import numpy as np
import pytest

import actdb
from actdb.query.compare import differences
from tests.analyses.test_predictions import nudged
from tests.support.models import Tiny, ragged

HOSTILE = '<script>alert(\'{{ 7 * 7 }}\')</script>"""\\'
TEXTS = [*(text + "xy"[i % 2] for i, text in enumerate(ragged(39, longest=8))), HOSTILE]
PROMPTS = {"text": TEXTS, "label": [i % 2 == 0 for i in range(40)], "kind": [HOSTILE, "plain"] * 20}
LAST = f"2 {HOSTILE}"


@pytest.fixture(scope="module")
def timeline(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("timeline")
    db, base = actdb.open(folder / "store"), tiny("llama")
    first = Tiny(nudged(base.model), folder / "first")
    last = Tiny(nudged(first.model, 2), folder / "last")
    for step, (run, model) in enumerate({"base": base, "first": first, LAST: last}.items()):
        db.ingest(PROMPTS, model.folder, run=run, layers="1-2", predictions=True, tag={"step": step})
    return db, base, last


def sections(page):
    return {html.unescape(part.partition("</h2>")[0]): part for part in page.split("<h2>")[1:]}


def table(section):
    """Each cell as its tokens, or else as its text."""
    cells = [re.findall(r"<td[^>]*>(.*?)</td>", line, re.DOTALL) for line in section.split("<tr>")[2:]]
    tokens = re.compile(r'<span class="token">(.*?)</span>')
    return [[list(map(html.unescape, tokens.findall(cell))) or html.unescape(cell) for cell in line] for line in cells]


def read(base, vector, k):
    """The plain lens."""
    import torch

    logits = base.model.lm_head(base.model.model.norm(torch.tensor(vector, dtype=torch.float32)))
    texts = [base.tokenizer.decode(i) for i in logits.topk(k).indices]
    return ["".join(char if char.isprintable() else repr(char)[1:-1] for char in text) for text in texts]


def test_the_page(timeline, cli, tmp_path, monkeypatch):
    db, base, last = timeline
    monkeypatch.setattr(differences, "_TILE_ROWS", 50)
    result = cli("compare", db.path, "base", "--by", "kind", "--probe", "label", "--report", tmp_path / "diff.html")
    assert (result.status, result.err) == (0, f"Saved {tmp_path / 'diff.html'}.\n")
    page = (tmp_path / "diff.html").read_text()
    found = sections(page)
    assert list(found) == [
        "How far each layer moved",
        "How the predictions changed",
        "What the difference says",
        "The main directions of the change",
        "Which data moved",
        "The prompts that changed most",
        "The predictions that changed most",
        "When label becomes readable",
        "Whether an early probe still works",
    ]
    assert "<script" not in page
    assert set(re.findall(r'(?:src|href)="(.{5})', page)) == {"data:"}

    changes = {layer: last.rows(TEXTS, layer=layer) - base.rows(TEXTS, layer=layer) for layer in (1, 2)}
    pos = np.concatenate([np.arange(len(text)) for text in TEXTS])
    for (layer, change), line in zip(changes.items(), table(found["What the difference says"]), strict=True):
        by_position = [read(base, change[pos == i].mean(0), 4) for i in range(5)]
        assert line == ["resid_post", str(layer), read(base, change.mean(0), 8), *by_position]

    section = found["The main directions of the change"]
    change = changes[int(re.search(r"layer (\d)", section)[1])].astype(float)
    _, lengths, components = np.linalg.svd(change - change.mean(0), full_matrices=False)
    shares = np.array([len(change) * (change.mean(0) ** 2).sum(), *lengths[:3] ** 2]) / (change**2).sum()
    lines = table(section)
    assert [line[1] for line in lines[::2]] == [f"{share:.1%}" for share in shares]
    assert sorted([lines[2][3], lines[3][3]]) == sorted(read(base, sign * components[0], 8) for sign in (1, -1))
    farthest = "".join(TEXTS)[(change @ change.mean(0)).argmax()]
    assert f"[[{farthest}]]" in lines[0][4][0]

    assert f"the loss changed by {db.compare('base', LAST).predictions['loss_change'][0].as_py():+.3g};" in page
    worst = db.compare("base", LAST).changed_prompts["text"][0].as_py()
    shown = re.search(r'<div class="prompt">(.*?)</div>', found["The prompts that changed most"], re.DOTALL)[1]
    assert (html.unescape(re.sub("<.*?>", "", shown, flags=re.DOTALL)), shown.count("rgba")) == (worst, len(worst))
    assert [line[:2] for line in table(found["Whether an early probe still works"])] == [
        [str(a), str(b)] for a in range(3) for b in range(3)
    ]


def test_the_code_on_the_page_runs(timeline, tmp_path, capsys):
    db = actdb.open(shutil.copytree(timeline[0].path, tmp_path / "store"))
    page = db.compare("base", where="pos > 0 -- not the first", by="length(kind)").page(probe="label").html
    assert "trained on each prompt&#39;s last token" in page
    for title, section in sections(page).items():
        exec(html.unescape(re.search("<pre>(.*?)</pre>", section, re.DOTALL)[1]), {"db": db})
        printed = capsys.readouterr().out
        if title == "What the difference says":
            assert printed.splitlines()[0].startswith("resid_post 1 [")
            tokens = [token for token in table(section)[0][2] if token.isalnum()]
            assert tokens
            assert all(repr(token) in printed.splitlines()[0] for token in tokens)


def test_without_a_model_the_page_gives_the_rest(db):
    random = np.random.default_rng(0)
    for run in ("a", "b"):
        db.import_activations(random.normal(size=(6, 4)), {"text": list("uvwxyz"), "kind": [0, 1] * 3}, run=run)
    with pytest.warns(actdb.Notice, match="no KL|not read as tokens"):
        found = sections(db.compare("a", by="kind").page().html)
    assert list(found)[1:] == [
        "The main directions of the change",
        "Which data moved",
        "The prompts that changed most",
        "Notices",
    ]
    assert found["The prompts that changed most"].count('<span style="background: rgba') == 6


def test_runs_that_do_not_differ(timeline):
    assert list(sections(timeline[0].compare("base", "base").page().html)) == [
        "How far each layer moved",
        "How the predictions changed",
    ]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--probe", "label"], "--report diff.html"),
        (["--report", "missing/diff.html"], "there is no folder"),
        (["--report", "diff.html", "--group", "kind"], "Name their label with --probe"),
        (["--report", "diff.html", "--probe", "lable"], "lable"),
    ],
)
def test_mistakes(timeline, cli, tmp_path, monkeypatch, flags, message):
    monkeypatch.chdir(tmp_path)
    result = cli("compare", timeline[0].path, "base", *flags)
    assert (result.status, message in result.err, list(tmp_path.iterdir())) == (2, True, [])
