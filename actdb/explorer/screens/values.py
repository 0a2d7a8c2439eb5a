"""What tokens can be coloured by, and the SQL for each. An address has the kind in `by`, as KIND or KIND:NAME."""

from dataclasses import dataclass

from actdb._util.errors import Error, collecting_notices
from actdb.explorer.address import Address
from actdb.explorer.layout import Field
from actdb.explorer.reader import Reader, tidy
from actdb.explorer.screens.places import Place, place_name, specs_of
from actdb.query import holdings
from actdb.query.sql.quoting import identifier, literal
from actdb.query.sql.snapshot import Snapshot
from actdb.query.sql.sweep_views import is_baseline
from actdb.readouts.readout import Readout
from actdb.store.contents.dictionaries import NEURONS, load_dictionary
from actdb.store.contents.features import stored_sets
from actdb.store.contents.vectors import load_vector
from actdb.store.format.records import FeatureSet, Run

NO_FEATURES = "To keep some, ingest with --encode DICTIONARY, or run: actdb encode STORE DICTIONARY"
NO_ATTENTION = "To keep it, ingest with --attention 8."


def unit_options(snapshot: Snapshot) -> dict[str, str]:
    """The neuron, and all that is saved."""
    with collecting_notices():  # the first screen says what is damaged
        vectors, probes = holdings.vectors_and_probes(snapshot)
        dictionaries = holdings.dictionaries(snapshot)["name"].to_pylist()
    dictionaries += [one.about.dictionary for run in snapshot.runs for one in stored_sets(snapshot.contents, run)]
    options = {f"feature:{name}": f"a feature of {name}" for name in dictionaries}
    options |= {f"vector:{name}": f"the vector {name}" for name in vectors["name"].to_pylist()}
    options |= {f"probe:{name}": f"the probe {name}" for name in probes["name"].to_pylist()}
    return options | {"neuron": "a neuron"}


def feature_sets(snapshot: Snapshot, run: Run) -> list[FeatureSet]:
    return [one.about for one in stored_sets(snapshot.contents, run)]


@dataclass(frozen=True)
class Value:
    by: str
    address: Address

    @property
    def kind(self) -> str:
        return self.by.partition(":")[0]

    @property
    def name(self) -> str:
        return self.by.partition(":")[2]

    @property
    def number(self) -> int:
        return self.address.number("n")

    def fields(self, label: str, options: dict[str, str]) -> list[Field]:
        numbered = "neuron feature vector probe attention"
        return [
            Field("by", label, self.by, options | {self.by: options.get(self.by, self.by)}),
            Field("n", "Number", self.address.text("n", "0"), kind="number", only_with=numbered),
        ]

    def sets_in(self, snapshot: Snapshot, run: Run) -> list[FeatureSet]:
        """Those of its dictionary that a run has stored."""
        return [one for one in feature_sets(snapshot, run) if one.dictionary == self.name]

    def place(self, snapshot: Snapshot, run: Run) -> Place:
        """Unless the address names one: where the dictionary or the probe was trained, if the run has that."""
        specs, own = specs_of(snapshot, run), []
        if self.kind == "feature":
            own = [place_name(one.site, one.layer) for one in self.sets_in(snapshot, run)]
            if not own and not self.name.startswith(f"{NEURONS}:"):
                saved = load_dictionary(snapshot.store, self.name)
                own = [name for name, spec in specs.items() if saved.lies_at(spec.site, spec.layer)]
        elif self.kind == "probe":
            origin = load_vector(snapshot.store, self.name).origin
            own = [place_name(origin.get("site"), origin.get("layer"))]
        return Place.of(snapshot, run, self.address.text("at", next((name for name in own if name in specs), "")))

    def expression(self, reader: Reader) -> str:
        """On the view `activations`. A saved vector or probe with several outputs is read by one, at `number`."""
        if self.kind in ("vector", "probe"):
            saved, name = load_vector(reader.store, self.name), literal(self.name)
            n_outputs = Readout.of(saved).n_scores
            if n_outputs == 1:
                return f"{'dot' if self.kind == 'vector' else 'decision'}(act, {name})"
            return f"project(act, {name})[{self.address.number('n', most=n_outputs - 1) + 1}]"
        if self.kind == "sql":
            return reader.checked(self.address.text("sql", "norm(act)"))
        if self.kind not in ("norm", "neuron"):
            raise Error(f"There is no value {self.by!r}. Choose one from the list.")
        return "norm(act)" if self.kind == "norm" else f"dim(act, {self.number})"

    def caption(self, reader: Reader, place: Place) -> str:
        """Where the values come from, which need not be the place that is chosen."""
        if self.kind == "feature":
            about = self._feature_set(reader.snapshot, place)
            return f"feature {self.number} of {self.name}, at {about.site} {about.layer}"
        if self.kind == "attention" and place.spec:
            query = f"token {self.address.text('pos')}" if self.address.text("pos") else "the last kept token"
            return f"head {place.spec.layer}.{self.number}, from {query}"
        if self.kind == "probe" and (classes := load_vector(reader.store, self.name).origin.get("classes")):
            own = classes[1 if len(classes) == 2 else self.address.number("n", most=len(classes) - 1)]
            return f"the score for {own}, at {place.name}"
        return "" if self.kind in ("loss", "entropy", "column") else place.name

    def pool(self, snapshot: Snapshot) -> str | None:
        return load_vector(snapshot.store, self.name).origin.get("pool") if self.kind == "probe" else None

    def of_prompt(self, reader: Reader, place: Place, prompt: int, other: Place | None) -> str:
        """A query for `pos` and `value`. A pooled row's value is that of all tokens from `pos_start` on."""
        run = place.run
        own = f"run = {literal(run.name)} AND prompt_id = {prompt}"
        if self.kind in ("loss", "entropy"):
            if "predictions" not in run.tables:
                raise Error(f"Run {run.name!r} kept no predictions. To keep them, ingest with --predictions.")
            own += f" AND {is_baseline(run)}" if run.sweep else ""
            return (
                f"SELECT pos, {'-logprob' if self.kind == 'loss' else 'entropy'} AS value FROM predictions WHERE {own}"
            )
        if self.kind == "column":
            return f"SELECT pos, {identifier(self.name)} AS value FROM tokens WHERE {own}"
        if self.kind == "feature":
            about = self._feature_set(reader.snapshot, place)
            own += f" AND dictionary = {literal(self.name)} AND site = {literal(about.site)} AND layer = {about.layer}"
            number = self.address.number("n", most=about.n_features - 1)
            return f"SELECT pos, value FROM features WHERE {own} AND feature = {number}"
        if self.kind == "attention":
            own = attention_condition(place, prompt)
            assert run.attention
            own += f" AND head = {self.address.number('n', most=run.attention.n_heads - 1)}"
            chosen = self.address.number_if_any("pos")
            pos = f"(SELECT max(pos) FROM attention WHERE {own})" if chosen is None else chosen
            return f"SELECT key_pos AS pos, weight AS value FROM attention WHERE {own} AND pos = {pos}"
        rows = f"activations WHERE {place.condition} AND prompt_id = {prompt}"
        if self.kind != "moved":
            return f"SELECT pos_start, pos, {self.expression(reader)} AS value FROM {rows}"
        plans = reader.snapshot.contents.plans
        if not other or plans[run.plan].token_ids != plans[other.run.plan].token_ids:
            raise Error("A distance needs a second run of the same tokens. Choose one under Beside.")
        return tidy(f"""
            SELECT pos_start, pos, distance(a.act, b.act) / norm(a.act) AS value FROM (FROM {rows}) a
            JOIN (FROM activations WHERE {other.condition} AND prompt_id = {prompt}) b USING (pos_start, pos)""")

    def _feature_set(self, snapshot: Snapshot, place: Place) -> FeatureSet:
        """The one at this place, or else the dictionary's only one."""
        sets = self.sets_in(snapshot, place.run)
        here = [one for one in sets if place_name(one.site, one.layer) == place.name] or sets
        if len(here) != 1:
            there = f" at {place.name}" if sets else ""
            raise Error(f"Run {place.run.name!r} has no features of {self.name!r}{there}. {NO_FEATURES}")
        return here[0]


def attention_condition(place: Place, prompt: int) -> str:
    run, layer = place.run, place.spec and place.spec.layer
    if not run.attention or layer not in run.attention.layers:
        raise Error(
            f"Run {run.name!r} kept no attention{f' in layer {layer}' if run.attention else ''}. {NO_ATTENTION}"
        )
    return f"run = {literal(run.name)} AND layer = {layer} AND prompt_id = {prompt}"
