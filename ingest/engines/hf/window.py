"""A window of prompts, made ready for the torch engine. Making one touches no device, so it is done ahead."""

from dataclasses import dataclass

from actdb._util.arrays import NDArray, expand_ranges
from actdb.ingest.engines.hf.forward.capture import Reader
from actdb.ingest.engines.hf.forward.editing import EditHook
from actdb.ingest.engines.hf.forward.passes import Passes
from actdb.ingest.engines.hf.forward.schedule import Schedule
from actdb.ingest.engines.hf.gradients import Estimator
from actdb.ingest.engines.hf.paths import Path
from actdb.ingest.engines.hf.patterns import PatternReader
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
    patterns: PatternReader | None
    estimator: Estimator | None
    path: Path | None
    readers: list[Reader]
    schedule: Schedule | None  # None if nothing is read

    def edits_of(self, passes: Passes, sequences: NDArray) -> list[EditHook]:
        """All that it takes to compute these sequences again from their start."""
        if not self.path:
            return self.common_edits + self.own_edits
        tokens, _ = expand_ranges(self.bounds[sequences], self.bounds[sequences + 1])
        return self.common_edits + self.path.edits(passes, tokens)

    def prompt_id(self, sequence: int) -> int:
        return int(self.sequences.prompts[self.bounds[sequence] % len(self.sequences)])
