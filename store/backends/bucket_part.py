"""Writing a part in a bucket.

Each object is written only if it is not there. Otherwise the one that is there is adopted. So no object ever changes,
and a commit needs no lock.
"""

from contextlib import AbstractContextManager
from pathlib import Path

import google_crc32c
import numpy as np
import xxhash

from actdb._util.arrays import NDArray
from actdb._util.scratch import Scratch
from actdb.store.bucket.keys import Key
from actdb.store.bucket.objects import concurrently
from actdb.store.files import delete, writing_to
from actdb.store.format.arrays import CHECKSUM_BYTES, Array
from actdb.store.format.commits import commit_path, manifest_path
from actdb.store.format.encodings import decode
from actdb.store.format.parts import Part, RunRemoved, as_bytes, checksum_slices
from actdb.store.format.records import Run, stored_instance
from actdb.store.format.tables import table_path, write_table
from actdb.store.format.validation import record_bytes

_MAX_THREADS = 8


class BucketPart(Part):
    def __init__(self, root: Key, run: Run, number: int) -> None:
        self._bucket = root.bucket
        self._folder = root / "runs" / run.id
        super().__init__(run, self._folder, number, _MAX_THREADS)

    def _explaining_failures(self) -> AbstractContextManager[None]:
        return writing_to(self._bucket.url)

    def _write_chunks(self, chunk: int, by_array: list[list[NDArray]]) -> list[int]:
        *values, norm_buffers = by_array
        norms = np.concatenate([as_bytes(buffer) for buffer in norm_buffers]).view(np.float32).reshape(-1, len(values))

        def write_values(i: int) -> int:
            array = self._arrays[i]
            checksum, adopted = self._create_chunk(array, chunk, values[i])
            if adopted is not None:
                # The other attempt may have rounded differently, and the norms must be those of what is stored.
                norms[:, i] = np.linalg.norm(decode(adopted, array.spec.encoding).astype(np.float64), axis=1)
            return checksum

        checksums = concurrently(write_values, range(len(values)))
        norms_checksum, _ = self._create_chunk(self._arrays[-1], chunk, [norms])
        return [*checksums, norms_checksum]

    def _create_chunk(self, array: Array, chunk: int, buffers: list[NDArray]) -> tuple[int, NDArray | None]:
        """Returns the checksum of the chunk that is now there, and its rows if they are another attempt's."""
        data = np.concatenate([*map(as_bytes, buffers), np.zeros(CHECKSUM_BYTES, np.uint8)])
        checksum = 0
        for piece in checksum_slices(data[:-CHECKSUM_BYTES]):
            checksum = google_crc32c.extend(checksum, piece)
        data[-CHECKSUM_BYTES:].view("<u4")[0] = checksum
        other = self._bucket.put_if(array.chunk_location(chunk).path, data)
        if other is None:
            return checksum, None
        adopted, checksum = array.parse_chunk(chunk, np.frombuffer(other.data, np.uint8))
        return checksum, adopted

    def _create_table(self, name: str) -> str:
        """Returns the checksum of the file that is now there."""
        with Scratch() as folder:
            path = Path(folder, name)
            checksum = write_table(path, name, self._tables[name])
            other = self._bucket.put_if(table_path(self._folder, name, self.number).path, path.read_bytes())
        return checksum if other is None else xxhash.xxh3_128_hexdigest(other.data)

    def _commit(self, checksums: list[tuple[int, ...]]) -> None:
        tables = {name: self._create_table(name) for name in self._tables}
        if not self._is_same_run():
            raise RunRemoved.of(self._run)
        record = record_bytes(self._commit_record(checksums, tables))
        self._bucket.put_if(commit_path(self._folder, self.number).path, record)
        # Without a lock, the run may have gone since the first check. A removal deletes the run's record before it
        # lists the rest, so if the record is still there now, any later removal will find all that we wrote.
        if not self._is_same_run():
            self._withdraw_commit()
            raise RunRemoved.of(self._run)

    def _is_same_run(self) -> bool:
        return stored_instance(self._folder) == self._run.instance

    def _withdraw_commit(self) -> None:
        """If the run was made anew under the same id, our commit must not vouch for files that went with the old."""
        files = [table_path(self._folder, name, self.number) for name in self._tables]
        for array in self._arrays:
            files += [array.chunk_location(chunk) for chunk in self._run.layout.chunks(self.number)]
        if not all(concurrently(Key.is_file, files)):
            delete(commit_path(self._folder, self.number))
            delete(manifest_path(self._folder))
