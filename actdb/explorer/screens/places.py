"""The run, site and layer that an address names."""

from collections.abc import Callable
from dataclasses import dataclass

from actdb._util.errors import Error, notify
from actdb.explorer.address import Address, href
from actdb.explorer.layout import Field, Link
from actdb.query.holdings import in_order
from actdb.query.sql.quoting import literal
from actdb.query.sql.snapshot import Snapshot
from actdb.store.format.arrays import unkept_specs
from actdb.store.format.records import ArraySpec, Run

NO_RUNS = "This store has no runs yet. Make one with: actdb ingest STORE PROMPTS --model MODEL"
NO_VECTORS = "No run kept vectors. Ingest with --sites resid_post."


def choose_run(
    snapshot: Snapshot, address: Address, suits: Callable[[Run], object] = lambda run: True
) -> tuple[Run | None, Field]:
    """Unless the address names one: `base`, or else the first that suits."""
    runs = sorted(in_order(filter(suits, snapshot.runs)), key=lambda run: (run.name != "base", not run.arrays))
    name = address.text("run", runs[0].name if runs else "")
    names = [*(run.name for run in in_order(runs)), name]
    return snapshot.contents.run(name) if name else None, Field("run", "Run", name, {one: one for one in names})


def same_tokens(snapshot: Snapshot, run: Run) -> list[Run]:
    """The other runs of these tokens, without sweeps."""
    plans = snapshot.contents.plans
    same = [one for one in snapshot.runs if plans[one.plan].token_ids == plans[run.plan].token_ids]
    return in_order(one for one in same if one != run and not one.sweep)


def place_name(site: object, layer: object) -> str:
    """As an address has it, in `at`."""
    return f"{site} {layer}"


def specs_of(snapshot: Snapshot, run: Run) -> dict[str, ArraySpec]:
    """By a name such as `resid_post 3`. With those of which the run kept only features or attention."""
    specs = sorted((*unkept_specs(run), *run.arrays), key=lambda spec: (spec.site, spec.layer))
    return {place_name(spec.site, spec.layer): spec for spec in specs}


@dataclass(frozen=True)
class Place:
    run: Run
    specs: dict[str, ArraySpec]
    name: str  # empty if the run has none

    @classmethod
    def of(cls, snapshot: Snapshot, run: Run, wanted: str) -> "Place":
        """By default, the middle of the residual stream."""
        specs = specs_of(snapshot, run)
        if wanted in specs or not specs:
            return cls(run, specs, wanted if specs else "")
        kept = [name for name, spec in specs.items() if spec in run.arrays] or list(specs)
        names = [name for name in kept if specs[name].site == "resid_post"] or kept
        name = names[len(names) // 2]
        if wanted:
            notify(f"Run {run.name!r} has no {wanted}, so this is {name}.")
        return cls(run, specs, name)

    @property
    def spec(self) -> ArraySpec | None:
        return self.specs.get(self.name)

    @property
    def condition(self) -> str:
        """On the view `activations`."""
        if self.spec not in self.run.arrays:
            there = f" at {self.name}" if self.run.arrays else ""
            raise Error(f"Run {self.run.name!r} kept no vectors{there}. To keep some, ingest with --sites resid_post.")
        return self.selection

    @property
    def selection(self) -> str:
        """The same for a selection, which also reaches rows of which only features were kept."""
        assert self.spec
        return f"run = {literal(self.run.name)} AND site = {literal(self.spec.site)} AND layer = {self.spec.layer}"

    @property
    def fields(self) -> list[Field]:
        options = {name: name for name in self.specs} | {"": "whichever fits"}
        return [Field("at", "Site and layer", self.name, options)] if self.specs else []

    def layer_links(self, address: Address) -> list[Link]:
        names = [name for name, spec in self.specs.items() if self.spec and spec.site == self.spec.site]
        if len(names) < 2:
            return []
        keys = {names.index(self.name) - 1: "[", names.index(self.name) + 1: "]"}
        return [
            Link(self.specs[name].layer, address.with_(at=name), keys.get(i, ""), name == self.name)
            for i, name in enumerate(names)
        ]

    def prompt_href(self, prompt_id: int, pos: int | None = None, **others: object) -> str:
        return href("prompt", run=self.run.name, at=self.name, id=prompt_id, pos=pos, **others)
