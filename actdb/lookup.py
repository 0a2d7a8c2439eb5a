"""The queries behind edits and sweeps that draw on a stored run. Ingest gets the answers as plain values."""

from collections.abc import Callable, Iterator
from pathlib import Path

import pyarrow as pa

from actdb._util.arrays import NDArray
from actdb.ingest.edits.donors import DonorRows
from actdb.query.select.rowset import RowSet
from actdb.query.selection import Selection
from actdb.query.sql.quoting import literal
from actdb.query.sql.session import Session
from actdb.store.format.records import Run


class StoreLookup:
    """Answers ingest's questions about a donor's rows. The session is asked for only if an edit has a donor."""

    def __init__(self, session: Callable[[], Session]) -> None:
        self._session = session

    def _rows(self, chosen: DonorRows) -> RowSet:
        array = f"run = {literal(chosen.run)} AND site = {literal(chosen.site)} AND layer = {chosen.layer}"
        rows = RowSet.of(self._session(), array, quiet=True)
        if chosen.where:
            rows = rows.where(chosen.where)
        rows.require_rows()
        return rows

    def rows(self, chosen: DonorRows) -> pa.Table:
        """Each chosen row's place in its array and in its prompt."""
        return self._rows(chosen).metadata(["row", "prompt_id", "pos", "pos_from_end"])

    def keys(self, chosen: DonorRows, column: str) -> pa.Table:
        """Each `prompt_id` with its values of a column, as `key`, by which prompts find their donors."""
        rows = self._rows(chosen)
        return rows.session.fetch(
            f"SELECT DISTINCT c0 AS prompt_id, c1 AS key FROM ({rows.select(['prompt_id', column])})"
        )

    def mean(self, chosen: DonorRows) -> NDArray:
        """The mean of the chosen rows, [width]."""
        return Selection(self._rows(chosen)).mean()

    def vectors(self, chosen: DonorRows) -> Iterator[NDArray]:
        return (batch["act"] for batch in Selection(self._rows(chosen)).batches())

    def donor_scores(self, donor: Run, partners: NDArray, completions: Path, scored: list[str]) -> list[float]:
        from actdb.query.compare.sweeps import donor_scores

        return donor_scores(self._session(), donor, partners, completions, scored)

    def largest_estimates(self, run: str, n: int) -> list[tuple[int, int]]:
        from actdb.query.compare.sweeps import largest_estimates

        return largest_estimates(self._session(), run, n)
