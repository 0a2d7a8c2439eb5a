"""Each screen shows the store's own values, and leads where it says."""

import base64
import io
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib.image import imread
from playwright.sync_api import expect

import actdb
from actdb.reports.display import format_cell
from tests.explorer.conftest import MARKUP, TEXTS
from tests.support.browser import exploring
from tests.support.dictionaries import Plain

AT = "run = 'base' AND site = 'resid_post' AND layer = 1"
SCREENS = [
    ("", {}),
    ("prompts", {"run": MARKUP}),
    ("prompt", {"id": 1, "pos": 3, "beside": MARKUP, "by": f"vector:{MARKUP}"}),
    ("unit", {}),
    ("unit", {"by": "feature:sae", "n": 3}),
    ("unit", {"by": f"vector:{MARKUP}", "run": MARKUP}),
    ("unit", {"by": "neuron", "n": 2, "at": "mlp_hidden 1"}),
    ("unit", {"by": "probe:pooled"}),
    ("sweep", {"run": "estimated"}),
    ("sweep", {"run": "sweep", "edit": "zero:heads=1.0"}),
    ("compare", {"across": MARKUP, "run": "base"}),
    ("compare", {"run": "base", "other": MARKUP, "at": "resid_post 1"}),
    ("compare", {"run": "base", "report": "yes"}),
    ("map", {"color": MARKUP}),
    ("sql", {"q": "FROM prompts"}),
]


def approx(values):
    return pytest.approx(values, rel=2e-3, abs=1e-4)


@pytest.mark.filterwarnings("ignore::actdb.Notice")
@pytest.mark.parametrize(("path", "params"), SCREENS, ids=[f"{i} {path}" for i, (path, _) in enumerate(SCREENS)])
def test_a_screen_fits_a_phone_keeps_text_as_text_and_shows_code_that_runs(you, full, path, params):
    you.page.set_viewport_size({"width": 360, "height": 740})
    page = you.open(path, **params)
    assert you.complaints == []
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    assert page.locator("body script, img[src=x], [onerror]").count() == 0
    assert page.locator(":is(input, select, textarea):not(label *, [type=hidden])").count() == 0
    queries, scripts = (page.locator(f"pre.{kind}").all_text_contents() for kind in ("sql", "python"))
    assert queries or scripts
    assert all(full.db.sql(query).fetchall() for query in queries)
    for script in scripts:
        exec(script, {"db": full.db})


def test_the_store(you):
    runs = {line["run"]: line for line in you.table("Runs")}
    assert list(runs) == [MARKUP, "base", "estimated", "estimated/confirmed", "sweep"]
    assert [runs[name]["edit"] for name in ("base", MARKUP)] == ["", "zero:heads=1.0"]
    assert "token=" not in you.page.url
    you.follow(you.page.get_by_role("link", name="sae", exact=True).click)
    feature = you.table("Some to start with")[0]["feature"]
    you.follow(you.page.locator("td a").first.click)
    expect(you.page.locator("h1")).to_have_text(f"Feature {feature} of sae")


def test_a_run_grows_on_the_screen_and_a_bare_store_says_what_it_lacks(db, tiny, visit):
    db.save_vector("v", np.ones(32))
    with exploring(db.path) as address:
        you = visit(*address)
        for path in ("", "prompts", "prompt", "unit", "map", "compare", "sweep"):
            expect(you.open(path).locator("main")).to_contain_text("--model")
        page = you.open()
        for shard, state in (("0/2", "incomplete: 1 of 2 parts"), ("1/2", "complete")):
            db.ingest(["abc", "def"], tiny("llama").folder, layers=0, tokens="last", part_tokens=3, shard=shard)
            expect(page.locator("table").first.locator("td").nth(1)).to_have_text(state, timeout=20_000)
        you.open("prompt", pos=0, by="loss")
        for flag in ("--attention", "--encode", "--predictions", "--tokens"):
            expect(page.locator("main")).to_contain_text(flag)
        expect(page.locator(".prompt")).to_have_text("abc")


def test_every_screen_on_every_run_of_a_released_store(tmp_path, visit):
    """It has imports, pools, windows, unfinished runs and runs with no vectors, and its model is gone."""
    store = shutil.copytree(Path(__file__).parents[1] / "released/format1_circuits/store", tmp_path / "store")
    with exploring(store) as address:
        you = visit(*address)
        for run in actdb.open(store).describe().runs["run"].to_pylist():
            for path, params in (("prompts", {}), ("prompt", {"pos": 1}), ("unit", {"by": "neuron"}), ("map", {})):
                page = you.open(path, run=run, **params)
                assert page.locator("nav").count()
                assert not [text for text in you.complaints if "failed here" in text or "Error:" in text], (run, path)


def test_search(you):
    page = you.open("prompts")
    assert len(you.table("In base")) == 50
    you.follow(page.get_by_role("link", name="More").click)
    assert [int(line["prompt_id"]) for line in you.table("In base")] == list(range(50, 60))
    page.get_by_label("Text that it holds").fill("NEEDLE")
    you.follow(lambda: page.keyboard.press("Enter"))
    assert [line["prompt_id"] for line in you.table("In base")] == ["0"]
    you.open("prompts", where="token = '<' AND norm(act) > 0")
    you.follow(page.locator("td a").click)
    assert page.locator(".prompt").text_content() == TEXTS[1]


@pytest.mark.parametrize(
    "by", ["norm", "neuron", f"vector:{MARKUP}", "probe:p", "feature:sae", "loss", "sql", "attention"]
)
def test_tokens_are_coloured_by_the_model_s_own_values(you, full, by):
    text, layer = TEXTS[0], 2 if by == "probe:p" else 1
    rows, ids = full.model.solo(text, "resid_post", layer), full.model.ids(text)
    features = Plain().encode(rows)
    number = int((features > 0).sum(0).argmax()) if by == "feature:sae" else 2
    weights = full.model.attention(text)[1, 2, -1]
    expected = {
        "norm": np.linalg.norm(rows, axis=1),
        "neuron": rows[:, 2],
        f"vector:{MARKUP}": rows @ (np.arange(32) - 10),
        "probe:p": full.db.load_probe("p").decision_function(rows),
        "feature:sae": features[:, number],
        "loss": [0, *-full.model.logits(ids).log_softmax(1)[range(len(ids) - 1), ids[1:]].numpy()],
        "sql": rows[:, 0] * np.arange(len(ids)),
        "attention": weights * (weights >= np.sort(weights)[-3]),
    }[by]
    you.open("prompt", by=by, n=number, sql="dim(act, 0) * pos")
    assert you.values() == approx({pos: value for pos, value in enumerate(expected) if value or by == "sql"})


def test_by_keyboard_alone(you, full):
    page, keys = you.open("prompt"), you.page.keyboard
    page.get_by_label("Colour by").focus()
    keys.press("Home")
    page.get_by_role("button", name="Show").focus()
    you.follow(lambda: keys.press("Enter"))
    you.follow(lambda: keys.press("]"))
    assert you.values() == approx(dict(enumerate(np.linalg.norm(full.model.solo(TEXTS[0], "resid_post", 2), axis=1))))
    page.get_by_role("link", name="next").focus()
    for key in ("Tab", "ArrowRight", "ArrowRight", "ArrowRight", "ArrowLeft"):
        keys.press(key)
    you.follow(lambda: keys.press("Enter"))
    expect(you.panel("Top features of token 2")).to_be_visible()
    keys.press("ArrowDown")  # the focus came back to that token, and the prompt has a second line
    expect(page.locator(":focus span")).to_have_attribute("title", re.compile("pos 1[0-2]"))
    keys.press("Tab")
    expect(page.locator(":focus")).to_have_text("The SQL")


def test_the_caption_says_where_the_values_come_from(you):
    page = you.open("prompt", by="feature:sae", n=7, at="resid_post 2", pos=3)
    caption = you.panel("Tokens").locator("small")
    expect(caption).to_have_text("base · feature 7 of sae, at resid_post 1")
    for by, expected in (("attention", "head 2.0, from token 3"), ("probe:p", "the score for True, at resid_post 2")):
        page.get_by_label("Colour by").select_option(by)
        you.follow(page.get_by_role("button", name="Show").click)
        expect(caption).to_have_text(f"base · {expected}")
        you.follow(lambda: page.keyboard.press("["))
    assert you.open("prompt", id=59).get_by_role("link", name="next prompt").count() == 0


def test_a_pooled_probe_shows_shares_of_its_score(you, full):
    you.open("prompt", by="probe:pooled", id=1)
    score = full.db.evaluate("pooled", f"{AT} AND prompt_id = 1", "").predictions["score"][0].as_py()
    assert sum(you.values().values()) == pytest.approx(score, abs=0.01)
    expect(you.panel("Tokens").locator("small")).to_contain_text(f"{score:.3g} by softmax")


def test_a_token_s_features_attention_and_nearest_rows(you, full):
    page = you.open("prompt")
    you.follow(page.locator(".prompt a").nth(6).click)
    row = full.model.solo(TEXTS[0], "resid_post", 1)[6]
    features = Plain().encode(row[None])[0]
    assert [int(line["feature"]) for line in you.table("Top features")] == np.argsort(-features)[:5].tolist()
    keys = [line["largest weights, with token and position"].split("@")[1].split()[0] for line in you.table("attends")]
    assert list(map(int, keys)) == full.model.attention(TEXTS[0])[1, :, 6].argmax(1).tolist()
    rows = full.db.select(AT).numpy()
    cosines = np.sort(rows @ row / np.linalg.norm(rows, axis=1) / np.linalg.norm(row))[::-1]
    nearest = you.table("nearest")
    assert [float(line["cosine"]) for line in nearest] == approx(cosines[1:11].tolist())
    you.follow(you.panel("nearest").locator("td a").first.click)
    expect(page.locator("h1")).to_have_text(f"Prompt {nearest[0]['prompt_id']} of base")


def test_a_neuron(you, full):
    page = you.open("unit", by="neuron", n=5, at="mlp_hidden 1")
    values, model = full.model.rows(TEXTS, "mlp_hidden", 1)[:, 5], full.model.model
    for title, expected in (("Top examples", np.sort(values)[::-1][:20]), ("Lowest", np.sort(values)[:5])):
        found = [float(text.split()[0]) for text in you.panel(title).locator("small").all_text_contents()]
        assert found == pytest.approx(expected, rel=1e-2)
    counts = full.db.sql(you.panel("Its values").locator("pre").text_content()).fetchnumpy()["n_rows"]
    assert counts.tolist() == [n for n in np.histogram(values, 40)[0] if n]
    with torch.no_grad():
        written = model.model.layers[1].mlp.down_proj.weight[:, 5]
    expected = full.db.top_tokens(written)["token"].to_pylist()
    shown = page.locator("tr", has_text="promotes").locator(".token").all_text_contents()
    assert shown == [format_cell(token) for token in expected]


def colour_at(page, link):
    """Of the plot, under the middle of a link."""
    picture = imread(io.BytesIO(base64.b64decode(page.locator("svg image").get_attribute("href").split(",")[1])))
    scale = picture.shape[1] / float(page.locator("svg image").get_attribute("width"))
    x, y, width, height = (float(link.locator("rect").get_attribute(name)) for name in ("x", "y", "width", "height"))
    return picture[round(scale * (y + height / 2)), round(scale * (x + width / 2)), :3]


def test_a_sweep_s_cell_leads_to_its_prompts(you, full):
    page, lines = you.open("sweep", run="sweep"), full.db.report().table.to_pandas().query("name == 'answer - foil'")
    for line in lines.itertuples():
        red, _, blue = colour_at(page, page.locator("svg a", has_text=f"{line.edit}:"))
        assert abs(line.change) < 0.05 * lines.change.abs().max() or (red > blue) == (line.change > 0)
    you.follow(page.locator("svg a", has_text="heads=1.0:").click)
    query = "SELECT sum(logprob * if(name = 'answer', 1, -1) * if(run = 'base', -1, 1)) FROM scores WHERE run IN ('base', ?) GROUP BY prompt_id"
    expected = sorted((value for (value,) in full.db.sql(query, [MARKUP]).fetchall()), key=lambda value: -abs(value))
    assert [float(line["change"]) for line in you.table("prompts")] == approx(expected[:30])
    you.follow(page.locator("td a").first.click)
    expect(page.locator("h1")).to_contain_text("of base")


def test_a_comparison_s_cell_leads_to_two_runs_side_by_side(you, full):
    page = you.open("compare", run="base", across="label")
    still, moved = (page.locator("svg a", has_text=f"resid_post {layer} true") for layer in (0, 1))
    assert colour_at(page, still).sum() < colour_at(page, moved).sum()
    you.follow(moved.click)
    prompts = [int(line["prompt_id"]) for line in you.table("moved most")]
    assert {prompt % 2 for prompt in prompts} == {0}
    you.follow(page.locator("td a").first.click)
    own = f"site = 'resid_post' AND layer = 1 AND prompt_id = {prompts[0]}"
    base, cut = (full.db.select(f"{own} AND edit IS {word} NULL").numpy() for word in ("", "NOT"))
    assert you.values() == approx(dict(enumerate(np.linalg.norm(base - cut, axis=1) / np.linalg.norm(base, axis=1))))
    left, right = (page.locator(".prompt").nth(i).bounding_box() for i in (0, 1))
    assert (left["y"], left["x"] < right["x"]) == (right["y"], True)


def test_the_whole_report_shows_in_its_frame(you):
    frame = you.open("compare", run="base", report="yes").frame_locator("iframe")
    expect(frame.get_by_text("prompts went through each model")).to_be_visible()
    expect(frame.locator("img").first).not_to_have_js_property("naturalWidth", 0)


def test_a_point_leads_to_its_text(you):
    page = you.open("map", color="label", where="pos_from_end = 0 AND prompt_id < 12")
    points = page.locator("svg a").all()
    assert len(points) == 12
    assert all(colour_at(page, point).min() < 0.5 for point in points)
    you.follow(page.locator("svg a", has_text="(prompt 1,").click)
    assert page.locator(".prompt").text_content() == TEXTS[1]


def test_sql_with_its_limit_on_rows_and_its_downloads(you):
    page = you.open("sql", rows=2)
    assert "key_pos" in next(line["columns"] for line in you.table("Views") if line["view"] == "attention")
    page.get_by_label("A query").fill("SELECT prompt_id, text, text\nFROM prompts ORDER BY 1 -- all of them")
    you.follow(lambda: page.keyboard.press("Control+Enter"))
    assert [line["text_1"] for line in you.table("Result")] == ["a needle\\nin b", TEXTS[1]]
    expect(you.panel("Result")).to_contain_text("The first 2 rows, of more")
    for name, read, formula in (("CSV", pd.read_csv, "'=1+1"), ("Parquet", pd.read_parquet, "=1+1")):
        with page.expect_download() as download:
            page.get_by_role("link", name=f"Download as {name}").click()
        assert read(download.value.path())["text"].tolist() == [*TEXTS[:2], formula, *TEXTS[3:]]
    assert "over 1,000,000 rows" in page.request.get(f"{you.root}download/csv?q=FROM range(1000001)").text()
    you.open("sql", q="SELEC 1")
    assert "syntax error" in you.complaints[0]


def test_long_work_shows_progress_blocks_nothing_and_can_be_stopped(you):
    endless, page = "SELECT sum(hash(range)) FROM range(10000000000000)", you.page
    you.open("sql", q=endless, seconds=1)
    assert "limit of 1 s" in you.complaints[0]
    page.goto(f"{you.root}sql?seconds=600&q={endless}")
    expect(you.panel("Result").locator("progress[value]")).to_be_visible(timeout=30_000)
    other = page.context.new_page()
    other.goto(f"{you.root}prompt")
    expect(other.locator(".prompt")).to_have_text(TEXTS[0], timeout=30_000)
    you.panel("Result").get_by_role("button", name="Cancel").press("Enter")
    expect(page.locator(".failure")).to_have_text("Cancelled.")


@pytest.mark.parametrize(
    ("path", "params", "message"),
    [
        ("nowhere", {}, "no screen"),
        ("prompt", {"run": "gone"}, "no run 'gone'"),
        ("prompt", {"id": "-1"}, "whole number"),
        ("prompt", {"id": 60}, "no prompt 60"),
        ("prompt", {"at": "resid_post 9"}, "so this is resid_post 1"),
        ("unit", {"by": "feature:sae", "n": 80}, "0 to 79"),
        ("sweep", {"run": "base"}, "no sweep"),
        ("map", {"where": "false"}, "No rows match"),
    ],
)
def test_an_address_that_is_out_of_date(you, path, params, message):
    you.open(path, **params)
    assert message in you.complaints[0]
