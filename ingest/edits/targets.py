"""Where in a model an edit lands."""

from dataclasses import dataclass

from actdb._util.errors import Error
from actdb.ingest.edits.syntax import Edit
from actdb.ingest.models.anatomy import HEAD_INPUTS, Anatomy, Tap
from actdb.ingest.parsing import parse_indices, parse_units, split_words

HEAD_SITES = ("attn_heads", *HEAD_INPUTS)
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
            others = {*_SITE_OF_UNITS, "site", "layers", "dims", "direction"} - {key}
            if key == "heads" and settings.get("site") in HEAD_SITES:
                site, others = settings["site"], others - {"site"}
            if clashing := others & settings.keys():
                raise Error(
                    f"{key} names its own layers and columns. Leave out {min(clashing)}, or put it in a second edit."
                )
            return [
                anatomy.tap(site, layer)
                for layer in parse_units(settings[key], anatomy.n_layers, key.removesuffix("s"))
            ]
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
        # Under grouped queries, keys and values have fewer heads than queries and outputs, and their own numbers.
        size = anatomy.head_size(tap.layer)
        noun = "head" if width == size * anatomy.n_heads else "key-value head"
        heads = parse_indices(
            parse_units(edit.settings["heads"], anatomy.n_layers, "head")[tap.layer], width // size, noun
        )
        return Target(tap, tuple(head * size + i for head in heads for i in range(size)))
    if "neurons" in edit.settings:
        neurons = parse_units(edit.settings["neurons"], anatomy.n_layers, "neuron")[tap.layer]
        return Target(tap, tuple(parse_indices(neurons, width, "neuron")))
    dims = edit.settings.get("dims")
    return Target(tap, None if dims is None else tuple(parse_indices(dims, width, "dimension")))
