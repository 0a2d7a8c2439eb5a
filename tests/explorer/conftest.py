"""Run by `make test-explorer`, in a real browser. Each test's last screen is saved in `.screenshots/`."""

import re
import warnings
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlencode

import numpy as np
import pytest

import actdb
from tests.support.browser import browser, exploring, settle
from tests.support.dictionaries import Plain
from tests.support.models import ragged

SCREENSHOTS = Path(__file__).parents[2] / ".screenshots"
MARKUP = "<img src=x onerror=alert(1)>'\"{{7*7}}"  # is a prompt, and the name of all that a stranger can name
TEXTS = ["a needle\nin b", f"</script>{MARKUP}", "=1+1", *ragged(57, longest=12)]


def files(folder):
    return {path: (path.stat().st_mtime_ns, path.stat().st_size) for path in (folder, *folder.rglob("*"))}


@pytest.fixture(scope="session")
def chromium():
    with browser() as found:
        yield found


@pytest.fixture(scope="session")
def full(tmp_path_factory, tiny):
    """A store with some of everything. Whatever the tests do in its explorer, no file of it may change."""
    db, model = actdb.open(tmp_path_factory.mktemp("full") / "store"), tiny("llama")
    prompts = {"text": TEXTS, "label": [i % 2 == 0 for i in range(60)], MARKUP: [MARKUP] * 60}
    prompts |= {"answer": ["a"] * 60, "foil": ["b"] * 60}
    common = {"model": model.folder, "score": "answer,foil", "dataset": MARKUP, "progress": False}
    kept = {"sites": "resid_post,mlp_hidden", "predictions": True}
    with warnings.catch_warnings(action="ignore", category=actdb.Notice):
        Plain().save(db, site="resid_post", layer=1)
        db.ingest(prompts, attention=3, encode="sae", **kept, **common)
        db.ingest(prompts, run=MARKUP, edit="zero:heads=1.0", **kept, **common)
        db.sweep(prompts, **common)
        db.sweep(prompts, run="estimated", method="gradient", confirm=3, **common)
        db.save_vector(MARKUP, np.arange(32) - 10)
        db.save_probe("p", db.probe("run = 'base' AND site = 'resid_post' AND layer = 2", folds=0).probes[0])
        db.save_probe(
            "pooled",
            db.probe("run = 'base' AND site = 'resid_post' AND layer = 1", pool="softmax:1", folds=0).probes[0],
        )
    before = files(db.path)
    with exploring(db.path) as (root, token):
        yield SimpleNamespace(db=db, model=model, root=root, token=token)
    assert files(db.path) == before


class Visitor:
    def __init__(self, page, root):
        self.page, self.root = page, root

    def open(self, path="", **params):
        self.page.goto(f"{self.root}{path}?{urlencode(params)}")
        settle(self.page)
        return self.page

    def follow(self, action):
        with self.page.expect_navigation():
            action()
        settle(self.page)

    def panel(self, title):
        return self.page.locator("section", has=self.page.locator("h2", has_text=title))

    def table(self, title):
        lines = self.panel(title).locator("table").first.locator("tr")
        names, *cells = lines.evaluate_all("lines => lines.map(line => [...line.cells].map(cell => cell.textContent))")
        return [dict(zip(names, line, strict=True)) for line in cells]

    @property
    def complaints(self):
        return self.page.locator(".failure, .notice").all_text_contents()

    def values(self, n=0):
        """What the tokens of a prompt say when they are pointed at, by position."""
        titles = self.page.locator(".prompt").nth(n).locator("span").evaluate_all("all => all.map(one => one.title)")
        found = re.findall(r"pos (\d+): (\S+)", " ".join(titles))
        return {int(pos): float(value) for pos, value in found if value != "None"}


@pytest.fixture
def visit(chromium, request):
    """Opens an explorer in a new browser profile. No script may fail or be injected, and no other host be asked."""
    context, faults = chromium.new_context(viewport={"width": 1100, "height": 800}), []
    page = context.new_page()
    page.on("pageerror", faults.append)
    page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
    page.on("console", lambda message: "Content Security" in message.text and faults.append(message.text))

    def start(root, token):
        page.on("request", lambda sent: sent.url.startswith((root, "data:")) or faults.append(sent.url))
        visitor = Visitor(page, root)
        visitor.open(token=token)
        return visitor

    yield start
    name = re.sub("[^a-z0-9]+", "-", request.node.name.lower())
    page.screenshot(path=SCREENSHOTS / f"{name:.80}.png")
    context.close()
    assert faults == []


@pytest.fixture
def you(full, visit):
    return visit(full.root, full.token)
