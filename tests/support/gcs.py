"""A stand-in for Google Cloud Storage on loopback, written from the documentation of its XML API.

It has what sets GCS apart from S3. A write's condition is a generation, and ETag conditions apply only to reads. Writes
of one name that come too fast get 429. Deleting a missing object is an error.
"""

import contextlib
import hashlib
import http.server
import itertools
import json
import os
import threading
from unittest import mock
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape

_NO_CREDENTIALS = {"disable_oauth": True, "client_email": "", "private_key": "", "private_key_id": ""}


class Server(http.server.ThreadingHTTPServer):
    """One bucket. `objects` has each key's bytes and generation."""

    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.objects, self.generations, self.lock = {}, itertools.count(1), threading.Lock()
        self.is_too_soon = lambda key: False
        self.after_listing = lambda prefix: None

    def read(self, key, headers):
        if key not in self.objects:
            return 404, {}, b""
        data, generation = self.objects[key]
        found = {
            "ETag": f'"{hashlib.md5(data).hexdigest()}"',
            "Last-Modified": "Wed, 01 Jan 2025 00:00:00 GMT",
            "x-goog-generation": generation,
        }
        if "Range" not in headers:
            return 200, found, data
        first, last = map(int, headers["Range"].removeprefix("bytes=").split("-"))
        piece = data[first : last + 1]
        return 206, found | {"Content-Range": f"bytes {first}-{first + len(piece) - 1}/{len(data)}"}, piece

    def write(self, key, headers, data):
        if self.is_too_soon(key):
            return 429, {}, b""
        _, generation = self.objects.get(key, (b"", 0))
        if int(headers.get("x-goog-if-generation-match", generation)) != generation:
            return 412, {}, b""
        self.objects[key] = data, next(self.generations)
        return 200, self.read(key, {})[1], b""

    def listing(self, prefix, delimiter):
        entries = set()
        for key, (data, _) in self.objects.items():
            if not key.startswith(prefix):
                continue
            name, slash, _ = key.removeprefix(prefix).partition("/")
            if delimiter and slash:
                entries.add(f"<CommonPrefixes><Prefix>{escape(prefix + name)}/</Prefix></CommonPrefixes>")
            else:
                details = f"<Size>{len(data)}</Size><LastModified>2025-01-01T00:00:00Z</LastModified>"
                entries.add(f"<Contents><Key>{escape(key)}</Key>{details}</Contents>")
        self.after_listing(prefix)
        return 200, {}, f"<ListBucketResult>{''.join(sorted(entries))}</ListBucketResult>".encode()


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def answer(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with self.server.lock:
            status, headers, data = self.outcome(body)
        self.send_response_only(status)
        for name, value in (headers | {"Content-Length": len(data)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = answer

    def outcome(self, body):
        url = urlsplit(self.path)
        key, query = unquote(url.path).removeprefix("/acts").removeprefix("/"), dict(parse_qsl(url.query))
        if self.command == "POST":
            return 501, {}, b""  # the client then deletes objects one by one
        if self.command == "PUT":
            return self.server.write(key, self.headers, body)
        if self.command == "DELETE":
            return 204 if self.server.objects.pop(key, None) else 404, {}, b""
        if key:
            return self.server.read(key, self.headers)
        return self.server.listing(query.get("prefix", ""), query.get("delimiter"))


@contextlib.contextmanager
def serving():
    """Points the environment at the server, with a key that has the client ask nobody for a token."""
    with Server() as server:
        url = f"http://127.0.0.1:{server.server_port}"
        environment = {name: value for name, value in os.environ.items() if not name.startswith("GOOGLE_")}
        environment["GOOGLE_BASE_URL"] = url
        environment["GOOGLE_SERVICE_ACCOUNT_KEY"] = json.dumps(_NO_CREDENTIALS | {"gcs_base_url": url})
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            with mock.patch.dict(os.environ, environment, clear=True):
                yield server
        finally:
            server.shutdown()
