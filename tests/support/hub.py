"""A stand-in for the Hugging Face hub, on loopback: one repository, whose revisions are folders."""

import contextlib
import hashlib
import http.server
import json
import re
import threading
from urllib.parse import unquote


def _sha(data):
    return hashlib.sha1(data).hexdigest()


@contextlib.contextmanager
def serving(repository, revisions):
    commits = {name: _sha(name.encode()) for name in revisions}
    commits |= {commit: commit for commit in commits.values()}
    folders = {commits[name]: folder for name, folder in revisions.items()}

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            match = re.fullmatch(
                rf"(?:/api/models)?/{repository}/(revision|tree|resolve)/([^/?]+)/?([^?]*).*", unquote(self.path)
            )
            if not match or match[2] not in commits:
                return self.answer(404, b"{}", {"X-Error-Code": "RevisionNotFound"})
            commit = commits[match[2]]
            files = {path.name: path.read_bytes() for path in folders[commit].iterdir()}
            if match[1] == "resolve":
                return self.answer(
                    200, files[match[3]], {"X-Repo-Commit": commit, "ETag": f'"{_sha(files[match[3]])}"'}
                )
            info = {"id": repository, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            tree = [
                {"type": "file", "path": name, "size": len(data), "oid": _sha(data)} for name, data in files.items()
            ]
            return self.answer(200, json.dumps(tree if match[1] == "tree" else info).encode(), {})

        do_HEAD = do_GET

        def answer(self, status, body, headers):
            self.send_response(status)
            for name, value in {"Content-Length": len(body), **headers}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body * (self.command == "GET"))

        def log_message(self, *args):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
