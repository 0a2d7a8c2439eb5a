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

from actdb._util.arrays import NDArray
from actdb._util.errors import Error
from actdb.ingest.edits.donors import Donor, DonorRows, Lookup, drawn, paired
from actdb.ingest.edits.positions import Positions, StagedPrompts
from actdb.ingest.edits.syntax import Edit
from actdb.ingest.edits.targets import Target, taps_of, target_at
from actdb.ingest.models.anatomy import Anatomy, Tap
from actdb.ingest.options import split_words
from actdb.store.contents.vectors import load_vector
from actdb.store.files import content_id
from actdb.store.format.arrays import Array, value_arrays
from actdb.store.store import Store


@dataclass(frozen=True)
class ResolvedEdit:
    """One edit at one module. `value` replaces what is there, within the columns or the span of `basis`."""

    target: Target
    positions: Positions
    value: NDArray | Donor
    basis: NDArray | None
    adds: bool
    recipe: dict[str, Any]

    def sources(self, prompts: NDArray, pos: NDArray, lengths: NDArray) -> NDArray:
        """For each token: -1 if it is left alone, or else the row of its value."""
        rows = self.value.rows_for(prompts, pos) if isinstance(self.value, Donor) else np.zeros(len(pos), np.int64)
        if isinstance(self.value, Donor) and self.value.later is not None:
            rows = np.where(pos < lengths, rows, self.value.later[prompts])
        return np.where(self.positions.cover(prompts, pos, lengths), rows, -1)


@contextmanager
def naming_edit(edit: Edit) -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise Error(f"Edit {str(edit)!r:.200}: {error}") from None


class Resolver:
    """Turns edits into changes, for the prompts and the plan that are staged in a folder."""

    def __init__(self, store: Store, lookup: Lookup, folder: Path, anatomy: Anatomy, widths: dict[Tap, int]) -> None:
        self._store, self._lookup, self._prompts = store, lookup, StagedPrompts(folder)
        self._anatomy, self._widths = anatomy, widths
        # A sweep asks the same of each head.
        self._array, self._mean, self._donor = cache(self._find_array), cache(self._find_mean), cache(self._find_donor)

    def changes(self, edit: Edit) -> list[ResolvedEdit]:
        with naming_edit(edit):
            positions = self._prompts.positions(edit)
            return [self._change(edit, tap, positions) for tap in taps_of(edit, self._anatomy)]

    def _change(self, edit: Edit, tap: Tap, positions: Positions) -> ResolvedEdit:
        settings, width = edit.settings, self._widths[tap]
        target = target_at(edit, self._anatomy, tap, width)
        basis = _orthonormal(self._saved(settings["direction"], tap)[0]) if "direction" in settings else None
        chosen = DonorRows(settings.get("from", "base"), tap.site, tap.layer, settings.get("where"))
        value: NDArray | Donor = np.zeros(width)
        origin = None
        if edit.op == "steer":
            value = edit.number("scale", 1) * self._steering(edit, tap)
            origin = _digest(value)
        elif edit.op == "mean":
            value, origin = self._mean(chosen, width)
        elif edit.op != "zero":
            seed = int(edit.number("seed", 0, whole=True)) if edit.op == "resample" else None
            value, origin = self._donor(chosen, width, settings.get("pair", "prompt_id"), settings.get("align"), seed)
        if edit.op == "patch" and isinstance(value, Donor):
            positions = self._patched(edit, positions, value)
            if "after" in settings:
                if not re.fullmatch(r"-?\d{1,9}", settings["after"]):
                    raise Error(f"after cannot be {settings['after']!r}. Give a position of the donor, such as -1.")
                later = value.row_at(self._lookup.rows(chosen), int(settings["after"]))
                value, origin = replace(value, later=later), content_id([origin, _digest(later)])
        words = ["prompt"] * positions.prompt + ["after"] * positions.after
        recipe = {
            "op": edit.op,
            "site": tap.site,
            "layer": tap.layer,
            "columns": target.columns and _ranges(target.columns),
            # The saved weights, since rounding in their decomposition may differ between machines.
            "direction": None if basis is None else _digest(self._saved(settings["direction"], tap)[0]),
            "positions": [*positions.fixed, *words, *map(_digest, positions.numbers)],
            "values": origin,
        }
        return ResolvedEdit(target, positions, value, basis, edit.op == "steer", recipe)

    def _saved(self, name: str, tap: Tap) -> tuple[NDArray, bool]:
        saved = load_vector(self._store, name)
        if saved.weights.shape[1] != self._widths[tap]:
            raise Error(
                f"Vector {name!r} is {saved.weights.shape[1]} wide, and {tap.site} is {self._widths[tap]}. "
                "Name the site that it came from."
            )
        if not saved.weights.any():
            raise Error(f"Vector {name!r} is all zeros, so it has no direction. Save another.")
        return saved.weights, "settings" in saved.origin

    def _steering(self, edit: Edit, tap: Tap) -> NDArray:
        name = edit.settings["vector"]
        weights, is_probe = self._saved(name, tap)
        component = int(edit.number("component", 0, whole=True))
        if component >= len(weights) or (len(weights) > 1 and "component" not in edit.settings):
            raise Error(f"{name!r} has components 0-{len(weights) - 1}. Choose one: component=0")
        # The length of a probe's weights says only how strongly it was penalised.
        return np.asarray(weights[component] / (np.linalg.norm(weights[component]) or 1) ** is_probe)

    def _find_array(self, name: str, site: str, layer: int, width: int) -> Array:
        run = self._store.contents().run(name)
        arrays = [a for a in value_arrays(run, self._store.folder(run)) if (a.spec.site, a.spec.layer) == (site, layer)]
        if not arrays:
            raise Error(
                f"Run {name!r} did not keep {site} at layer {layer}. Ingest one with --sites {site}; then from=RUN"
            )
        if arrays[0].spec.width != width:
            raise Error(f"{site} is {arrays[0].spec.width} wide in run {name!r}, and {width} here. Use another run.")
        if len(self._store.committed_parts(run)) < run.layout.n_parts:
            raise Error(f"Run {name!r} is incomplete. Finish it first.")
        return arrays[0]

    def _find_mean(self, chosen: DonorRows, width: int) -> tuple[NDArray, str]:
        array = self._array(chosen.run, chosen.site, chosen.layer, width)
        # Named by its rows, since the last bits of a sum depend on the number of threads.
        rows = self._lookup.rows(chosen)["row"].to_numpy() if chosen.where else np.empty(0)
        return self._lookup.mean(chosen), content_id([array.run.recipe, _digest(rows)])

    def _find_donor(
        self, chosen: DonorRows, width: int, pair: str, align: str | None, seed: int | None
    ) -> tuple[Donor, str]:
        array = self._array(chosen.run, chosen.site, chosen.layer, width)
        rows = self._lookup.rows(chosen)
        if array.run.recipe.get("tokens") in ("mean", "max") or rows["pos_from_end"].null_count:
            raise Error(f"The rows of run {chosen.run!r} are not tokens of known prompts. Use another run, or mean.")
        if seed is None:
            if len(names := split_words(pair)) not in (1, 2):
                raise Error(f"pair cannot be {pair!r}. Give a column, or ours and theirs: pair=donor_id,prompt_id")
            ours = self._prompts.column(names[0], "Pair by one of")
            partners = paired(ours, self._lookup.keys(chosen, names[-1]), names, chosen.run)
            donor = Donor.of(array, rows, partners, self._prompts.lengths, align)
        else:
            partners = drawn(self._prompts.column("text", ""), self._lookup.keys(chosen, "text"), seed, chosen.run)
            donor = replace(Donor.of(array, rows, partners, self._prompts.lengths, align or "left"), nearest=True)
        return donor, content_id([array.run.recipe, _digest(donor.rows), _digest(donor.origins)])

    def _patched(self, edit: Edit, positions: Positions, donor: Donor) -> Positions:
        """Refuse a patch that would skip a named position, or a whole prompt."""
        if "after" in split_words(edit.settings.get("positions", "")) and "after" not in edit.settings:
            raise Error("A stored run has no rows for tokens after the prompt. Say which row they take: after=-1")
        if "after" in edit.settings and not positions.after:
            raise Error("Its positions end with the prompt, so `after` would do nothing. Add after to them.")
        prompts, run = np.arange(len(self._prompts.lengths)), donor.array.run.name
        for numbers in (*positions.numbers, *(position % self._prompts.lengths for position in positions.fixed)):
            for i in np.flatnonzero((numbers >= 0) & (donor.rows_for(prompts, numbers) < 0)):
                raise Error(f"Run {run!r} has no row for position {numbers[i]} of prompt {i}. Keep all its tokens.")
        for i in np.flatnonzero(donor.n_matched(self._prompts.lengths) == 0) if positions.prompt else ():
            raise Error(f"No row of run {run!r} lines up with prompt {i}. Try the other align, or keep all its tokens.")
        return replace(positions, after="after" in edit.settings)


def _orthonormal(weights: NDArray) -> NDArray:
    _, sizes, basis = np.linalg.svd(weights, full_matrices=False)
    # A multiclass probe's weights sum to zero, up to float32 rounding.
    return np.asarray(basis[sizes > 1e-5 * sizes[0]])


def _digest(values: NDArray) -> str:
    return xxhash.xxh3_128_hexdigest(values.tobytes())


def _ranges(columns: tuple[int, ...]) -> str:
    runs = np.split(columns, np.flatnonzero(np.diff(columns) > 1) + 1)
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
