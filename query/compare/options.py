"""The options of a comparison, declared once for Python and the command line."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated

from actdb._util.errors import Error, check_count


@dataclass(frozen=True, kw_only=True)
class CompareOptions:
    where: Annotated[str | None, "A SQL condition on the first run's rows."] = None
    by: Annotated[str | Iterable[str], "Columns or SQL expressions to group by, beside run, site and layer."] = ()
    limit: Annotated[int, "How many of the prompts and tokens that moved most to list, for each run."] = 10
    cka_rows: Annotated[int, "About how many rows of each group CKA is computed from, at most. 0 skips it."] = 10_000

    def __post_init__(self) -> None:
        if not isinstance(self.where, str | None):
            raise Error(f"where cannot be a {type(self.where).__name__}. Give a SQL condition.")
        object.__setattr__(self, "by", (self.by,) if isinstance(self.by, str) else tuple(self.by or ()))
        check_count("limit", self.limit)
        check_count("cka_rows", self.cka_rows, 0)
