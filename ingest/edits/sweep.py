"""The edits that a sweep tries, one at a time. `engines/hf/forward/replay.py` skips the layers below each."""

import re
from dataclasses import dataclass, replace
from typing import Any

from actdb._util.arrays import NDArray
from actdb._util.errors import Error, listing
from actdb._util.spelling import option
from actdb.ingest.edits.syntax import Edit
from actdb.ingest.edits.targets import HEAD_SITES, Target, taps_of, target_at
from actdb.ingest.models.anatomy import HEAD_INPUTS, Anatomy
from actdb.ingest.options import MOST_EDITS, SweepOptions
from actdb.ingest.parsing import as_list, parse_indices, split_words
from actdb.store.format.records import SweptEdit

_PLACE_KEYS = {"heads", "neurons", "layers", "dictionary"}


@dataclass(frozen=True)
class Trial:
    """One edit of a sweep, and where it lies in the sweep's grid."""

    edit: Edit
    place: SweptEdit  # which has yet to get its name and its group

    @classmethod
    def at(cls, edit: Edit, **place: Any) -> "Trial":
        return cls(edit, SweptEdit("", **place))

    def of_unit(self, number: int) -> "Trial":
        """One of the heads, neurons or features that it stands for, if it stands for many."""
        unit, layer = self.place.unit, self.place.layer
        if not unit:
            return self
        edit = self.edit.at(**{f"{unit}s": number if unit == "feature" else f"{layer}.{number}"})
        return Trial.at(edit, layer=layer, **{unit: number})


def with_features(text: Any, options: SweepOptions) -> Any:
    """The swept edit, so that it is whole even if it leaves its features to the sweep."""
    if options.over != "features" or not isinstance(text, str):
        return text
    if "dictionary" not in text:
        example = option("edit", "zero:dictionary=NAME")
        raise Error(f"A sweep over features needs their dictionary in its edit, such as: {example}")
    return text if re.search(r":\s*features\s*=", text) else f"{text}:features=all"


def trials(edit: Edit, options: SweepOptions, anatomy: Anatomy, lengths: NDArray) -> list[Trial]:
    """The edit at each place of the sweep. `lengths` are the prompts', in tokens."""
    if options.scale_values:
        return _scale_trials(edit, options, anatomy)
    if options.over == "features":
        return _feature_trials(edit, options)
    _check_has_no_place(edit, options)
    if options.heads:
        sets = (",".join(map(str, as_list(heads))) for heads in as_list(options.heads))
        return [Trial.at(edit.at(heads=heads)) for heads in dict.fromkeys(sets)]
    layers = parse_indices(options.layers, anatomy.n_layers)
    if options.over == "layers":
        return [Trial.at(edit.at(layers=layer), layer=layer) for layer in layers]
    if options.over == "positions":
        places = _swept_positions(edit, lengths)
        _check_count(len(layers) * len(places), "add positions=-20--1 to the edit")
        return [
            Trial.at(edit.at(layers=layer, positions=word), layer=layer, **place)
            for layer in layers
            for word, place in places.items()
        ]
    if options.over == "heads":
        whole = _layers_of_heads(edit, options, anatomy, layers)
    else:
        whole = _layers_of_neurons(edit, anatomy, layers)
    if options.is_estimated:
        return whole
    _check_count(sum(trial.place.n_units or 1 for trial in whole), f"estimate them with {option('method', 'gradient')}")
    return [trial.of_unit(number) for trial in whole for number in range(trial.place.n_units or 1)]


def receivers(options: SweepOptions, anatomy: Anatomy) -> tuple[Target, ...] | None:
    """Where a sweep's paths end. There are none for the logits, and it is None if the sweep follows no path."""
    if options.to is None:
        return None
    site, _, heads = map(str.strip, str(options.to).partition(":"))
    if (site, heads) == ("logits", ""):
        return ()
    if site not in HEAD_INPUTS or not heads:
        raise Error(
            f"to cannot be {options.to!r:.60}. Give logits, or one of {listing(HEAD_INPUTS)} with its heads, as in "
            "attn_q:9.6,9.9."
        )
    edit = Edit("patch", {"site": site, "heads": heads})
    return tuple(target_at(edit, anatomy, tap, tap.width or 0) for tap in taps_of(edit, anatomy))


def _layers_of_heads(edit: Edit, options: SweepOptions, anatomy: Anatomy, layers: list[int]) -> list[Trial]:
    if options.layers is None:
        layers = anatomy.attention_layers
    if not anatomy.n_heads or not layers:
        raise Error(f"This model has no attention heads. Add: {option('over', 'layers')}")
    if ends := receivers(options, anatomy):
        layers = [layer for layer in layers if layer < ends[-1].tap.layer]
        if not layers:
            raise Error(f"No head that is swept comes before {options.to}. Name later heads in {option('to')}.")
    site = edit.settings.get("site", "attn_heads")
    counts = {layer: (anatomy.tap(site, layer).width or 0) // anatomy.head_size(layer) for layer in layers}
    return [Trial.at(edit.at(heads=f"{layer}.all"), layer=layer, unit="head", n_units=n) for layer, n in counts.items()]


def _layers_of_neurons(edit: Edit, anatomy: Anatomy, layers: list[int]) -> list[Trial]:
    counts = {layer: anatomy.tap("mlp_hidden", layer).width for layer in layers}
    if not all(counts.values()):
        raise Error(f"The neurons of this model cannot be counted. Add: {option('over', 'layers')}")
    return [
        Trial.at(edit.at(neurons=f"{layer}.all"), layer=layer, unit="neuron", n_units=n) for layer, n in counts.items()
    ]


def _feature_trials(edit: Edit, options: SweepOptions) -> list[Trial]:
    if not edit.dictionary or not edit.dictionary.encoder.saved:
        raise Error(f"Edit {str(edit)!r} names no dictionary, so it has no features to sweep. Add: dictionary=NAME")
    if options.layers is not None:
        raise Error(f"A dictionary has its own layer. Leave out the sweep's {option('layers')}.")
    n_features = edit.dictionary.encoder.saved.n_features
    chosen = parse_indices(edit.settings["features"], n_features, "feature")
    # The features come last, where the views put each one's number.
    others = {key: value for key, value in edit.settings.items() if key != "features"}
    every = replace(edit, settings=others | {"features": "all"})
    whole = Trial.at(every, layer=edit.dictionary.tap.layer, unit="feature", n_units=n_features)
    if options.is_estimated and len(chosen) == n_features:
        return [whole]
    _check_count(len(chosen), f"estimate them all with {option('method', 'gradient')}")
    return [whole.of_unit(number) for number in chosen]


def _check_count(n_edits: int, remedy: str) -> None:
    if n_edits > MOST_EDITS:
        raise Error(f"That is over {MOST_EDITS:,} edits. Use {option('layers')} to sweep fewer, or {remedy}.")


def _scale_trials(edit: Edit, options: SweepOptions, anatomy: Anatomy) -> list[Trial]:
    """Each scale at the edit's own place, or if it has none, at each layer."""
    if edit.op != "steer" or "scale" in edit.settings:
        example = option("edit", "steer:vector=NAME:layers=3")
        raise Error(f"A sweep over scales needs a steering edit that has none, not {str(edit)!r}. Give: {example}")
    scales = options.scale_values
    if _PLACE_KEYS & edit.settings.keys():
        if options.layers is not None:
            raise Error(f"Edit {str(edit)!r} has its place. Leave out that, or the sweep's {option('layers')}.")
        return [Trial.at(edit.at(scale=f"{scale:.12g}"), scale=scale) for scale in scales]
    layers = parse_indices(options.layers, anatomy.n_layers)
    return [
        Trial.at(edit.at(layers=n, scale=f"{scale:.12g}"), layer=n, scale=scale) for n in layers for scale in scales
    ]


def _check_has_no_place(edit: Edit, options: SweepOptions) -> None:
    if edit.dictionary:
        raise Error(
            f"Edit {str(edit)!r} has its dictionary's place, so it can be swept only over {option('scales')}, or with "
            f"{option('over', 'features')}."
        )
    places = _PLACE_KEYS & edit.settings.keys()
    if places:
        raise Error(
            f"The sweep gives edit {str(edit)!r} its place. Leave out {min(places)}; the sweep's own "
            f"{option('layers')} narrows it."
        )
    site = edit.settings.get("site")
    if options.to is not None and site in HEAD_INPUTS:
        raise Error(f"A path starts at a head's output, not at {site}. Leave the site out of the edit.")
    others = {"site", "dims", "direction"} & edit.settings.keys()
    if options.over == "heads" and site in HEAD_SITES:
        others.remove("site")
    if options.over in ("heads", "neurons") and others:
        raise Error(
            f"Edit {str(edit)!r} has a {min(others)}, which {options.over} do not. Add: {option('over', 'layers')}"
        )


def _swept_positions(edit: Edit, lengths: NDArray) -> dict[object, dict[str, Any]]:
    """Each one as an edit has it, with its place in the grid."""
    if "positions" not in edit.settings:
        # Prompts of different lengths line up at their ends, since that is where the answer is read.
        positions = range(lengths[0]) if lengths.min() == lengths.max() else range(-lengths.min(), 0)
        return {pos: {"pos": pos} for pos in positions}
    numbers, columns = edit.positions()
    if words := {"prompt", "after"}.intersection(columns):
        raise Error(
            f"A sweep over positions takes numbers and columns, not {min(words)!r}. Write them as positions=0-9, or "
            "positions=subject,-1."
        )
    if not columns:
        return {pos: {"pos": pos} for pos in numbers}
    places: dict[object, dict[str, Any]] = {}
    for word in split_words(edit.settings["positions"]):  # in the order that they were given
        numbers, columns = edit.at(positions=word).positions()
        places |= {pos: {"pos": pos, "position": str(pos)} for pos in numbers}
        places |= {name: {"position": name} for name in columns}
    return places
