"""Writing a run's rows, part by part, on a thread behind whatever produces them."""

import shutil
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from actdb.store.bucket.keys import Key
from actdb.store.contents.shared_drafts import drop_drafts
from actdb.store.files import write_json
from actdb.store.format.parts import Block, BucketPart, FolderPart, Part
from actdb.store.format.records import Run
from actdb.store.format.tables import merge_table
from actdb.store.store import Store

_MOST_WAITING = 2


class Writer:
    """Takes blocks in row order and commits each part as its last row arrives.

    `write` blocks while the disk is behind, so memory stays bounded; a failure comes out of a later call.
    """

    def __init__(self, store: Store, run: Run) -> None:
        self._store, self._run = store, run
        self._thread = ThreadPoolExecutor(1, "actdb-writer")
        self._waiting: deque[Future[None]] = deque()
        self._part: Part | None = None
        self.has_failed = False

    def write(self, first_row: int, block: Block) -> None:
        while self._waiting and (len(self._waiting) >= _MOST_WAITING or self._waiting[0].done()):
            self._waiting.popleft().result()
        self._waiting.append(self._thread.submit(self._write, first_row, block))

    def _write(self, row: int, block: Block) -> None:
        if self.has_failed:
            return
        try:
            self._append(row, block)
        except BaseException:
            self.has_failed = True
            raise

    def _append(self, row: int, block: Block) -> None:
        layout = self._run.layout
        while len(block):
            number = row // layout.rows_per_part
            if self._part is None or self._part.number != number:
                self._abandon()
                self._part = (BucketPart if isinstance(self._store.root, Key) else FolderPart)(
                    self._store, self._run, number
                )
            n_rows = min(len(block), layout.rows_per_chunk - row % layout.rows_per_chunk)
            self._part.append(row, block[:n_rows])
            row, block = row + n_rows, block[n_rows:]

    def _abandon(self) -> None:
        if self._part:
            self._part.close()

    def __enter__(self) -> "Writer":
        return self

    def __exit__(self, kind: object, *exception: object) -> None:
        self._thread.shutdown()
        self._abandon()
        if kind is None:
            for task in self._waiting:
                task.result()


def seal(store: Store, run: Run) -> None:
    """Mark a run as finished if every part is committed, so that readers need not list its commits."""
    if store.is_sealed(run) or len(store.committed_parts(run)) < run.layout.n_parts:
        return
    with store.lock():
        if not store.is_sealed(run) and len(store.committed_parts(run)) == run.layout.n_parts:
            tables = {name: merge_table(store.folder(run), name, run.layout.n_parts) for name in run.tables}
            write_json(store.folder(run) / "manifest.json", {"n_parts": run.layout.n_parts, "tables": tables})
            folder = store.folder(run)
            for attempt in folder.glob(".part-*") if isinstance(folder, Path) else ():
                shutil.rmtree(attempt, ignore_errors=True)
            drop_drafts(store, run.name)
