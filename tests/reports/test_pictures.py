"""Plots and the token page show the data, and treat users' text as text."""

import html.parser
import os
import shutil
import subprocess
import sys

import matplotlib
import numpy as np
import pytest
from matplotlib.image import imread
from numpy.testing import assert_allclose

from actdb.reports.figures import drawing

NAMES = ["_first", r"$\notmath$"]
MARKUP = ["<script>document.title='hacked'</script>", '"><img src=x onerror=alert(1)> &amp; é\n{{ 7*7 }}']


@pytest.fixture
def labelled(db):
    random, prompts = np.random.default_rng(0), np.repeat(np.arange(80), 3)
    layers = {layer: random.normal(size=(240, 4)) + layer * (prompts[:, None] % 2) for layer in range(3)}
    db.import_activations(layers, {"prompt_id": prompts, "label": np.array(NAMES)[prompts % 2]}, run=NAMES[1])
    return db


def test_score_by_layer(labelled, tmp_path):
    report = labelled.probe(None, statistics="pos")
    (axes,) = report.plot(tmp_path / "a.pdf").axes
    for line, name in zip(axes.lines, ("accuracy", "statistics_only", "baseline"), strict=True):
        assert line.get_ydata().tolist() == report.table[name].to_pylist()
    assert (tmp_path / "a.pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.parametrize(
    ("options", "xlabel"), [({"by": ["layer", "pos"]}, "pos"), ({"across": "layer"}, "tested on layer")]
)
def test_heat_maps(labelled, options, xlabel):
    report = labelled.probe(None, **options)
    axes = report.plot().axes[0]
    assert axes.get_xlabel() == xlabel
    assert axes.images[0].get_array().ravel().tolist() == report.table["accuracy"].to_pylist()


def test_the_centroid_plane(labelled, tmp_path):
    report = labelled.centroids(None)
    figure = report.plot(tmp_path / "a.svg")
    assert [note.get_text() for note in figure.axes[2].texts] == sorted(NAMES)
    assert_allclose(figure.axes[2].lines[0].get_xdata(), report.table["x"][4:])


@pytest.mark.parametrize("color", ["label", "row", None])
def test_the_scatter(labelled, color):
    selection = labelled.select("layer = 2")
    figure = labelled.scatter(selection, color)
    drawn = max((np.asarray(c.get_offsets()) for c in figure.axes[0].collections), key=len)
    assert_allclose(np.sort(drawn, 0), np.sort(selection.pca().transform(selection.numpy()), 0))
    assert [text.get_text() for legend in figure.legends for text in legend.texts] == (
        sorted(NAMES) if color == "label" else []
    )
    assert figure._repr_png_().startswith(b"\x89PNG")


class Document(html.parser.HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.prompts, self._inside = [], [], False
        self.feed(source)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))
        if ("class", "prompt") in attrs:
            self.prompts.append("")
            self._inside = True

    def handle_endtag(self, tag):
        self._inside &= tag != "div"

    def handle_data(self, data):
        if self._inside:
            self.prompts[-1] += data


@pytest.mark.parametrize(
    ("tokens", "color"), [("all", "-prompt_id"), ("last", "token"), ("mean", "prompt_id = 0"), ("1,3", "NULL")]
)
def test_the_page_holds_each_prompt_as_given(db, tiny, tokens, color):
    db.ingest(MARKUP, tiny().folder, layers=0, tokens=tokens)
    page = db.show(None, color)
    assert Document(page.html).prompts == MARKUP
    ((tag, attributes),) = Document(page._repr_html_()).tags
    assert (tag, attributes["srcdoc"]) == ("iframe", page.html)


def test_the_page_in_a_browser(db, tiny, tmp_path, cli):
    browser = shutil.which("chromium")
    if not browser and not os.environ.get("CI"):
        pytest.skip("needs chromium")
    db.ingest(MARKUP, tiny().folder, layers=0, run="<b>run</b>")
    result = cli("show", db.path, "--color", "if(token = '<', 1, -0.5) * prompt_id", "--output", tmp_path / "page.html")
    assert result.status == 0
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
    flags += ["--disable-component-update", "--disable-sync", "--host-resolver-rules=MAP * ~NOTFOUND"]
    flags += [f"--user-data-dir={tmp_path}/profile", *["--no-sandbox"] * (os.geteuid() == 0)]
    command = [browser, *flags, "--dump-dom", f"--screenshot={tmp_path}/page.png", (tmp_path / "page.html").as_uri()]
    document = Document(subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout)
    assert document.prompts == MARKUP[::-1]
    assert not {tag for tag, _ in document.tags} & {"script", "img", "b", "link"}
    red, _, blue = imread(tmp_path / "page.png")[..., :3].T
    assert (blue > red + 0.2).sum() > (red > blue + 0.4).sum() > 50


def test_drawing_leaves_the_settings_alone_even_for_a_moment(tmp_path):
    before = matplotlib.rcParams.copy()
    with drawing(tmp_path / "a.pdf") as (_, (axes,)):
        axes.set_title("a title")
        assert dict.items(matplotlib.rcParams) == dict.items(before)
    assert dict.items(matplotlib.rcParams) == dict.items(before)
    assert b"/Type3" not in (tmp_path / "a.pdf").read_bytes()


def test_the_users_settings_do_not_turn_labels_into_markup(labelled, tmp_path):
    with matplotlib.rc_context({"text.usetex": True, "axes.formatter.use_mathtext": True, "font.size": 30}):
        (axes,) = labelled.scatter("layer = 1", "label", path=tmp_path / "a.png").axes
    labels = axes.get_xticklabels()
    assert {(label.get_fontsize(), "$" in label.get_text()) for label in labels} == {(9, False)}


def test_reports_import_little_and_plots_choose_no_backend():
    script = """
import sys
import actdb.reports.analyses, actdb.reports.changes, actdb.reports.page, actdb.reports.probes
assert not {"torch", "sklearn", "scipy", "matplotlib", "transformers", "jinja2"} & set(sys.modules)
from actdb.reports.plots import panels
panels([{"x": 1, "y": 2}], "x", ["y"], [])._repr_png_()
assert "matplotlib.pyplot" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
