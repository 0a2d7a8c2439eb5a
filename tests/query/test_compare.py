"""Comparisons against float64 NumPy and SciPy."""

import json

import numpy as np
import pytest
import scipy.stats
from hypothesis import given, settings
from hypothesis import strategies as st

import actdb
from actdb.query.scan import tiles
from tests.support.data import add_run
from tests.support.models import Tiny, build, ragged

TEXTS = ragged(12)
PROMPTS = {"text": TEXTS, "answer": [".", " a"] * 6, "foil": ["?"] * 12, "kind": ["x", "y", "y"] * 4}
MEASURES = ("cosine", "relative_distance", "centroid_shift", "cka")


def norms(rows):
    return np.linalg.norm(rows, axis=-1)


def cka(x, y):
    centring = np.eye(len(x)) - 1 / len(x)
    a, b = (centring @ rows @ rows.T @ centring for rows in (x, y))
    return (a * b).sum() / np.sqrt((a * a).sum() * (b * b).sum())


def measures(x, y):
    return [
        ((x * y).sum(1) / norms(x) / norms(y)).mean(),
        (norms(y - x) / norms(x)).mean(),
        norms(y.mean(0) - x.mean(0)),
        cka(x, y),
    ]


@settings(max_examples=8)
@given(
    st.permutations(["float32", "float16", "bfloat16"]),
    st.sampled_from(["true", "mark != 1", "prompt_id < 4 AND layer = 1"]),
    st.sampled_from([[], ["label"], ["topic", "pos % 2"]]),
)
def test_against_numpy(world, runs, where, by):
    """The runs' types differ, and so do their chunks."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiles, "_VALUES_PER_THREAD", 64)
        report = world.db.compare(runs[0], runs[1:], where=where, by=by, limit=3)
    frame = world.frame.assign(**{"pos % 2": world.frame["pos"] % 2, "topic": world.frame["topic"].fillna("")}).query(
        where.replace("true", "pos >= 0").replace(" = ", " == ").replace("AND", "and")
    )
    ours, lines = frame[frame["run"] == runs[0]], report.table.to_pylist()
    for run in runs[1:]:
        x, y = world.x[ours.index], world.x[frame[frame["run"] == run].index]
        groups = ours.groupby(["layer", *by]).indices
        own = [line for line in lines if line["run"] == run]
        assert len(own) == len(groups)
        for line in own:
            key = tuple("" if line[name] is None else line[name] for name in ("layer", *by))
            members = groups[key if by else key[0]]
            assert line["n_rows"] == len(members)
            np.testing.assert_allclose(
                [line[name] for name in MEASURES], measures(x[members], y[members]), rtol=1e-4, atol=1e-6
            )
        moved = ours.assign(distance=norms(y - x) / norms(x))
        top = [
            (line["layer"], line["prompt_id"], line["pos"]) for line in report.tokens.to_pylist() if line["run"] == run
        ]
        assert top == list(
            moved.nlargest(3, "distance")[["layer", "prompt_id", "pos"]].itertuples(index=False, name=None)
        )
        top = {
            line["prompt_id"]: line["relative_distance"] for line in report.prompts.to_pylist() if line["run"] == run
        }
        assert top == pytest.approx(moved.groupby("prompt_id")["distance"].mean().nlargest(3).to_dict())


def test_rotation_zero_rows_and_sampling(db):
    random = np.random.default_rng(0)
    x = random.normal(size=(3000, 8)) * np.arange(1, 9)
    x[5] = 0
    noisy, metadata = x + 3 * random.normal(size=x.shape), {"text": [str(i) for i in range(3000)]}
    for run, rows in {
        "base": x,
        "same": x,
        "noisy": noisy,
        "turned": 1e12 * x @ np.linalg.qr(random.normal(size=(8, 8)))[0],
    }.items():
        add_run(db, run, rows, metadata)
    noisy_line, same, turned = db.compare("base").table.to_pylist()
    assert [same[name] for name in MEASURES] == pytest.approx([1, 0, 0, 1], abs=1e-6)
    assert turned["cka"] == pytest.approx(1, abs=1e-5)
    assert noisy_line["relative_distance"] == pytest.approx(
        np.delete(norms(noisy - x), 5).dot(1 / np.delete(norms(x), 5)) / 2999
    )
    sampled = db.compare("base", "noisy", cka_rows=1000).table["cka"][0].as_py()
    assert 0 < abs(sampled - noisy_line["cka"]) < 0.03
    assert db.compare("base", "noisy", cka_rows=0).table["cka"].to_pylist() == [None]
    assert not len(db.compare("base", "same").tokens)


@pytest.fixture(scope="module")
def ablated(tmp_path_factory, tiny):
    db = actdb.open(tmp_path_factory.mktemp("ablated"))
    db.ingest(PROMPTS, tiny().folder, score="answer,foil")
    db.ingest(PROMPTS, tiny().folder, run="cut", score="answer,foil", edit="zero:heads=1.0", layers="0-1")
    db.ingest(PROMPTS, tiny().folder, run="bare", score="answer,foil", edit="zero:heads=1.0", sites="none")
    return db


@pytest.mark.parametrize("other", ["cut", "bare"])
def test_the_change_in_score_is_paired(ablated, other, tmp_path):
    report = ablated.compare("base", other, by="kind", where="prompt_id > 0", limit=12)
    query = "SELECT sum(if(name = 'answer', logprob, -logprob)) AS d FROM scores WHERE run = ? GROUP BY prompt_id ORDER BY prompt_id"
    before, after = (ablated.sql(query, [run]).fetchnumpy()["d"] for run in ("base", other))
    assert [(line["name"], line["kind"]) for line in report.scores.to_pylist()] == [
        (name, kind) for name in ("answer - foil", "answer", "foil") for kind in "xy"
    ]
    for line in report.scores.to_pylist()[:2]:
        kept = [i for i in range(1, 12) if PROMPTS["kind"][i] == line["kind"]]
        assert (line["change_low"], line["change_high"]) == pytest.approx(
            scipy.stats.ttest_rel(after[kept], before[kept]).confidence_interval()
        )
    assert {(line["text"], round(line["score_change"], 9)) for line in report.prompts.to_pylist()} == {
        (TEXTS[i], round((after - before)[i], 9)) for i in range(1, 12)
    }
    assert len(report.plot(tmp_path / "c.pdf").axes) == (5 if other == "cut" else 1)


def test_the_command(ablated, cli):
    lines = json.loads(cli("compare", ablated.path, "base", "cut", "--format", "json").out)
    assert [(line["layer"], line["relative_distance"] > 1e-3) for line in lines] == [(0, False), (1, True)]
    assert all(
        word in cli("compare", ablated.path, "base").out for word in ("answer - foil", "bare", "tokens that moved most")
    )
    assert (
        cli("compare", ablated.path, "base", "cut", "--part", "tokens", "--limit", "2", "--format", "csv").out.count(
            "resid_post"
        )
        == 2
    )


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ({"text": TEXTS[:5]}, {}, "12 and 5 prompts"),
        ({"text": [*TEXTS[:3], "other", *TEXTS[4:]]}, {}, "prompt 3 is .* and 'other'"),
        (PROMPTS, {"bos": True}, "tokens of prompt 0 differ from position 0"),
        (PROMPTS, {"tokens": "last"}, r"keep different tokens \(all and last\)"),
        (PROMPTS, {"sites": "mlp_out"}, "share no site"),
        (PROMPTS | {"answer": ["."] * 12}, {"score": "answer"}, "completion 'answer' of prompt 1 differs"),
        (PROMPTS, {"n_embd": 16}, "32 and 16 wide"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*same weights")
def test_runs_that_do_not_line_up(ablated, tmp_path, prompts, options, message):
    model = Tiny(build("gpt2", n_embd=options.pop("n_embd", 32)), tmp_path / "m", options.pop("bos", False))
    ablated.ingest(prompts, model.folder, run="odd", **options)
    try:
        with pytest.raises(actdb.Error, match=f"do not line up: .*{message}"):
            ablated.compare("base", ["cut", "odd"])
        assert "odd" not in ablated.compare("base").prompts["run"].to_pylist()
    finally:
        ablated.remove("odd")


def test_a_pooled_row_is_not_its_last_token(db, tiny):
    for tokens in ("mean", "last"):
        db.ingest(TEXTS, tiny().folder, run=tokens, tokens=tokens)
    with pytest.raises(actdb.Error, match="mean and last"):
        db.compare("mean", "last")
