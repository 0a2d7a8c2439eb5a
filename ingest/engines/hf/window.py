"""A window of prompts, made ready for the torch engine. Making one touches no device, so it is done ahead."""

from dataclasses import dataclass

from actdb._util.arrays import NDArray
from actdb.ingest.engines.hf.forward.capture import Reader
from actdb.ingest.engines.hf.forward.editing import EditHook
from actdb.ingest.engines.hf.forward.passes import Passes
from actdb.ingest.engines.hf.forward.schedule import Schedule
from actdb.ingest.engines.interface import Variant
from actdb.ingest.engines.outputs.tables import OutputTables
from actdb.ingest.engines.rows import RowCollector
from actdb.ingest.engines.sequences import WindowSequences
from actdb.ingest.plans.work import Work


@dataclass(frozen=True)
class Window:
    work: Work
    variants: list[Variant]
    passes: Passes
    sequences: WindowSequences
    token_ids: NDArray  # a copy of `sequences` for each variant, end to end
    bounds: NDArray
    token_types: NDArray | None
    common_edits: list[EditHook]
    own_edits: list[EditHook]  # of single variants
    first_block: int  # the blocks below it are replayed
    rows: RowCollector
    measured: RowCollector | None
    outputs: OutputTables | None
    readers: list[Reader]
    schedule: Schedule | None  # None if nothing is read

    @property
    def edits(self) -> list[EditHook]:
        return self.common_edits + self.own_edits

    def prompt_id(self, sequence: int) -> int:
        return int(self.sequences.prompts[self.bounds[sequence] % len(self.sequences)])
