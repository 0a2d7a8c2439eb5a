"""What an engine is told, and what it must do."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from actdb.ingest.anatomy import Anatomy, Tap
from actdb.ingest.changes import Change
from actdb.ingest.checkpoint import Checkpoint
from actdb.ingest.options import IngestOptions, TokenChoice
from actdb.ingest.work import Work
from actdb.store.records import ArraySpec
from actdb.store.writer import Block


@dataclass(frozen=True)
class Setup:
    checkpoint: Checkpoint
    tokenizer: Path
    anatomy: Anatomy
    options: IngestOptions
    choice: TokenChoice
    taps: list[Tap]  # those that are stored
    edited_taps: list[Tap]
    is_sweep: bool

    def dtypes(self, on_gpu: bool) -> tuple[str, str]:
        """What to compute in, and what to store."""
        saved = str(self.checkpoint.config.dtype).removeprefix("torch.")
        dtype = self.options.dtype or (saved if on_gpu and saved in ("float16", "bfloat16") else "float32")
        return dtype, self.options.store_dtype or dtype


@dataclass(frozen=True)
class Variant:
    """One way to run the prompts. A sweep has many, which share `common`."""

    name: str | None
    common: list[Change]
    own: list[Change] = field(default_factory=list)


class Engine(Protocol):
    """Runs a model. Making one loads no weights, and refuses whatever it cannot do."""

    dtype: str
    store_dtype: str
    batch_tokens: int

    def width(self, tap: Tap) -> int: ...

    def arrays(self) -> tuple[ArraySpec, ...]: ...

    def load(self) -> None:
        """Load the weights, and check that the rows will be right."""

    def compute(self, work: Work, variants: list[Variant], advance: Callable[[float], None]) -> Block:
        """The work's rows, in order, and its lines for the run's tables. `advance` is told the share that is done."""
