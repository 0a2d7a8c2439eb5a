"""What an engine is told, and what it must do.

Everything here is a plain value that can be sent to another machine. The model itself is named apart, by a
`ModelSource`, and only the engine opens it.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from actdb.ingest.dictionaries import PlacedEncoder
from actdb.ingest.edits.changes import ResolvedEdit
from actdb.ingest.edits.targets import Target
from actdb.ingest.measures import Measure
from actdb.ingest.models.anatomy import Anatomy, Tap
from actdb.ingest.models.checkpoint import Checkpoint
from actdb.ingest.models.source import ModelSource
from actdb.ingest.options import IngestOptions, Sampling
from actdb.ingest.parsing import TokenChoice
from actdb.ingest.plans.work import Work
from actdb.store.format.attention import KeptAttention
from actdb.store.format.feature_tables import FEATURE_TABLES
from actdb.store.format.parts import Block
from actdb.store.format.records import ArraySpec

Advance = Callable[[float], None]  # is told the share of some work that is done
# While replies are drawn, the keys and values of this many batches' tokens are held. A step computes one token of each.
BATCHES_IN_CACHE = 16


def usual_batch_tokens(*, on_gpu: bool) -> int:
    return 16_384 if on_gpu else 1024


@dataclass(frozen=True)
class Needs:
    """The most that any run of the job asks of a model, so that one loaded model serves them all."""

    head: bool = False
    adapter_rank: int = 0
    longest: int = 0  # prompt with what follows it, in tokens
    draws: bool = False  # whether a run draws replies


@dataclass(frozen=True)
class Setup:
    """What stays the same for all the parts of one run."""

    run: str
    model_name: str
    anatomy: Anatomy
    options: IngestOptions  # with the model by its name, and no tokenizer
    choice: TokenChoice
    taps: list[Tap]  # those that are stored
    edited_taps: list[Tap]
    is_sweep: bool
    needs: Needs = Needs()
    dtype: str = "float32"
    store_dtype: str = "float32"
    weights: str = ""  # the fingerprint that the recipe has
    n_nodes: int = 0  # about how many tokens the run computes, with each shared prefix counted once
    has_token_types: bool = False  # whether each `Work` will have them
    most_tokens: int = 1 << 30  # no pass of the run can have more
    measures: tuple[Measure, ...] = ()
    encoders: tuple[PlacedEncoder, ...] = ()
    n_rows: int = 0  # of the plan
    sampling: Sampling | None = None  # of a run that only draws replies
    attention: KeptAttention | None = None
    is_estimated: bool = False  # of a sweep by gradient
    receivers: tuple[Target, ...] | None = None  # of a sweep along paths. There are none for the logits
    confirms: str | None = None  # the id of the run whose largest estimates this sweep runs exactly

    @property
    def attention_taps(self) -> list[Tap]:
        """What the heads give, in the layers whose attention is kept."""
        return [self.anatomy.tap("attn_heads", layer) for layer in (self.attention.layers if self.attention else ())]

    @property
    def measured_taps(self) -> list[Tap]:
        """Those whose rows are turned into numbers or features on the device."""
        encoded = (tap for one in self.encoders for tap in (one.tap, one.output))
        return list(dict.fromkeys([*(measure.tap for measure in self.measures), *encoded]))

    @property
    def tables(self) -> tuple[str, ...]:
        if self.sampling:
            return ("draws",)
        kept: dict[str, object] = {
            "measures": self.measures,
            "pooled_scores": any(one.readout.pool for one in self.measures),
            "attention": self.attention,
            "estimates": self.is_estimated,
        }
        kept |= dict.fromkeys(FEATURE_TABLES, self.encoders)
        return (*self.options.tables, *(name for name, is_kept in kept.items() if is_kept))

    def batch_tokens(self, *, on_gpu: bool) -> int:
        # A backward pass needs what every layer computed.
        return self.options.batch_tokens or usual_batch_tokens(on_gpu=on_gpu) // (4 if self.is_estimated else 1)

    def arrays(self, widths: Mapping[Tap, int]) -> tuple[ArraySpec, ...]:
        return tuple(ArraySpec(tap.site, tap.layer, widths[tap], self.store_dtype) for tap in self.taps)


@dataclass(frozen=True)
class Variant:
    """One way to run the prompts. A sweep has many, which share the edits in `common`."""

    name: str | None
    common: list[ResolvedEdit]
    own: list[ResolvedEdit] = field(default_factory=list)
    n_units: int = 1  # the heads, neurons or features that its edit stands for, each estimated alone
    estimated: list["Variant"] = field(default_factory=list)  # those that are not run, and only estimated from this


class Engine(Protocol):
    """Runs one model at a time on one device."""

    batch_tokens: int  # set by `load`, and lowered by the caller when memory runs out

    def preload(self, checkpoint: Checkpoint, dtype: str, *, head: bool) -> None:
        """Begin on the weights, if that can be done before there is a plan."""

    def load(self, setup: Setup, source: ModelSource) -> dict[Tap, int]:
        """Take up a run, reusing what can be. Checks that the rows will be right, and gives each tap's width."""

    def prepare(self, work: Work, variants: list[Variant]) -> Any:
        """What the host can do ahead for some work. Called on another thread, while the last work is computed."""

    def start(self, prepared: Any, advance: Advance) -> Callable[[], Block]:
        """Set the device to work. The result waits for it, and gives the rows and the lines for the run's tables."""

    def close(self) -> None: ...
