"""The header of a CSV file or a spreadsheet: finding it below any title, and reading the rows under it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from actdb._util.errors import Error, notify
from actdb.ingest.prompts.columns import check_width, find_column, missing_column
from actdb.ingest.prompts.pieces import Piece, Reading, from_rows
from actdb.ingest.tokenizing import BadPrompt

HEADER_WITHIN_ROWS = 20
_SHOWN_CHARS = 40
Row = tuple[int, list[str]]  # the number of its first line, and its cells


@dataclass(frozen=True)
class Header:
    line: int  # 0 if the file has none, and the user gave the names
    cells: list[str]
    has_title: bool = False


def find_header(rows: list[Row], reading: Reading) -> Header | None:
    """Among a file's first rows. A title fills only one cell of each of its rows."""
    if not rows:
        return None
    if reading.column_names:
        names = list(reading.column_names)
        line, cells = rows[0]
        has_own = [cell.strip().lower() for cell in cells] == [name.lower() for name in names]
        return Header(line if has_own else 0, names)
    for i, (line, cells) in enumerate(rows):
        is_wide = _n_filled(cells) > 1
        # Below a title, a lone cell that spells the key is more likely a prompt than a header.
        if any(find_column(cells, key) for key in reading.keys) and (i == 0 or len(cells) > 1):
            return Header(line, cells, has_title=i > 0)
        if is_wide:
            if reading.keys:
                return None
            # With no key to look for, a title shows by standing over rows that are all as wide as each other.
            has_title = i > 0 and i + 1 < len(rows) and all(len(other) == len(cells) for _, other in rows[i:])
            is_data = i == 1 and len(rows[0][1]) == len(cells) and not rows[0][1][0]  # under an unnamed index
            return Header(line, cells, has_title=True) if has_title and not is_data else Header(*rows[0])
    return None if reading.keys else Header(*rows[0])


def no_header(source: str, samples: list[list[Row]], reading: Reading) -> Error:
    """`samples` are the first rows, in each way of reading them."""
    likely = [next((cells for _, cells in rows if _n_filled(cells) > 1), rows[0][1]) for rows in samples if rows]
    if not likely:
        return Error(f"{source} has no header row. Start it with a line of column names.")
    return missing_column(source, reading.key, [name[:_SHOWN_CHARS] for name in max(likely, key=len)], from_header=True)


def read_below(
    header: Header, rows: Iterable[Row], source: str, unit: str, reading: Reading, remedy: str
) -> Iterator[Piece]:
    """`remedy` is for a row with too many or too few cells."""
    if header.has_title:
        notify(f"The header of {source} is on {unit} {header.line}; the {unit}s above it were left out.")
    given = list(header.cells)
    while len(given) > 1 and not given[-1]:  # spreadsheets pad rows with empty cells
        given.pop()
    check_width(len(given), source)
    names = [name.strip() or f"column_{i + 1}" for i, name in enumerate(given)]

    def checked() -> Iterator[Row]:
        for line, cells in rows:
            if line <= header.line:
                continue
            if len(cells) < len(names) or any(cells[len(names) :]):
                place = f"{unit.title()} {line} of {source}"
                fault = BadPrompt(f"{place} has {len(cells)} cells, and the header has {len(names)}. {remedy}")
                reading.skipped.add(fault, source, line)
            else:
                yield line, cells[: len(names)]

    return from_rows(names, checked(), source, unit)


def _n_filled(cells: list[str]) -> int:
    return sum(1 for cell in cells if cell.strip())
