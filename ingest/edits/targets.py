"""Where in a model an edit lands."""

from collections import defaultdict
from dataclasses import dataclass

from actdb._util.errors import Error
from actdb.ingest.edits.syntax import Edit
from actdb.ingest.models.anatomy import Anatomy, Tap
from actdb.ingest.parsing import parse_indices, split_words

_SITE_OF_UNITS = {"heads": "attn_heads", "neurons": "mlp_hidden"}


@dataclass(frozen=True)
class Target:
    tap: Tap
    columns: tuple[int, ...] | None = None  # of the tap's vector; None is all of them


def taps_of(edit: Edit, anatomy: Anatomy) -> list[Tap]:
    """The taps that an edit changes: one for each of its sites and layers."""
    if edit.dictionary:
        return [edit.dictionary.output]
    settings = edit.settings
    for key, site in _SITE_OF_UNITS.items():
        if key in settings:
            clashing = {*_SITE_OF_UNITS, "site", "layers", "dims", "direction"} & (settings.keys() - {key})
            if clashing:
                raise Error(
                    f"{key} names its own layers and columns. Leave out {min(clashing)}, or put it in a second edit."
                )
            return [anatomy.tap(site, layer) for layer in _units(edit, key, anatomy)]
    if {"dims", "direction"} <= settings.keys():
        raise Error("An edit has dims or a direction, not both. Put one in a second edit.")
    taps = anatomy.taps(split_words(settings.get("site", "resid_post")), settings.get("layers"))
    if not taps or ("layers" not in settings and len(taps) > 1):
        raise Error("It says nothing of where it applies. Add heads=9.6, neurons=3.100, or layers=3 with a site.")
    if "layers" in settings:
        layers = parse_indices(settings["layers"], anatomy.n_layers)
        if any(tap.layer not in layers for tap in taps):
            raise Error(
                f"Site {settings['site']!r} lies at layer {taps[0].layer} alone. "
                "Leave out layers, or choose another site."
            )
    return taps


def target_at(edit: Edit, anatomy: Anatomy, tap: Tap, width: int) -> Target:
    """The columns that an edit changes at one of its taps, whose vectors are `width` wide."""
    if "heads" in edit.settings:
        # These are query heads. The output projection sees each one, however keys and values are grouped.
        if not anatomy.n_heads or width % anatomy.n_heads:
            raise Error(f"The {width} inputs of this model's output projection do not divide into heads. Use dims.")
        size = width // anatomy.n_heads
        heads = parse_indices(_units(edit, "heads", anatomy)[tap.layer], anatomy.n_heads, "head")
        return Target(tap, tuple(head * size + i for head in heads for i in range(size)))
    if "neurons" in edit.settings:
        return Target(tap, tuple(parse_indices(_units(edit, "neurons", anatomy)[tap.layer], width, "neuron")))
    dims = edit.settings.get("dims")
    return Target(tap, None if dims is None else tuple(parse_indices(dims, width, "dimension")))


def _units(edit: Edit, key: str, anatomy: Anatomy) -> dict[int, list[str]]:
    """The heads or neurons that an edit names, by layer: `9.6,10.0-3` gives {9: ["6"], 10: ["0-3"]}."""
    found = defaultdict(list)
    for word in split_words(edit.settings[key]) or [""]:
        layers, dot, units = word.partition(".")
        if not dot or not units:
            noun = key.removesuffix("s")
            raise Error(f"{word!r} names no {noun}. Write LAYER.{noun.upper()}, such as 9.6 or 9.0-3.")
        for layer in parse_indices(layers, anatomy.n_layers):
            found[layer].append(units)
    return {layer: ["all"] if "all" in units else units for layer, units in sorted(found.items())}
