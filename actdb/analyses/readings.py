"""What a difference between two runs means: its mean and its main directions, read through a head."""

from dataclasses import dataclass

import pyarrow as pa

from actdb._util.arrays import NDArray
from actdb.analyses.ends import RESIDUAL_SITES, Ends
from actdb.probes.tables import Line
from actdb.query.compare.alignment import shared_arrays
from actdb.query.compare.comparison import Comparison
from actdb.query.compare.differences import main_directions, mean_differences
from actdb.query.reduce.moments import Moments
from actdb.query.select.rowset import RowSet
from actdb.query.sql.quoting import literal
from actdb.store.format.records import Run

N_FIRST_POSITIONS = 5
N_COMPONENTS = 3
N_TOKENS = 8
_N_EXAMPLES = 3
Place = tuple[str, int]  # a site and a layer


@dataclass(frozen=True)
class Reader:
    """Reads other less base. Without a head there are no tokens, and all else is given."""

    comparison: Comparison
    other: Run
    ends: Ends | None

    @property
    def places(self) -> list[Place]:
        """The shared arrays that a head can read."""
        return [place for place in shared_arrays(self.comparison.base, self.other) if place[0] in RESIDUAL_SITES]

    def by_layer(self) -> list[Line]:
        """For each place, a line for all rows, whose `pos` is None, and one for each of the first positions."""
        base = self.comparison.base
        has_positions = base.recipe.get("tokens") not in (None, "last", "mean", "max")
        key = f"least(pos, {N_FIRST_POSITIONS})"
        lines = []
        totals: dict[Place, Moments] = {}
        for moments in mean_differences(self._rows(self.places), base, self.other, [key]):
            place = moments.key["site"], moments.key["layer"]
            totals[place] = totals[place].merge(moments) if place in totals else moments
            if has_positions and moments.key[key] < N_FIRST_POSITIONS:
                lines.append(self._line(place, moments) | {"pos": moments.key[key]})
        return [*(self._line(place, moments) | {"pos": None} for place, moments in totals.items()), *lines]

    def by_group(self, place: Place, by: list[str]) -> list[Line]:
        found = mean_differences(self._rows([place]), self.comparison.base, self.other, by)
        return [{key: moments.key[key] for key in by} | self._line(place, moments) for moments in found]

    def directions(self, place: Place) -> list[Line]:
        """The mean, then each component: its share of the change, and at each end the head's tokens and some rows."""
        rows = self._rows([place])
        lines = []
        for i, found in enumerate(main_directions(rows, self.comparison.base, self.other, N_COMPONENTS, _N_EXAMPLES)):
            line: Line = {"direction": f"component {i}" if i else "the mean", "share": found.share}
            for end, sign, acts in zip(("plus", "minus"), (1, -1), found.ends, strict=True):
                line[f"{end}_tokens"] = self._tokens(sign * found.vector, place[0])
                line[f"{end}_rows"] = self._contexts(rows, acts)
            lines.append(line)
        return lines

    def _rows(self, places: list[Place]) -> RowSet:
        assert self.comparison.rows
        chosen = " OR ".join(f"(site = {literal(site)} AND layer = {layer})" for site, layer in places)
        return self.comparison.rows.where(chosen)

    def _line(self, place: Place, moments: Moments) -> Line:
        size = float((moments.mean @ moments.mean) ** 0.5)
        tokens = self._tokens(moments.mean, place[0])
        return {"site": place[0], "layer": place[1], "n_rows": moments.n_rows, "norm": size, "tokens": tokens}

    def _tokens(self, vector: NDArray, site: str) -> list[str]:
        # From a zero vector the head would give its own biases, which say nothing of the change.
        if not self.ends or len(vector) != self.ends.width or not vector.any():
            return []
        return list(self.ends.top_tokens(vector, N_TOKENS, site)["token"].to_pylist())

    def _contexts(self, rows: RowSet, acts: pa.Table) -> list[str]:
        ranked = rows.session.table(acts.append_column("rank", pa.array(range(len(acts)))))
        found = rows.session.fetch(f"SELECT context(act, 5) FROM {ranked} ORDER BY rank")
        return [text for text in found.column(0).to_pylist() if text]
