"""Going on past prompts that cannot be used, if the user asks for that."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from actdb._util.errors import notify
from actdb.ingest.tokenizing import BadPrompt
from actdb.store.format.index import SKIPPED, IndexWriter

SKIPPED_FILE = "skipped.parquet"
# While prompts may be skipped, these two columns say where each came from.
SOURCE, LINE = "\0source", "\0line"
_LINES_PER_WRITE = 4096


class Skipped:
    """Takes note of bad prompts. Without a writer it refuses the first."""

    def __init__(self, writer: IndexWriter | None = None) -> None:
        self.allowed = writer is not None
        self.first: BadPrompt | None = None
        self._writer = writer
        self._lines: list[dict[str, Any]] = []

    def add(self, error: BadPrompt, source: str, line: int) -> None:
        if not self.allowed:
            raise error
        self.first = self.first or error
        # The reason must not name the prompt by a number, since that will go to another.
        reason = re.sub(r"^Prompt \d+", "The prompt", str(error))
        reason = re.sub(r"^(Completion .*?) of prompt \d+", r"\1", reason)
        self._lines.append({"source": _storable(source), "line": int(line), "reason": _storable(reason)})
        if len(self._lines) == _LINES_PER_WRITE:
            self.flush()

    def add_rows(self, bad: dict[int, BadPrompt], table: pa.Table | pa.RecordBatch) -> None:
        """`bad` is keyed by rows of a table that has the columns SOURCE and LINE."""
        for i, error in bad.items():
            self.add(error, table[SOURCE][i].as_py(), table[LINE][i].as_py())

    def flush(self) -> None:
        if self._writer:
            self._writer.write(pa.Table.from_pylist(self._lines, SKIPPED))
        self._lines = []


@contextmanager
def noting_skipped(folder: Path, allowed: bool, earlier: Path | None = None) -> Iterator[Skipped]:
    """Leaves a file in the folder if any prompt was skipped, now or in the folder of an `earlier` step."""
    if not allowed:
        yield Skipped()
        return
    has_earlier = earlier is not None and (earlier / SKIPPED_FILE).exists()
    with IndexWriter(folder / SKIPPED_FILE, SKIPPED) as writer:
        if earlier and has_earlier:
            with pq.ParquetFile(earlier / SKIPPED_FILE) as file:
                for batch in file.iter_batches():
                    writer.write(pa.table(batch))
        skipped = Skipped(writer)
        yield skipped
        skipped.flush()
    if not skipped.first and not has_earlier:
        (folder / SKIPPED_FILE).unlink()


def report_skipped(folder: Path) -> str | None:
    """Say how many prompts were skipped, and return a hash of their lines. None if none was."""
    if not (folder / SKIPPED_FILE).exists():
        return None
    with pq.ParquetFile(folder / SKIPPED_FILE) as file:
        lines = file.read(["line"])["line"].to_numpy()
        (first,) = next(file.iter_batches(1)).to_pylist()
    notify(
        f"{len(lines):,} prompts cannot be used. They get no prompt_id, and the view skipped_prompts has their lines "
        f"and reasons. One of them: {first['reason']}"
    )
    return xxhash.xxh3_128_hexdigest(lines.tobytes())


def find_bad(start: int, stop: int, attempt: Callable[[int, int], object]) -> dict[int, BadPrompt]:
    """The prompts of a range on which `attempt(start, stop)` fails. Halving keeps the usual checks in bulk."""
    try:
        attempt(start, stop)
    except BadPrompt as error:
        if stop - start == 1:
            return {start: error.with_traceback(None)}
        middle = (start + stop) // 2
        return find_bad(start, middle, attempt) | find_bad(middle, stop, attempt)
    return {}


def _storable(text: str) -> str:
    """A file's name, or a value that a message quotes, may hold half a surrogate pair."""
    return text.encode(errors="backslashreplace").decode()
