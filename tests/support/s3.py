"""An S3 server on loopback, behind a proxy that counts requests and injects faults."""

import contextlib
import http.client
import http.server
import os
import socket
import subprocess
import sys
import threading
import time
import uuid
from unittest import mock

import boto3

KEYS = {
    "AWS_ACCESS_KEY_ID": "dummy",
    "AWS_SECRET_ACCESS_KEY": "dummy",
    "AWS_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)
    return found


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Proxy(http.server.ThreadingHTTPServer):
    """`fault(method, path)` may give a status to answer with, or "slow", "lost answer" or "cut"."""

    request_queue_size = 256

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream, self.log, self.fault = port, [], lambda method, path: None
        self.writing = threading.Lock()
        self.client = boto3.client(
            "s3",
            endpoint_url=f"http://127.0.0.1:{port}",
            aws_access_key_id="dummy",
            aws_secret_access_key="dummy",
            region_name="us-east-1",
        )

    def new_url(self):
        return f"s3://acts/{uuid.uuid4().hex}/my store"

    def keys(self, url):
        pages = self.client.get_paginator("list_objects_v2").paginate(
            Bucket="acts", Prefix=url.removeprefix("s3://acts/")
        )
        return {found["Key"]: found["Size"] for page in pages for found in page.get("Contents", [])}

    def cost(self, work):
        """(requests, bytes fetched)."""
        self.log.clear()
        work()
        return len(self.log), sum(size for _, _, size in self.log)

    def handle_error(self, *args):
        pass  # clients hang up, as they should


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def forward(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        fault = self.server.fault(self.command, self.path)
        if isinstance(fault, int):
            return self.answer(fault, {"content-length": 0, "etag": '"0"'}, b"")
        # moto checks a condition and then writes, where S3 does both at once.
        lock = self.server.writing if self.command == "PUT" else contextlib.nullcontext()
        with lock, contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.server.upstream)) as upstream:
            upstream.request(self.command, self.path, body, dict(self.headers))
            response = upstream.getresponse()
            data = response.read()
        headers = {
            k.lower(): v for k, v in response.getheaders() if k.lower() not in ("connection", "transfer-encoding")
        }
        headers |= {} if self.command == "HEAD" else {"content-length": len(data)}
        time.sleep(1.5 * (fault == "slow"))
        self.close_connection = fault == "cut"
        return self.answer(
            *(500, {"content-length": 0}, b"")
            if fault == "lost answer"
            else (response.status, headers, data[: len(data) // (1 + (fault == "cut"))])
        )

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward

    def answer(self, status, headers, data):
        self.server.log.append((self.command, self.path, len(data)))
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *args):
        pass


@contextlib.contextmanager
def serving():
    """moto's server, or with ACTDB_TEST_S3_PORT another that is already on loopback. Points the environment at it."""
    with contextlib.ExitStack() as stack:
        if not (port := int(os.environ.get("ACTDB_TEST_S3_PORT", 0))):
            port = free_port()
            command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
            stack.callback(
                stack.enter_context(
                    subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
                ).kill
            )
        wait_until(lambda: is_listening(port))
        environment = {k: v for k, v in os.environ.items() if not k.startswith("AWS_")} | KEYS
        stack.enter_context(mock.patch.dict(os.environ, environment, clear=True))
        proxy = stack.enter_context(Proxy(port))
        os.environ["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{proxy.server_port}"
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        stack.callback(proxy.shutdown)
        if not proxy.client.list_buckets()["Buckets"]:
            proxy.client.create_bucket(Bucket="acts")
        yield proxy
