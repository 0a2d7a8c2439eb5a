"""One colour for one sign, nothing hidden, no label on another, and any plot in the user's own axes."""

import re
from itertools import combinations

import numpy as np
import pytest
from matplotlib.figure import Figure
from matplotlib.text import Text

import actdb
import actdb.studies
from actdb.reports import figures
from actdb.reports.page import colour_scale
from tests.support.models import ragged

PROMPTS = {"text": ["abcdefghijklmnopqrstuvwx", "ABCDEFGHIJKLMNOPQRSTUVWX"], "answer": [".", "!"]}


def n_overlaps(figure, labels):
    figure.draw_without_rendering()
    boxes = [Text.get_window_extent(label) for label in labels if label.get_visible() and label.get_text()]
    return sum(one.overlaps(other) for one, other in combinations(boxes, 2))


def test_pages_and_maps_agree_on_each_sign_and_the_peak_stands_out():
    paint, legend = colour_scale([-1.0, *[1.0] * 98, 10.0, 20.0])
    for sign in (-1, 1):
        colour = [int(part) / 255 for part in re.findall(r"\d+", paint(20 * sign))[:3]]
        assert colour == pytest.approx(figures.DIVERGING((sign + 1) / 2)[:3], abs=0.01)
    assert (paint(10.0) != paint(20.0), legend[-1][0]) == (True, "20")


def test_sweeps_have_tokens_and_short_names(db, tiny):
    common = {"model": tiny().folder, "score": "answer"}
    (axes, _) = db.sweep(PROMPTS, over="positions", layers=1, **common).plot().axes
    assert [label.get_text() for label in axes.get_xticklabels()[:2]] == ["a 0", "b 1"]
    assert n_overlaps(axes.figure, axes.get_xticklabels()) == 0
    sets = ["0.0,0.1,1.2,1.3,2.0,2.1", "1.0"]
    (axes,) = db.sweep(PROMPTS, run="sets", heads=sets, **common).plot().axes
    assert {label.get_text() for label in axes.get_xticklabels()} == {"0.0,0.1,1.2 +3", "1.0"}


@pytest.fixture
def words(db):
    """Seventeen classes that lie close together, and five huge rows."""
    rows = np.random.default_rng(0).normal(size=(850, 8)) * [5, 3, *[1] * 6]
    rows[:5, 7] += 1000
    db.import_activations(rows, {"upos": [f"class {i % 17}" for i in range(850)]}, run="base")
    return db


def test_the_scatter_leaves_out_far_rows_and_tells_17_classes_apart(words):
    figure = words.scatter(None, "upos")
    (axes,), (legend,) = figure.axes, figure.legends
    assert axes.get_title().startswith("5 of 850 rows")
    assert np.ptp(axes.get_xlim()) < 50
    with pytest.warns(actdb.Notice, match="norm outliers"):
        assert np.ptp(words.scatter(None, outliers=True).axes[0].get_xlim()) > 900
    looks = {(mark.get_facecolor().tobytes(), mark.get_paths()[0].vertices.tobytes()) for mark in legend.legend_handles}
    assert (len(looks), len(legend.texts), n_overlaps(figure, legend.texts)) == (17, 17, 0)


def test_the_names_of_close_centroids_are_moved_apart(words, monkeypatch):
    report = words.centroids("row >= 5", "upos")

    def overlaps():
        figure = report.plot()
        return n_overlaps(figure, figure.axes[0].texts)

    assert overlaps() == 0
    monkeypatch.setattr(figures, "untangle", lambda *given: None)
    assert overlaps() > 0


@pytest.mark.filterwarnings("ignore:Of this plot's")
def test_every_plot_takes_the_user_s_axes(db, tiny):
    prompts = {"text": ragged(40, longest=8), "answer": ["a"] * 40, "label": [0, 1] * 20}
    common = {"model": tiny().folder, "score": "answer"}
    db.ingest(prompts, sites="resid_post,attn_heads,mlp_out", attention=1, **common)
    db.ingest(prompts, run="cut", edit="zero:heads=0.0", **common)
    rows = "run = 'base' AND site = 'resid_post'"
    probes = db.probe(rows, folds=2)
    reports = [
        *(probes, db.centroids(rows), db.compare("base"), db.sweep(prompts, layers=2, **common)),
        *(db.analyze(name, rows) for name in ("anisotropy", "attention")),
        db.analyze("direct", rows, score="answer"),
        db.analyze("lens", f"{rows} AND prompt_id = 0"),
        actdb.studies.forgetting(db, ["base", "cut"], forget="label = 0"),
    ]
    for plot in [*(report.plot for report in reports), probes.plot_roc, lambda ax: db.scatter(rows, "label", ax=ax)]:
        figure = Figure()
        left, right = figure.subplots(1, 2)
        assert plot(ax=right) is figure
        assert (left.has_data(), right.has_data()) == (False, True)
    with pytest.raises(actdb.Error, match="Give Matplotlib's Axes"):
        probes.plot(ax=figure)
