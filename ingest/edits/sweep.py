"""The edits that a sweep tries, one at a time."""

from dataclasses import dataclass

from actdb._util.arrays import NDArray
from actdb._util.errors import Error
from actdb.ingest.edits.syntax import Edit
from actdb.ingest.models.anatomy import Anatomy
from actdb.ingest.options import SweepOptions, as_list, parse_indices

_MOST_EDITS = 100_000


@dataclass(frozen=True)
class Trial:
    edit: Edit
    layer: int | None = None
    head: int | None = None
    pos: int | None = None


def trials(edit: Edit, options: SweepOptions, anatomy: Anatomy, lengths: NDArray) -> list[Trial]:
    for key in {"heads", "neurons", "layers"} & edit.settings.keys():
        raise Error(f"The sweep gives edit {str(edit)!r} its place. Leave out {key}; --layers narrows the sweep.")
    if options.over == "heads" and (named := {"site", "dims", "direction"} & edit.settings.keys()):
        raise Error(f"Edit {str(edit)!r} has a {min(named)}, which heads do not. Add: --over layers")
    if options.heads:
        sets = (",".join(map(str, as_list(heads))) for heads in as_list(options.heads))
        return [Trial(edit.at(heads=heads)) for heads in dict.fromkeys(sets)]
    layers = parse_indices(options.layers, anatomy.n_layers)
    if options.over == "heads":
        if not anatomy.n_heads:
            raise Error("This model has no attention heads. Add: --over layers")
        return [Trial(edit.at(heads=f"{n}.{head}"), n, head) for n in layers for head in range(anatomy.n_heads)]
    if options.over == "layers":
        return [Trial(edit.at(layers=layer), layer) for layer in layers]
    positions, words = edit.positions()
    if "positions" not in edit.settings:
        # Where lengths differ, the ends line up: that is where the answer is read.
        positions = list(range(lengths[0]) if lengths.min() == lengths.max() else range(-lengths.min(), 0))
    elif words:
        raise Error(f"A sweep over positions takes numbers, not {words[0]!r}. Write them as positions=0-9 or -5--1.")
    if len(layers) * len(positions) > _MOST_EDITS:
        raise Error(f"That is over {_MOST_EDITS:,} edits. Give fewer --layers, or add positions=-20--1 to the edit.")
    return [Trial(edit.at(layers=layer, positions=pos), layer, pos=pos) for layer in layers for pos in positions]
