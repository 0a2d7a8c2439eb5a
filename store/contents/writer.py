"""Writing a run's rows, part by part, on a thread behind whatever produces them, and sealing the run at the end."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

from actdb._util.errors import Error, Unreachable
from actdb.store.contents.shared_drafts import drop_drafts
from actdb.store.files import delete_tree, list_names
from actdb.store.format.commits import manifest_path
from actdb.store.format.parts import Block, Part, RunRemoved
from actdb.store.format.records import Run
from actdb.store.format.tables import merge_table, merged
from actdb.store.format.validation import write_record
from actdb.store.store import Store

_MAX_WAITING_BLOCKS = 2


class Writer:
    """Takes blocks in row order and commits each part as its last row arrives.

    `write` blocks while the disk is behind, so memory stays bounded. A failure is raised by a later call, or on exit.
    """

    def __init__(self, store: Store, run: Run) -> None:
        self._store = store
        self._run = run
        self._thread = ThreadPoolExecutor(1, "actdb-writer")
        self._waiting: deque[Future[None]] = deque()
        self._part: Part | None = None
        self.has_failed = False

    def write(self, first_row: int, block: Block) -> None:
        while self._waiting and (len(self._waiting) >= _MAX_WAITING_BLOCKS or self._waiting[0].done()):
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
        """Cut a block at the edges of chunks, and give each piece to its part."""
        layout = self._run.layout
        while len(block):
            number = row // layout.rows_per_part
            if self._part is None or self._part.number != number:
                self._close_part()
                self._part = self._store.start_part(self._run, number)
            n_rows = min(len(block), layout.rows_per_chunk - row % layout.rows_per_chunk)
            self._part.append(row, block[:n_rows])
            row += n_rows
            block = block[n_rows:]

    def _close_part(self) -> None:
        if self._part:
            self._part.close()

    def __enter__(self) -> "Writer":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._thread.shutdown()
        self._close_part()
        if error is not None:
            self._blame_removal(error)
            return
        try:
            for task in self._waiting:
                task.result()
        except Exception as failure:
            self._blame_removal(failure)
            raise

    def _blame_removal(self, error: BaseException) -> None:
        """If the run is gone, say that instead. Its plan goes with it, so whatever makes the rows may fail first."""
        if not isinstance(error, Exception) or isinstance(error, Unreachable):
            return
        is_removed = False
        with suppress(Error, OSError):  # the first error says more than a second one would
            is_removed = not self._store.holds(self._store.folder(self._run))
            if is_removed:
                _delete_late_writes(self._store, self._run)
        if is_removed:
            raise RunRemoved.of(self._run) from None


def _delete_late_writes(store: Store, run: Run) -> None:
    """In a bucket, nothing stops a writer from putting objects under a run that has been removed."""
    folder = store.folder(run)
    if list_names(folder):
        with store.lock():
            if not store.holds(folder):  # the same run may have been added again meanwhile
                delete_tree(folder)


def seal(store: Store, run: Run, before: Callable[[], None] = lambda: None) -> None:
    """Mark a run as finished if every part is committed, so that readers need not list its commits.

    `before` is called first, under the same lock.
    """
    if not _is_ready_to_seal(store, run):
        return
    with store.lock():
        folder, n_parts = store.folder(run), run.layout.n_parts
        # The folder is listed, since NFS remembers that the manifest was missing a moment ago.
        if manifest_path(folder).name not in list_names(folder) and _is_ready_to_seal(store, run):
            before()
            tables = {name: merge_table(folder, name, n_parts) for name in merged(run.tables)}
            write_record(manifest_path(folder), {"n_parts": n_parts, "tables": tables})
            store.clear_attempts(run)
            drop_drafts(store, run.name)


def _is_ready_to_seal(store: Store, run: Run) -> bool:
    is_ready = not store.is_sealed(run) and len(store.committed_parts(run)) == run.layout.n_parts
    # Asked last, so that a removal during the listing cannot pass for parts that are still to do.
    if not store.holds(store.folder(run)):
        raise RunRemoved.of(run)
    return is_ready
