"""An object store, through obstore, which retries server errors, lost connections and slow reads by itself."""

import errno
import os
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import Any, Self, TypeVar

from actdb._util.errors import Error, Unreachable, first_line, require

Item = TypeVar("Item")
Result = TypeVar("Result")
_REQUESTS_AT_ONCE = 32
_CONDITIONAL_TRIES = 5
_FIRST_RETRY_SECONDS = 0.1
_TRANSFER_BYTES = 16 << 20  # a large object goes up or down in requests of this size
_KEYS_PER_DELETE = 1000  # the most that S3 takes in one request
# boto3 renews keys that have under 10 minutes left, so those that it hands out may last no longer than that.
_KEYS_LIFETIME = timedelta(minutes=9)
# Each of obstore's settings, and the environment variables that give it. The first that is set wins.
_S3_SETTINGS: dict[str, tuple[str, ...]] = {
    "endpoint": ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"),
    "region": ("AWS_REGION", "AWS_DEFAULT_REGION"),
    "access_key_id": ("AWS_ACCESS_KEY_ID",),
    "secret_access_key": ("AWS_SECRET_ACCESS_KEY",),
    "session_token": ("AWS_SESSION_TOKEN",),
    "timeout": ("AWS_TIMEOUT",),
}
_GCS_SETTINGS: dict[str, tuple[str, ...]] = {"base_url": ("GOOGLE_BASE_URL",)}


@dataclass(frozen=True)
class Object:
    data: memoryview
    size: int  # of the whole object
    etag: str
    version: str | None  # what a conditional write names in GCS, where S3 takes the ETag


@dataclass(frozen=True)
class Bucket:
    """The objects under one URL. `settings` travel with it, so that workers elsewhere reach the same ones."""

    url: str
    settings: tuple[tuple[str, str], ...] = field(repr=False)

    @classmethod
    def at(cls, url: str) -> Self:
        scheme, _, rest = url.partition("://")
        if scheme not in ("s3", "gs") or not rest.partition("/")[0]:
            raise Error(f"A store cannot be at {url!r}. Give a folder, s3://BUCKET/PREFIX or gs://BUCKET/PREFIX.")
        require("s3", "A store in a bucket", "obstore", "fsspec")
        return cls(url.rstrip("/"), _from_environment(_S3_SETTINGS if scheme == "s3" else _GCS_SETTINGS))

    @property
    def endpoint(self) -> str | None:
        """The server's URL, if it is not Amazon's or Google's own."""
        settings = dict(self.settings)
        return settings.get("endpoint") or settings.get("base_url")

    @contextmanager
    def _requesting(self, key: str) -> Iterator[Any]:
        """Yield the client, and turn its errors about `key` into Python's and ours."""
        from obstore import exceptions

        try:
            yield _client(self, os.getpid())
        except FileNotFoundError:
            raise FileNotFoundError(errno.ENOENT, "No such object", f"{self.url}/{key}") from None
        except (exceptions.AlreadyExistsError, exceptions.PreconditionError):
            raise FileExistsError(errno.EEXIST, "Another write came first", f"{self.url}/{key}") from None
        except (exceptions.BaseError, ValueError) as error:
            # obstore follows its message with a long dump of the Rust error.
            reason = " ".join(str(error).partition("Debug source")[0].split())
            raise Unreachable(
                f"Cannot reach {self.url}/{key}: {reason:.400}\n"
                "Nothing committed is lost. Check the bucket, the credentials and the network, then try again."
            ) from None

    def get(self, key: str, byte_range: tuple[int, int] | None = None) -> Object:
        with self._requesting(key) as client:
            found = client.get(key, options={"range": byte_range} if byte_range else None)
            meta = found.meta
            return Object(memoryview(found.bytes()), meta["size"], meta["e_tag"], meta["version"])

    def head(self, key: str) -> Object:
        with self._requesting(key) as client:
            meta = client.head(key)
            return Object(memoryview(b""), meta["size"], meta["e_tag"], meta["version"])

    def stream(self, key: str) -> Iterator[memoryview]:
        """A whole object, in several requests, since the time limit applies to each request."""
        size = self.head(key).size
        for start in range(0, size, _TRANSFER_BYTES):
            yield self.get(key, (start, min(start + _TRANSFER_BYTES, size))).data

    def names(self, prefix: str) -> list[str]:
        """What lies directly under a prefix, from all pages of the listing."""
        with self._requesting(prefix) as client:
            found = client.list_with_delimiter(prefix or None)
        paths = [*found["common_prefixes"], *(entry["path"] for entry in found["objects"])]
        # A web console makes a folder as an empty object whose key is the prefix itself.
        return [path.rpartition("/")[2] for path in paths if path != prefix]

    def bytes_under(self, prefix: str) -> int:
        with self._requesting(prefix) as client:
            return sum(found["size"] for page in client.list(prefix) for found in page)

    def put(self, key: str, file: Path) -> None:
        with self._requesting(key) as client:
            client.put(key, file, chunk_size=_TRANSFER_BYTES)

    def put_if(self, key: str, data: Any, seen: Object | None = None) -> Object | None:
        """Write if the object is still as `seen`, or with None if it is missing. Returns None, or the object that won.

        A failure does not tell what happened: S3 answers 409 while another write is in flight, and a write whose
        answer was lost may have landed. obstore retries neither, so look, and try again if nothing changed.
        """
        mode: str | dict[str, str] = "create"
        if seen:
            mode = {"e_tag": seen.etag, "version": seen.version} if seen.version else {"e_tag": seen.etag}
        for attempt in range(_CONDITIONAL_TRIES):
            failure: Exception
            try:
                with self._requesting(key) as client:
                    client.put(key, data, mode=mode)
                return None
            except (FileExistsError, FileNotFoundError, Unreachable) as error:
                failure = error
            with suppress(FileNotFoundError):
                found = self.get(key)
                if not seen or found.etag != seen.etag:
                    return None if found.data == memoryview(data) else found
            time.sleep(_FIRST_RETRY_SECONDS * 2**attempt)
        raise failure if isinstance(failure, Error) else Unreachable(f"Cannot write {self.url}/{key}: {failure}")

    def delete(self, key: str) -> None:
        with suppress(FileNotFoundError), self._requesting(key) as client:
            client.delete(key)

    def delete_under(self, prefix: str) -> None:
        with self._requesting(prefix) as client:
            for page in client.list(prefix, chunk_size=_KEYS_PER_DELETE):
                keys = [found["path"] for found in page]
                try:
                    client.delete(keys)
                except FileNotFoundError:  # unlike S3, GCS objects to a key that another process has just deleted
                    concurrently(self.delete, keys)


def _from_environment(variables_by_setting: dict[str, tuple[str, ...]]) -> tuple[tuple[str, str], ...]:
    settings = []
    for setting, variables in variables_by_setting.items():
        values = [os.environ[variable] for variable in variables if os.environ.get(variable)]
        if values:
            settings.append((setting, values[0]))
    return tuple(settings)


def concurrently(request: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    items = list(items)
    if len(items) < 2:
        return list(map(request, items))
    pool = ThreadPoolExecutor(_REQUESTS_AT_ONCE, "actdb-request")
    try:
        return list(pool.map(request, items))
    finally:
        pool.shutdown(cancel_futures=True)


@cache
def _client(bucket: Bucket, process_id: int) -> Any:
    """`process_id` only keys the cache: a forked process must not share its parent's connections."""
    from obstore.store import from_url

    config: dict[str, Any] = dict(bucket.settings)
    timeout = config.pop("timeout", "60s")
    options = {"allow_http": (bucket.endpoint or "").startswith("http://"), "timeout": timeout}
    if bucket.url.startswith("s3:") and "access_key_id" not in config:
        config["credential_provider"] = _aws_credentials(bucket.url)
    return from_url(bucket.url, client_options=options, **config)  # type: ignore[call-overload]


def _aws_credentials(url: str) -> Any:
    """obstore itself reads no profiles, and would ask the instance's metadata service even where that is turned off."""
    require("s3", "Reading AWS profiles", "boto3")
    from obstore.auth.boto3 import Boto3CredentialProvider

    try:
        return Boto3CredentialProvider(ttl=_KEYS_LIFETIME)
    except Exception as error:
        raise Error(
            f"There are no AWS credentials for {url} ({first_line(error)}). Set AWS_ACCESS_KEY_ID and "
            "AWS_SECRET_ACCESS_KEY, or AWS_PROFILE."
        ) from None
