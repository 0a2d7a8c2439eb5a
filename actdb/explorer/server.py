"""The web server, and who may ask it for what."""

import logging
import re
import secrets
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import flask
from werkzeug.serving import make_server

from actdb._util.errors import Error, collecting_notices
from actdb.analyses.options import HeadOptions
from actdb.explorer.address import Address, href
from actdb.explorer.jobs import Job, Jobs
from actdb.explorer.layout import Screen
from actdb.explorer.reader import Reader
from actdb.explorer.screens import comparison, prompt, row_map, search, sql, store, sweep, units
from actdb.query.sql.quoting import literal
from actdb.reports.templates import render

_USUAL_PORT = 8741
_SCREENS: dict[str, Callable[[Reader, Address], Screen]] = {
    "": store.screen,
    "prompts": search.screen,
    "prompt": prompt.screen,
    "unit": units.screen,
    "sweep": sweep.screen,
    "compare": comparison.screen,
    "map": row_map.screen,
    "sql": sql.screen,
}
_FIRST_WAIT, _LATER_WAIT = 0.4, 0.5  # seconds for which an answer waits for its panels
_READERS_IN_BUDGET = 4
# With any port, since an SSH tunnel may use another. A stranger's name that leads to this machine is refused.
_OWN_HOST = re.compile(r"(127\.0\.0\.1|localhost)(:\d+)?")
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; "
    "img-src data:; connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "private, no-cache",
}


def serve(path: str, port: int | None, memory: int, model: str | None, announce: Callable[[str], None]) -> None:
    """Until it is interrupted. `announce` is given the address."""
    jobs = Jobs(partial(Reader, path, memory // _READERS_IN_BUDGET, HeadOptions(model=model, device="cpu")))
    logging.getLogger("werkzeug").setLevel(logging.WARNING)  # or it would print every address, with the token
    with _listening(port) as listener:
        port, token = listener.getsockname()[1], secrets.token_urlsafe(24)
        # A browser sends a host's cookies to all of its ports, so each explorer's has a name of its own.
        app = _app(path, jobs, token, f"actdb-{port}")
        server = make_server("127.0.0.1", port, app, threaded=True, fd=listener.fileno())
        jobs.start("", _warm_up)
        announce(f"http://127.0.0.1:{port}/?token={token}")
        try:
            server.serve_forever()
        finally:
            jobs.stop()


def _warm_up(reader: Reader) -> None:
    """Load the compiled loops while the browser opens, so that the first prompt need not wait for them."""
    run = next((run for run in reader.snapshot.runs if run.arrays), None)
    if run:
        row = f"SELECT act FROM activations WHERE run = {literal(run.name)} AND row = 0 LIMIT 1"
        reader.table(f"SELECT dot(act, vec(act)) FROM ({row})")


def _listening(port: int | None) -> socket.socket:
    if port is None:
        with suppress(OSError):
            return socket.create_server(("127.0.0.1", _USUAL_PORT))
    try:
        return socket.create_server(("127.0.0.1", port or 0))
    except (OSError, OverflowError) as error:
        raise Error(f"Cannot listen on port {port} ({error}). Choose another --port, or leave it out.") from None


def _app(path: str, jobs: Jobs, token: str, cookie: str) -> flask.Flask:
    app, request = flask.Flask("actdb.explorer"), flask.request

    def is_token(given: str | None) -> bool:
        return secrets.compare_digest((given or "").encode(), token.encode())

    def has_own_host() -> bool:
        return bool(_OWN_HOST.fullmatch(request.headers.get("Host", "")))

    @app.before_request
    def guard() -> flask.Response | None:
        if not has_own_host():
            return _plain("The explorer answers only at 127.0.0.1 and localhost.", 400)
        if not is_token(request.args.get("token")) and not is_token(request.cookies.get(cookie)):
            return _plain("Open the address that actdb explore printed, with its token. Then this one works too.", 403)
        return None

    @app.after_request
    def finish(response: flask.Response) -> flask.Response:
        response.headers.update(_HEADERS)
        if has_own_host() and is_token(request.args.get("token")):
            response.set_cookie(cookie, token, httponly=True, samesite="Strict")
        return response

    @app.get("/", defaults={"name": ""})
    @app.get("/<name>")
    def page(name: str) -> tuple[str, int]:
        address, failure = _address(name), ""
        try:
            if name not in _SCREENS:
                raise Error(f"There is no screen {name!r}. Choose one above.")
            with jobs.reader() as reader, collecting_notices() as notices:
                screen = _SCREENS[name](reader, address)
        except Error as error:
            screen, failure, notices = Screen("That cannot be shown"), str(error), []
        started = [jobs.start(panel.title, panel.make, panel.most_seconds) for panel in screen.panels]
        deadline = time.monotonic() + _FIRST_WAIT
        panels = [_panel(jobs, job, deadline - time.monotonic()) for job in started]
        shown = {"screen": screen, "panels": panels, "failure": failure, "notices": notices, "address": address}
        return render("explorer/screen.html", **shown, store=path, href=href), 404 if failure else 200

    @app.get("/jobs/<key>")
    def panel(key: str) -> str:
        return render("explorer/panel.html", panel=_panel(jobs, jobs.find(key), _LATER_WAIT), href=href)

    @app.post("/jobs/<key>/cancel")
    def cancel(key: str) -> str:
        jobs.find(key).finish(failure="Cancelled.")
        return ""

    @app.get("/download/<kind>")
    def download(kind: str) -> flask.Response:
        try:
            job = jobs.start("", partial(sql.as_file, _address(""), kind), sql.most_seconds(_address("")))
        except Error as error:
            return _plain(str(error), 400)
        while not job.wait(_LATER_WAIT):
            pass
        jobs.forget(job)
        if job.failure:
            return _plain(job.failure, 400)
        return flask.send_file(job.result, as_attachment=True, download_name=f"result.{kind}")

    return app


def _address(name: str) -> Address:
    return Address(name, {key: value for key, value in flask.request.args.items() if key != "token"})


def _panel(jobs: Jobs, job: Job, seconds: float) -> dict[str, Any]:
    is_done = job.wait(seconds)
    if is_done:
        jobs.forget(job)
    return {"job": job, "is_done": is_done, "notices": list(dict.fromkeys(job.notices))}


def _plain(message: str, status: int) -> flask.Response:
    return flask.Response(message, status, mimetype="text/plain")
