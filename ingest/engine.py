"""What an engine is told, and what it must do."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from actdb.ingest.anatomy import Anatomy, Tap
from actdb.ingest.changes import Change
from actdb.ingest.checkpoint import Checkpoint
from actdb.ingest.hub import Files
from actdb.ingest.options import IngestOptions, TokenChoice
from actdb.ingest.work import Work
from actdb.store.parts import Block
from actdb.store.records import ArraySpec


@dataclass(frozen=True)
class Needs:
    """The most that any run of the job asks of a model, so that one loaded model serves them all."""

    head: bool = False
    adapter_rank: int = 0
    longest: int = 0


@dataclass(frozen=True)
class Setup:
    run: str
    checkpoint: Checkpoint
    tokenizer: Files
    anatomy: Anatomy
    options: IngestOptions
    choice: TokenChoice
    taps: list[Tap]  # those that are stored
    edited_taps: list[Tap]
    is_sweep: bool
    needs: Needs = Needs()
    dtype: str = "float32"
    store_dtype: str = "float32"
    weights: str = ""  # the fingerprint that the recipe has

    def batch_tokens(self, *, on_gpu: bool) -> int:
        return self.options.batch_tokens or (16_384 if on_gpu else 1024)

    def arrays(self, width: Callable[[Tap], int]) -> tuple[ArraySpec, ...]:
        return tuple(ArraySpec(tap.site, tap.layer, width(tap), self.store_dtype) for tap in self.taps)


@dataclass(frozen=True)
class Variant:
    """One way to run the prompts. A sweep has many, which share `common`."""

    name: str | None
    common: list[Change]
    own: list[Change] = field(default_factory=list)


class Engine(Protocol):
    """Runs one model at a time on one device."""

    batch_tokens: int

    def load(self, setup: Setup) -> dict[Tap, int]:
        """Take up a run, reusing what can be. Checks that the rows will be right, and gives each tap's width."""

    def compute(self, work: Work, variants: list[Variant], advance: Callable[[float], None]) -> Block:
        """The work's rows, in order, and its lines for the run's tables. `advance` is told the share that is done."""

    def close(self) -> None: ...
