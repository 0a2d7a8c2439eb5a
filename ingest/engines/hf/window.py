"""A window of prompts, made ready for the torch engine. Making one touches no device, so it is done ahead."""

from dataclasses import dataclass

from actdb.ingest.behaviour import Behaviour
from actdb.ingest.capture import Reader, Rows
from actdb.ingest.editing import Placed
from actdb.ingest.engine import Variant
from actdb.ingest.passes import Passes
from actdb.ingest.schedule import Schedule
from actdb.ingest.sequences import Laid
from actdb.ingest.work import Work
from actdb.store.encodings import NDArray


@dataclass(frozen=True)
class Window:
    work: Work
    variants: list[Variant]
    passes: Passes
    laid: Laid
    token_ids: NDArray  # a copy of `laid` for each variant, end to end
    bounds: NDArray
    common_edits: list[Placed]
    own_edits: list[Placed]  # of single variants
    first_block: int  # the blocks below it are replayed
    rows: Rows
    behaviour: Behaviour | None
    readers: list[Reader]
    schedule: Schedule | None  # None if nothing is read

    @property
    def edits(self) -> list[Placed]:
        return self.common_edits + self.own_edits
