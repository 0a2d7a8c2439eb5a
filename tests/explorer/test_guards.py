"""Who may ask the explorer, and what its SQL can reach. That it writes nothing is held by the fixture `full`."""

import socket
from urllib.parse import urlsplit

import pytest

from tests.support.browser import exploring


def test_it_listens_on_one_loopback_address_alone(full):
    with pytest.raises(ConnectionRefusedError):  # a server on all addresses would answer here too
        socket.create_connection(("127.0.0.2", urlsplit(full.root).port))


@pytest.mark.parametrize("path", ["", "prompt", "sql?q=FROM+runs", "download/csv", "jobs/1", "static/explorer.js"])
def test_nothing_is_given_without_the_token(full, chromium, path):
    with chromium.new_context() as context:
        page, joint = context.new_page(), "&" if "?" in path else "?"
        for token in ("", "token=", f"token={full.token[:-1]}", "token=é"):
            assert page.goto(f"{full.root}{path}{joint}{token}").status == 403
            assert "base" not in page.content()
        assert page.request.post(f"{full.root}jobs/1/cancel").status == 403
        assert page.request.get(f"{full.root}{path}{joint}token={full.token}").status == 200
        assert page.request.get(full.root + path).status == 200  # by the cookie
        page.goto(full.root)
        assert page.evaluate("document.cookie") == ""


def test_each_start_has_its_own_token(full, chromium):
    with exploring(full.db.path) as (root, token), chromium.new_context() as context:
        assert len(token) >= 32
        assert context.new_page().goto(f"{root}?token={full.token}").status == 403


def test_another_host_s_name_is_refused_even_with_the_token(full, chromium):
    with chromium.new_context() as context:
        answer = context.new_page().goto(f"{full.root.replace('127.0.0.1', 'stranger.test')}?token={full.token}")
        assert (answer.status, context.cookies()) == (400, [])


def test_a_script_that_got_into_a_page_would_not_run(full, chromium):
    with chromium.new_context() as context:
        page = context.new_page()
        page.goto(f"{full.root}?token={full.token}")
        page.evaluate("""() => {
            const script = document.createElement("script");
            script.textContent = "document.title = 'ran'";
            document.body.append(script);
        }""")
        assert page.title() != "ran"


def test_no_field_reads_another_file(you, full, tmp_path):
    (tmp_path / "other.csv").write_text("word\nswordfish\n")
    word = f"(SELECT word FROM '{tmp_path}/other.csv')"
    for path, params in [
        ("sql", {"q": word}),
        ("prompts", {"where": f"{word} > ''"}),
        ("prompt", {"by": "sql", "sql": word}),
        ("unit", {"by": "neuron", "where": f"{word} > ''"}),
        ("unit", {"by": "feature:sae", "n": 1, "where": f"{word} > ''"}),
        ("map", {"where": f"{word} > ''"}),
        ("map", {"color": word}),
    ]:
        assert "swordfish" not in you.open(path, **params).content()
        assert "may only read the store's views" in you.complaints[0], path
    assert you.page.request.get(f"{you.root}download/csv", params={"q": word}).status == 400


def test_sql_writes_sets_and_loads_nothing(you, full):
    for query in (
        f"COPY (SELECT 1) TO '{full.db.path}/new.csv'",
        f"WITH a AS (COPY (SELECT 1) TO '{full.db.path}/new.csv') FROM a",
        "SET enable_external_access = true",
        "SELECT current_setting('threads')",
        "LOAD json",
    ):
        you.open("sql", q=query)
        assert "may only read the store's views" in you.complaints[0], query
    assert not (full.db.path / "new.csv").exists()
