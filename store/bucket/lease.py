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
from dataclasses import dataclass

import msgspec

from actdb._util.errors import Error, Unreachable
from actdb.store.bucket.objects import Bucket, Object

TERM_SECONDS = 30.0
_RENEWALS_PER_TERM = 6
_WAIT_SECONDS = (0.05, 0.4)  # a waiter sleeps for a random time in this range, so that waiters do not keep colliding
_KEY = ".lock"


@dataclass(frozen=True)
class _LockRecord:
    holder: str | None


class Lease:
    def __init__(self, bucket: Bucket) -> None:
        self._bucket = bucket
        self._name = uuid.uuid4().hex
        self._renewing = threading.Lock()

    @contextmanager
    def held(self) -> Iterator[None]:
        self._acquire()
        done = threading.Event()

        def keep_renewing() -> None:
            while not done.wait(TERM_SECONDS / _RENEWALS_PER_TERM):
                with suppress(Error):
                    self.renew()

        keeper = threading.Thread(target=keep_renewing, name="actdb-lease", daemon=True)
        keeper.start()
        try:
            yield
        finally:
            done.set()
            keeper.join()
            with suppress(Error):  # a lock that cannot be released lapses by itself
                self.renew(release=True)

    def _acquire(self) -> None:
        seen_etag = None
        unchanged_since = time.monotonic()
        while True:
            holder, lock = read_lock(self._bucket)
            if lock and lock.etag != seen_etag:
                seen_etag = lock.etag
                unchanged_since = time.monotonic()
            is_free = not holder or time.monotonic() - unchanged_since > TERM_SECONDS
            if is_free and self._try_write(self._name, lock):
                break
            # SystemRandom leaves the state of the `random` module alone.
            time.sleep(random.SystemRandom().uniform(*_WAIT_SECONDS))
        # Whoever creates the lock tests the server: creating the same object a second time must fail.
        if not lock and self._try_write(None, None):
            self._bucket.delete(_KEY)
            raise Error(
                f"The server of {self._bucket.url} ignores conditional writes (If-None-Match), so commits there "
                "could not be atomic. Upgrade it, or use a folder."
            )

    def renew(self, *, release: bool = False) -> None:
        """Raises if the lock was taken over, so call it just before a change becomes visible."""
        with self._renewing:
            holder, lock = read_lock(self._bucket)
            if holder != self._name or not self._try_write(None if release else self._name, lock):
                raise Unreachable(f"This process stalled, and lost its lock on {self._bucket.url}. Try again.")

    def _try_write(self, holder: str | None, lock: Object | None) -> bool:
        """False if the lock has changed since it was read, or with None, if it exists."""
        # An ETag is a hash of the bytes, so a random field makes it change at every write.
        record = json.dumps({"holder": holder, "write": uuid.uuid4().hex}).encode()
        return self._bucket.put_if(_KEY, record, lock) is None


def read_lock(bucket: Bucket) -> tuple[str | None, Object | None]:
    """The lock's holder and its object. A damaged lock counts as free."""
    try:
        found = bucket.get(_KEY)
    except FileNotFoundError:
        return None, None
    try:
        return msgspec.json.decode(found.data, type=_LockRecord).holder, found
    except (msgspec.DecodeError, UnicodeError):
        return None, found
