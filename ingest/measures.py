"""What `measure=` names: saved probes and vectors, each with the taps whose rows it is applied to."""

from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import xxhash

from actdb._util.errors import Error, notify
from actdb._util.spelling import option
from actdb.ingest.models.anatomy import Anatomy, Tap
from actdb.ingest.options import IngestOptions
from actdb.ingest.parsing import TokenChoice, names_with_places, split_words
from actdb.readouts.readout import Readout, misplaced, trained_at
from actdb.store.contents.vectors import SavedVector, load_vector, vector_path
from actdb.store.store import Store

_PER_PROMPT, _PER_REPLY = ["prompt_id"], ["prompt_id", "turn"]


@dataclass(frozen=True)
class Measure:
    name: str
    tap: Tap
    readout: Readout
    details: list[str | None]  # the name of each of a row's values
    per_reply: bool  # whether a pool's example is one turn of a chat, and not a prompt
    threshold: float | None

    @property
    def recipe(self) -> list[Any]:
        """By content, so that a probe that is saved anew under its old name makes another run."""
        digest = xxhash.xxh3_128_hexdigest(b"".join(one.tobytes() for layer in self.readout.layers for one in layer))
        pooling = [str(self.readout.pool), self.per_reply, self.threshold] if self.readout.pool else None
        return [self.name, self.tap.site, self.tap.layer, digest, self.details, pooling]

    def check_width(self, width: int | None) -> None:
        if width and width != self.readout.width:
            raise Error(
                f"{self.name!r} is {self.readout.width} wide, and {self.tap.site} is {width}. Use the model that it "
                f"came from, or name its site: {option('measure', f'{self.name}:site=SITE')}"
            )


def resolve_measures(store: Store, options: IngestOptions, anatomy: Anatomy) -> list[Measure]:
    found: dict[tuple[str, Tap], Measure] = {}
    for name, settings in names_with_places(options.measure, lambda name: vector_path(store, name).is_file()):
        saved = load_vector(store, name)
        _notice_other_rows(saved, options)
        site, layer = trained_at(saved)
        sites = [settings.get("site", site)] if "site" in settings or site else options.kept_sites or ["resid_post"]
        taps = anatomy.taps(list(map(str, sites)), settings.get("layers", options.layers if layer is None else layer))
        if notice := next(filter(None, (misplaced(saved, tap.site, tap.layer) for tap in taps)), None):
            notify(notice)
        found |= {(name, tap): _measure(saved, tap) for tap in taps}
    return sorted(found.values(), key=lambda one: (one.name, one.tap.site, one.tap.layer))


def _measure(saved: SavedVector, tap: Tap) -> Measure:
    readout, origin = Readout.of(saved), saved.origin
    details: list[str | None] = [None]
    if readout.n_scores > 1:
        details = pa.array(origin.get("classes") or range(readout.n_scores)).cast(pa.string()).to_pylist()
    threshold = origin.get("threshold", 0.0) if "positive" in origin else None
    measure = Measure(saved.name, tap, readout, details, origin.get("per") == _PER_REPLY, threshold)
    measure.check_width(tap.width)
    return measure


def _notice_other_rows(saved: SavedVector, options: IngestOptions) -> None:
    """A pool's score and threshold hold only for examples like those that it was trained on."""
    origin, about = saved.origin, f"Probe {saved.name!r} was trained on"
    choice = TokenChoice.parse(options.tokens)
    if not origin.get("pool") and origin.get("tokens") not in ("mean", "max"):
        return
    if origin["tokens"] == "some":
        notify(
            f"{about} only some tokens of its prompts, chosen by {option('span')}, {option('skip_special')} or its "
            f"selection ({origin['selection']:.80}). Choose the same, or its scores will differ."
        )
    elif origin["tokens"] not in (None, str(choice)):
        notify(f"{about} a run with {option('tokens', origin['tokens'])}. Give that, or its scores will differ.")
    roles, chosen = origin.get("roles"), sorted(split_words(options.role or ()))
    # Rows of the template's own tokens show that no role was chosen.
    if roles and (roles != chosen if chosen else "template" not in roles):
        notify(f"{about} the tokens of {option('role', ','.join(roles))}. Give that, or its scores will differ.")
    if origin.get("pool") and origin["per"] not in (_PER_PROMPT, _PER_REPLY):
        notify(f"{about} examples per {', '.join(origin['per'])}. Here each prompt is pooled by itself.")
