"""Panels are made on threads, each with a `Reader` of its own, so that a long one holds up no other."""

import secrets
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from actdb._util.errors import Error, collecting_notices, first_line
from actdb.explorer.reader import Reader

_MOST_JOBS = 32
_MOST_IDLE_READERS = 4
_ABANDONED_SECONDS = 5  # a page that is still open asks after its jobs more often
_KEPT_SECONDS = 60
_TICK_SECONDS = 0.1


class Job:
    """Once it is `done`, it has a `result` or a `failure`. A stopped one is done at once, before its thread ends."""

    def __init__(self, title: str, most_seconds: float | None) -> None:
        self.id, self.title, self.most_seconds = secrets.token_hex(8), title, most_seconds
        self.started = self.asked = time.monotonic()
        self.done = threading.Event()
        self.result: Any = None
        self.failure = ""
        self.notices: list[str] = []
        self.reader: Reader | None = None  # while it works
        self.is_running = False  # whether it has a thread
        self._lock = threading.Lock()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.started

    @property
    def share_done(self) -> float | None:
        with self._lock:
            return self.reader.session.share_done() if self.reader else None

    def wait(self, seconds: float) -> bool:
        self.asked = time.monotonic()
        return self.done.wait(max(seconds, 0))

    def finish(self, result: Any = None, failure: str = "") -> None:
        """The first to call it decides."""
        with self._lock:
            if not self.done.is_set():
                self.result, self.failure = result, failure
                self.done.set()

    def watch(self) -> None:
        if self.most_seconds and self.seconds > self.most_seconds:
            self.finish(failure=f"Stopped at the limit of {self.most_seconds:g} s. Raise it, or ask for less.")
        if time.monotonic() - self.asked > _ABANDONED_SECONDS:
            self.finish(failure="Stopped, since the page was left. Reload it.")
        with self._lock:
            # Again at every look, since DuckDB forgets an interrupt that comes just before a query.
            if self.done.is_set() and self.reader:
                self.reader.session.abort()

    def let_go(self) -> None:
        with self._lock:
            self.reader = None


class Jobs:
    def __init__(self, new_reader: Callable[[], Reader]) -> None:
        self._new_reader = new_reader
        self._idle: list[Reader] = []
        self._jobs: dict[str, Job] = {}
        self._lock = threading.Lock()
        threading.Thread(target=self._watch, daemon=True).start()

    @contextmanager
    def reader(self) -> Iterator[Reader]:
        with self._lock:
            reader = self._idle.pop() if self._idle else None
        reader = reader or self._new_reader()
        try:
            yield reader
        finally:
            with self._lock:
                is_kept = not reader.session.is_closed and len(self._idle) < _MOST_IDLE_READERS
                if is_kept:
                    self._idle.append(reader)
            if not is_kept:
                reader.db.close()

    def start(self, title: str, make: Callable[[Reader], Any], most_seconds: float | None = None) -> Job:
        job = Job(title, most_seconds)
        with self._lock:
            is_full = sum(not other.done.is_set() for other in self._jobs.values()) >= _MOST_JOBS
            self._jobs[job.id] = job
        if is_full:
            job.finish(failure=f"{_MOST_JOBS} panels are being made already. Wait for them, and reload.")
        else:
            job.is_running = True
            threading.Thread(target=self._run, args=(job, make), daemon=True).start()
        return job

    def find(self, key: str) -> Job:
        job = self._jobs.get(key)
        if job is None:
            job = Job("Gone", None)
            job.finish(failure="This was stopped some time ago. Reload the page.")
        return job

    def forget(self, job: Job) -> None:
        """Free a result that has been sent."""
        if job.done.is_set() and not job.is_running:
            with self._lock:
                self._jobs.pop(job.id, None)

    def stop(self) -> None:
        """Interrupt all queries, and wait a moment. DuckDB could crash if the process ended in the middle of one."""
        with self._lock:
            jobs = list(self._jobs.values())
        for job in jobs:
            job.finish(failure="The explorer was stopped.")
        deadline = time.monotonic() + _ABANDONED_SECONDS
        while any(job.is_running for job in jobs) and time.monotonic() < deadline:
            time.sleep(_TICK_SECONDS)

    def _run(self, job: Job, make: Callable[[Reader], Any]) -> None:
        try:
            with self.reader() as job.reader, collecting_notices() as job.notices:
                try:
                    result = None if job.done.is_set() else make(job.reader)
                finally:
                    job.let_go()
            job.finish(result)
        except Error as error:
            job.finish(failure=str(error))
        except Exception as error:
            if not job.done.is_set():  # or else it came of the interrupt
                traceback.print_exc()
            job.finish(failure=f"actdb failed here, with {type(error).__name__}: {first_line(error)}")
        job.is_running = False

    def _watch(self) -> None:
        while True:
            time.sleep(_TICK_SECONDS)
            with self._lock:
                jobs = list(self._jobs.values())
            for job in jobs:
                job.watch()
                if time.monotonic() - job.asked > _KEPT_SECONDS:
                    self.forget(job)
