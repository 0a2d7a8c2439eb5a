"""The edits that a sweep tries, one at a time. `engines/hf/forward/replay.py` skips the layers below each."""

from dataclasses import dataclass

from actdb._util.arrays import NDArray
from actdb._util.errors import Error
from actdb._util.spelling import option
from actdb.ingest.edits.syntax import Edit
from actdb.ingest.models.anatomy import Anatomy
from actdb.ingest.options import SweepOptions
from actdb.ingest.parsing import as_list, parse_indices

_MOST_EDITS = 100_000
_PLACE_KEYS = {"heads", "neurons", "layers", "dictionary"}


@dataclass(frozen=True)
class Trial:
    """One edit of a sweep, and where it lies in the sweep's grid."""

    edit: Edit
    layer: int | None = None
    head: int | None = None
    pos: int | None = None
    scale: float | None = None


def trials(edit: Edit, options: SweepOptions, anatomy: Anatomy, lengths: NDArray) -> list[Trial]:
    """The edit at each place of the sweep. `lengths` are the prompts', in tokens."""
    if options.scale_values:
        return _scale_trials(edit, options, anatomy)
    _check_has_no_place(edit, options)
    if options.heads:
        sets = (",".join(map(str, as_list(heads))) for heads in as_list(options.heads))
        return [Trial(edit.at(heads=heads)) for heads in dict.fromkeys(sets)]
    layers = parse_indices(options.layers, anatomy.n_layers)
    if options.over == "heads":
        if not anatomy.n_heads:
            raise Error(f"This model has no attention heads. Add: {option('over', 'layers')}")
        heads = range(anatomy.n_heads)
        return [Trial(edit.at(heads=f"{layer}.{head}"), layer, head) for layer in layers for head in heads]
    if options.over == "layers":
        return [Trial(edit.at(layers=layer), layer) for layer in layers]
    positions = _swept_positions(edit, lengths)
    if len(layers) * len(positions) > _MOST_EDITS:
        raise Error(
            f"That is over {_MOST_EDITS:,} edits. Use {option('layers')} to sweep fewer, or add positions=-20--1 to "
            "the edit."
        )
    return [Trial(edit.at(layers=layer, positions=pos), layer, pos=pos) for layer in layers for pos in positions]


def _scale_trials(edit: Edit, options: SweepOptions, anatomy: Anatomy) -> list[Trial]:
    """Each scale at the edit's own place, or if it has none, at each layer."""
    if edit.op != "steer" or "scale" in edit.settings:
        example = option("edit", "steer:vector=NAME:layers=3")
        raise Error(f"A sweep over scales needs a steering edit that has none, not {str(edit)!r}. Give: {example}")
    scales = options.scale_values
    if _PLACE_KEYS & edit.settings.keys():
        if options.layers is not None:
            raise Error(f"Edit {str(edit)!r} has its place. Leave out that, or the sweep's {option('layers')}.")
        return [Trial(edit.at(scale=f"{scale:.12g}"), scale=scale) for scale in scales]
    layers = parse_indices(options.layers, anatomy.n_layers)
    return [Trial(edit.at(layers=n, scale=f"{scale:.12g}"), n, scale=scale) for n in layers for scale in scales]


def _check_has_no_place(edit: Edit, options: SweepOptions) -> None:
    if edit.dictionary:
        raise Error(f"Edit {str(edit)!r} has its dictionary's place, so it can be swept only over {option('scales')}.")
    places = _PLACE_KEYS & edit.settings.keys()
    if places:
        raise Error(
            f"The sweep gives edit {str(edit)!r} its place. Leave out {min(places)}; the sweep's own "
            f"{option('layers')} narrows it."
        )
    not_of_heads = {"site", "dims", "direction"} & edit.settings.keys()
    if options.over == "heads" and not_of_heads:
        raise Error(
            f"Edit {str(edit)!r} has a {min(not_of_heads)}, which heads do not. Add: {option('over', 'layers')}"
        )


def _swept_positions(edit: Edit, lengths: NDArray) -> list[int]:
    if "positions" in edit.settings:
        positions, words = edit.positions()
        if words:
            raise Error(
                f"A sweep over positions takes numbers, not {words[0]!r}. Write them as positions=0-9 or -5--1."
            )
        return positions
    if lengths.min() == lengths.max():
        return list(range(lengths[0]))
    # Prompts of different lengths line up at their ends, since that is where the answer is read.
    return list(range(-lengths.min(), 0))
