"""A user's file as text, unpacked and decoded."""

import codecs
import io
import lzma
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

import pyarrow as pa

from actdb._util.errors import Error, first_line
from actdb._util.spelling import option

MAX_LINE_CHARS = 32 << 20
_CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".xz": "xz"}


def plain_name(path: Path) -> Path:
    """The path without a suffix of compression, such as .gz."""
    return path.with_suffix("") if path.suffix.lower() in _CODECS else path


@dataclass(frozen=True)
class TextFile:
    path: Path
    encoding: str

    def open(self, newline: str | None = None) -> TextIO:
        try:
            "".encode(self.encoding)
        except (LookupError, TypeError):
            raise Error(f"There is no encoding {self.encoding!r}. Give one such as utf-8, cp1252 or utf-16.") from None
        # utf-8-sig drops the byte order mark that spreadsheets write.
        encoding = "utf-8-sig" if codecs.lookup(self.encoding).name == "utf-8" else self.encoding
        codec = _CODECS.get(self.path.suffix.lower())
        if codec == "xz":  # the one that Arrow cannot unpack
            return lzma.open(self.path, "rt", encoding=encoding, newline=newline)
        return io.TextIOWrapper(pa.input_stream(self.path, codec), encoding, newline=newline)

    def lines(self, newline: str | None = None) -> Iterator[str]:
        with self.open(newline) as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARS + 1), ""), 1):
                if len(line) > MAX_LINE_CHARS:
                    raise Error(
                        f"Line {number} of {self.path} is over the limit of {MAX_LINE_CHARS:,} characters. Split it."
                    )
                yield line

    def filled_lines(self) -> Iterator[tuple[int, str]]:
        """The lines that are not blank, each after its number."""
        return ((number, line) for number, line in enumerate(self.lines(), 1) if not line.isspace())


@contextmanager
def naming_file(file: TextFile) -> Iterator[None]:
    """Turn any failure to read the file into an `Error` that names it."""
    try:
        yield
    except UnicodeError as error:
        raise Error(
            f"{file.path} is not {file.encoding.upper()} text ({getattr(error, 'reason', error)}). Save it as UTF-8, "
            f"or name its encoding, as in {option('encoding', 'cp1252')} or {option('encoding', 'utf-16')}."
        ) from None
    except (OSError, EOFError, lzma.LZMAError, RecursionError, pa.ArrowException) as error:
        raise Error(f"Cannot read {file.path}: {first_line(error)}") from None
