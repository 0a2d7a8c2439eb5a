"""Edits as plain values: each one's module, columns, tokens and replacement, checked before any model runs."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from actdb._util.arrays import NDArray, as_ranges
from actdb._util.errors import Error
from actdb._util.spelling import option
from actdb.ingest.dictionaries import PlacedEncoder
from actdb.ingest.edits.donors import Donor, DonorRows, Lookup, partners_by_column, random_partners
from actdb.ingest.edits.features import FeatureEdit, mean_features
from actdb.ingest.edits.positions import Positions, StagedPrompts
from actdb.ingest.edits.syntax import Edit
from actdb.ingest.edits.targets import Target, taps_of, target_at
from actdb.ingest.models.anatomy import Anatomy, Tap
from actdb.ingest.parsing import split_words
from actdb.readouts.encoder import Encoder
from actdb.readouts.readout import check_is_linear
from actdb.store.contents.vectors import load_vector
from actdb.store.format.arrays import Array, value_arrays
from actdb.store.local import content_id
from actdb.store.store import Store

# A direction whose singular value is below this share of the largest is only float32 rounding.
_RANK_TOLERANCE = 1e-5


@dataclass(frozen=True)
class Replied:
    """The prompts that a sampled run's replies follow. Its edits are meant for those, as they were in the drawing."""

    n_replies: int  # in all, and equally many for each prompt
    lengths: NDArray  # of the prompts


@dataclass(frozen=True)
class ResolvedEdit:
    """One edit at one tap. `value` replaces what is there, within the target's columns or the span of `basis`."""

    target: Target
    positions: Positions
    value: NDArray | Donor  # one vector for all tokens, or a row for each
    basis: NDArray | None  # [directions, width], orthonormal
    adds: bool  # whether `value` is added instead, as in steering
    recipe: dict[str, Any]
    replied: Replied | None = None
    features: FeatureEdit | None = None  # if it is this that says what is written, and not `value`

    def sources(self, prompts: NDArray, pos: NDArray, lengths: NDArray) -> NDArray:
        """For each token: -1 if it is left alone, or else its donor's row, which is 0 where there is one vector."""
        if self.replied:
            prompts = prompts // (self.replied.n_replies // len(self.replied.lengths))
            lengths = self.replied.lengths[prompts]
        if isinstance(self.value, Donor):
            rows = self.value.rows_for(prompts, pos)
            if self.value.rows_after is not None:
                rows = np.where(pos < lengths, rows, self.value.rows_after[prompts])
        else:
            rows = np.zeros(len(pos), np.int64)
        return np.where(self.positions.cover(prompts, pos, lengths), rows, -1)


@contextmanager
def naming_edit(edit: Edit) -> Iterator[None]:
    """Put the edit's text before the message of any `Error`."""
    try:
        yield
    except Error as error:
        raise Error(f"Edit {str(edit)!r:.200}: {error}") from None


class Resolver:
    """Turns edits into `ResolvedEdit`s, for the draft in a folder."""

    def __init__(self, store: Store, lookup: Lookup, folder: Path, anatomy: Anatomy, widths: dict[Tap, int]) -> None:
        self._store = store
        self._lookup = lookup
        self._prompts = StagedPrompts(folder)
        self._anatomy = anatomy
        self._widths = widths
        # These are cached, since a sweep needs the same mean or donor for each head of a layer.
        self._array = cache(self._find_array)
        self._mean = cache(self._find_mean)
        self._donor = cache(self._find_donor)

    def resolve(self, edit: Edit) -> list[ResolvedEdit]:
        with naming_edit(edit):
            positions = self._prompts.positions(edit)
            if edit.dictionary:
                return [self._resolve_features(edit, edit.dictionary, positions)]
            return [self._resolve(edit, tap, positions) for tap in taps_of(edit, self._anatomy)]

    def _resolve_features(self, edit: Edit, placed: PlacedEncoder, positions: Positions) -> ResolvedEdit:
        placed.feature_set(self._widths)  # refuses rows of another width
        if (
            placed.tap != placed.output
            and (width := placed.encoder.directions().shape[1]) != self._widths[placed.output]
        ):
            raise Error(f"The dictionary gives rows {width:,} wide, which {placed.output.site} is not.")
        change, value_id = FeatureEdit.of(edit), None
        value: NDArray | Donor = np.zeros(1)
        if edit.op == "mean":
            value, value_id = self._mean(_donor_rows(edit, placed.tap), self._widths[placed.tap], placed.encoder)
        elif edit.op in ("patch", "resample"):
            positions, value, value_id = self._written(edit, placed.tap, positions)
        recipe = {
            "op": edit.op,
            "site": placed.output.site,
            "layer": placed.output.layer,
            "dictionary": placed.recipe[1:],
            "features": as_ranges(change.features) if change.features else None,
            "amount": float(change.amount),
            "positions": _positions_recipe(positions),
            **({"values": value_id} if value_id else {}),
        }
        return ResolvedEdit(Target(placed.output), positions, value, None, False, recipe, features=change)

    def _resolve(self, edit: Edit, tap: Tap, positions: Positions) -> ResolvedEdit:
        settings = edit.settings
        width = self._widths[tap]
        target = target_at(edit, self._anatomy, tap, width)
        direction = _saved(self._store, settings["direction"], tap, width)[0] if "direction" in settings else None
        positions, value, value_id = self._written(edit, tap, positions)
        recipe = {
            "op": edit.op,
            "site": tap.site,
            "layer": tap.layer,
            "columns": as_ranges(target.columns) if target.columns else target.columns,
            # The saved weights are hashed, and not the basis, whose rounding may differ between machines.
            "direction": None if direction is None else _digest(direction),
            "positions": _positions_recipe(positions),
            "values": value_id,
        }
        basis = None if direction is None else _orthonormal(direction)
        return ResolvedEdit(target, positions, value, basis, adds=edit.op == "steer", recipe=recipe)

    def _written(self, edit: Edit, tap: Tap, positions: Positions) -> tuple[Positions, NDArray | Donor, str | None]:
        """The tokens that the edit covers, and what `_value` gives."""
        chosen, after = _donor_rows(edit, tap), edit.settings.get("after")
        value, value_id = self._value(edit, tap, chosen)
        if edit.op == "patch" and isinstance(value, Donor):
            positions = self._patched(edit, positions, value)
            if after:
                if not re.fullmatch(r"-?\d{1,9}", after):
                    raise Error(f"after cannot be {after!r}. Give a position of the donor, such as -1.")
                rows_after = value.row_at(self._lookup.rows(chosen), int(after))
                value = replace(value, rows_after=rows_after)
                value_id = content_id([value_id, _digest(rows_after)])
        return positions, value, value_id

    def _value(self, edit: Edit, tap: Tap, chosen: DonorRows) -> tuple[NDArray | Donor, str | None]:
        """What the edit writes, and an id of its content for the recipe."""
        width = self._widths[tap]
        if edit.op == "zero":
            return np.zeros(width), None
        if edit.op == "steer":
            vector = edit.number("scale", 1) * _steering(self._store, edit, tap, width)
            return vector, _digest(vector)
        if edit.op == "mean":
            return self._mean(chosen, width)
        seed = int(edit.number("seed", 0, whole=True)) if edit.op == "resample" else None
        return self._donor(chosen, width, edit.settings.get("pair", "prompt_id"), edit.settings.get("align"), seed)

    def _find_array(self, name: str, site: str, layer: int, width: int) -> Array:
        run = self._store.contents().run(name)
        arrays = [a for a in value_arrays(run, self._store.folder(run)) if (a.spec.site, a.spec.layer) == (site, layer)]
        if not arrays:
            raise Error(
                f"Run {name!r} did not keep {site} at layer {layer}. Ingest one with {option('sites', site)}, and "
                "name it in the edit: from=RUN"
            )
        if arrays[0].spec.width != width:
            raise Error(f"{site} is {arrays[0].spec.width} wide in run {name!r}, and {width} here. Use another run.")
        if len(self._store.committed_parts(run)) < run.layout.n_parts:
            raise Error(f"Run {name!r} is incomplete. Finish it first.")
        return arrays[0]

    def _find_mean(self, chosen: DonorRows, width: int, encoder: Encoder | None = None) -> tuple[NDArray, str]:
        """Of the rows, or with an encoder of their features."""
        array = self._array(chosen.run, chosen.site, chosen.layer, width)
        # The recipe names a mean by its rows, since the last bits of a sum depend on the number of threads.
        rows = self._lookup.rows(chosen)["row"].to_numpy() if chosen.where else np.empty(0)
        mean = mean_features(encoder, self._lookup.vectors(chosen)) if encoder else self._lookup.mean(chosen)
        return mean, content_id([array.run.recipe, _digest(rows)])

    def _find_donor(
        self, chosen: DonorRows, width: int, pair: str, align: str | None, seed: int | None
    ) -> tuple[Donor, str]:
        """With a `seed`, partners are drawn at random. Without, they are matched by the columns in `pair`."""
        array = self._array(chosen.run, chosen.site, chosen.layer, width)
        rows = self._lookup.rows(chosen)
        if array.run.recipe.get("tokens") in ("mean", "max") or rows["pos_from_end"].null_count:
            raise Error(f"The rows of run {chosen.run!r} are not tokens of known prompts. Use another run, or mean.")
        if seed is None:
            names = split_words(pair)
            if len(names) not in (1, 2):
                raise Error(f"pair cannot be {pair!r}. Give a column, or ours and theirs: pair=donor_id,prompt_id")
            ours = self._prompts.column(names[0], "Pair by one of")
            partners = partners_by_column(ours, self._lookup.keys(chosen, names[-1]), names, chosen.run)
            donor = Donor.of(array, rows, partners, self._prompts.lengths, align)
        else:
            ours = self._prompts.column("text", remedy="")
            partners = random_partners(ours, self._lookup.keys(chosen, "text"), seed, chosen.run)
            donor = replace(Donor.of(array, rows, partners, self._prompts.lengths, align or "left"), nearest=True)
        return donor, content_id([array.run.recipe, _digest(donor.rows), _digest(donor.origins)])

    def _patched(self, edit: Edit, positions: Positions, donor: Donor) -> Positions:
        """The positions that a patch covers. One that would skip a named position, or a whole prompt, is refused."""
        if "after" in split_words(edit.settings.get("positions", "")) and "after" not in edit.settings:
            raise Error("A stored run has no rows for tokens after the prompt. Say which row they take: after=-1")
        if "after" in edit.settings and not positions.after:
            raise Error("Its positions end with the prompt, so `after` would do nothing. Add after to them.")
        lengths = self._prompts.lengths
        prompts = np.arange(len(lengths))
        run = donor.array.run.name
        for numbers in (*positions.from_columns, *(position % lengths for position in positions.fixed)):
            missing = (numbers >= 0) & (donor.rows_for(prompts, numbers) < 0)
            if missing.any():
                i = missing.argmax()
                raise Error(f"Run {run!r} has no row for position {numbers[i]} of prompt {i}. Keep all its tokens.")
        if positions.prompt:
            n_matched = donor.n_matched(lengths)
            if not n_matched.all():
                raise Error(
                    f"No row of run {run!r} lines up with prompt {n_matched.argmin()}. "
                    "Try the other align, or keep all its tokens."
                )
        return replace(positions, after="after" in edit.settings)


def _donor_rows(edit: Edit, tap: Tap) -> DonorRows:
    return DonorRows(edit.settings.get("from", "base"), tap.site, tap.layer, edit.settings.get("where"))


def check_vectors(store: Store, edit: Edit, widths: dict[Tap, int]) -> None:
    """As far as can be told without the edit's donors. `widths` may lack some of its taps."""
    for key in edit.settings.keys() & {"vector", "direction"}:
        load_vector(store, edit.settings[key])
    for tap, width in widths.items():
        if "direction" in edit.settings:
            _saved(store, edit.settings["direction"], tap, width)
        if "vector" in edit.settings:
            _steering(store, edit, tap, width)


def _saved(store: Store, name: str, tap: Tap, width: int) -> tuple[NDArray, bool]:
    """A saved vector's weights as [components, width], and whether it is a probe."""
    saved = load_vector(store, name)
    check_is_linear(saved)
    if saved.weights.shape[1] != width:
        raise Error(
            f"Vector {name!r} is {saved.weights.shape[1]} wide, and {tap.site} is {width}. "
            "Name the site that it came from."
        )
    if not saved.weights.any():
        raise Error(f"Vector {name!r} is all zeros, so it has no direction. Save another.")
    return saved.weights, "settings" in saved.origin


def _steering(store: Store, edit: Edit, tap: Tap, width: int) -> NDArray:
    name = edit.settings["vector"]
    weights, is_probe = _saved(store, name, tap, width)
    component = int(edit.number("component", 0, whole=True))
    if component >= len(weights) or (len(weights) > 1 and "component" not in edit.settings):
        raise Error(f"{name!r} has components 0-{len(weights) - 1}. Choose one: component=0")
    vector: NDArray = weights[component]
    if not is_probe:
        return vector
    # A probe gives only a direction. The length of its weights says how strongly it was penalised.
    return np.asarray(vector / (np.linalg.norm(vector) or 1))


def _positions_recipe(positions: Positions) -> list[int | str]:
    recipe: list[int | str] = list(positions.fixed)
    if positions.prompt:
        recipe.append("prompt")
    if positions.after:
        recipe.append("after")
    recipe += map(_digest, positions.from_columns)
    return recipe


def _orthonormal(weights: NDArray) -> NDArray:
    """A basis of the rows' span. A multiclass probe's rows sum to zero, so they span one direction fewer."""
    _, singular_values, basis = np.linalg.svd(weights, full_matrices=False)
    return np.asarray(basis[singular_values > _RANK_TOLERANCE * singular_values[0]])


def _digest(values: NDArray) -> str:
    return xxhash.xxh3_128_hexdigest(values.tobytes())
