"""The writers' lock of a store in a bucket: one object, changed only by conditional writes.

No system frees it when its holder dies. So the holder rewrites it every few seconds, and a waiter takes over one that
it has seen unchanged for a whole term. No two clocks are compared.
"""

import json
import random
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from actdb._util.errors import Error, Unreachable
from actdb.store.bucket.objects import Bucket, Object

TERM_SECONDS = 30.0
_KEY = ".lock"


class Lease:
    def __init__(self, bucket: Bucket) -> None:
        self._bucket, self._name, self._renewing = bucket, uuid.uuid4().hex, threading.Lock()

    @contextmanager
    def held(self) -> Iterator[None]:
        self._acquire()
        done = threading.Event()

        def keep() -> None:
            while not done.wait(TERM_SECONDS / 6):
                with suppress(Error):
                    self.renew()

        keeper = threading.Thread(target=keep, name="actdb-lease", daemon=True)
        keeper.start()
        try:
            yield
        finally:
            done.set()
            keeper.join()
            with suppress(Error):  # it lapses by itself
                self.renew(release=True)

    def _acquire(self) -> None:
        seen, since = None, time.monotonic()
        while True:
            holder, etag = read_lock(self._bucket)
            if etag != seen:
                seen, since = etag, time.monotonic()
            if (not holder or time.monotonic() - since > TERM_SECONDS) and not self._write(self._name, etag):
                break
            time.sleep(random.SystemRandom().uniform(0.05, 0.4))
        if not etag and not self._write(None, None):
            self._bucket.delete(_KEY)
            raise Error(
                f"The server of {self._bucket.url} ignores conditional writes (If-None-Match), so commits there "
                "could not be atomic. Upgrade it, or use a folder."
            )

    def renew(self, *, release: bool = False) -> None:
        """Raises if the lock was taken over, so call it just before a change becomes visible."""
        with self._renewing:
            holder, etag = read_lock(self._bucket)
            if holder != self._name or self._write(None if release else self._name, etag):
                raise Unreachable(f"This process stalled, and lost its lock on {self._bucket.url}. Try again.")

    def _write(self, holder: str | None, etag: str | None) -> Object | None:
        # Never the same bytes twice, so that the ETag changes.
        return self._bucket.put_if(_KEY, json.dumps({"holder": holder, "write": uuid.uuid4().hex}).encode(), etag)


def read_lock(bucket: Bucket) -> tuple[str | None, str | None]:
    """Its holder, and its ETag."""
    try:
        found = bucket.get(_KEY)
    except FileNotFoundError:
        return None, None
    with suppress(ValueError, KeyError, TypeError):
        return json.loads(bytes(found.data))["holder"], found.etag
    return None, found.etag
