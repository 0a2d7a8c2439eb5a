"""A run's variants: its own edits, and each edit of a sweep on top of those, in the groups that share a part."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from actdb.ingest.edits.changes import Replied, Resolver, check_vectors, naming_edit
from actdb.ingest.edits.donors import Lookup
from actdb.ingest.edits.positions import StagedPrompts
from actdb.ingest.edits.targets import taps_of
from actdb.ingest.engines.hf.forward.replay import first_block
from actdb.ingest.engines.interface import Variant
from actdb.ingest.models.anatomy import Tap
from actdb.ingest.staging.stager import StagedRun
from actdb.store.format.records import Run, SweptEdit
from actdb.store.store import Store

_GROUP_SIZE = 32
_UNRECORDED_GROUP_SIZE = 32  # of runs whose record does not name the groups, so it must never change


@dataclass(frozen=True)
class Variants:
    groups: list[list[Variant]]  # the first has only the unswept variant
    sweep: tuple[SweptEdit, ...] = ()  # for the run's record


def resolve_variants(
    store: Store, staged: StagedRun, lookup: Lookup, widths: Mapping[Tap, int], existing: Run | None
) -> Variants:
    """A run that is being resumed keeps the groups that it was begun with."""
    anatomy = staged.setup.anatomy
    resolver = Resolver(store, lookup, (staged.replied_to or staged.draft).folder, anatomy, dict(widths))
    common = [change for edit in staged.edits for change in resolver.resolve(edit)]
    if staged.replied_to and common:
        replied = Replied(staged.draft.dataset.n_prompts, StagedPrompts(staged.replied_to.folder).lengths)
        common = [replace(change, replied=replied) for change in common]
    swept = [
        Variant(_name([*staged.edits, trial.edit]), common, resolver.resolve(trial.edit)) for trial in staged.trials
    ]
    first_blocks = [first_block(variant.own, anatomy) for variant in swept]
    recorded = [edit.group for edit in existing.sweep if edit.group] if existing else []
    if recorded and len(recorded) == len(swept):
        numbers = recorded
    else:
        numbers = _group_numbers(first_blocks, _UNRECORDED_GROUP_SIZE if existing else _GROUP_SIZE)
    members = defaultdict(list)
    for number, variant in zip(numbers, swept, strict=True):
        members[number].append(variant)
    groups = [[Variant(_name(staged.edits), common)], *(members[number] for number in sorted(members))]
    sweep = tuple(
        SweptEdit(variant.name or "", trial.layer, trial.head, trial.pos, number, trial.scale)
        for variant, trial, number in zip(swept, staged.trials, numbers, strict=True)
    )
    return Variants(groups, sweep)


def check_saved_vectors(store: Store, staged: StagedRun, widths: Callable[[list[Tap]], dict[Tap, int]]) -> None:
    """Refuse an edit whose vector is not there, or does not fit a tap that `widths` knows.

    All of a sweep's edits name the same vector.
    """
    for edit in [*staged.edits, *(trial.edit for trial in staged.trials[:1])]:
        if edit.settings.keys() & {"vector", "direction"}:
            known = widths(taps_of(edit, staged.setup.anatomy))
            with naming_edit(edit):
                check_vectors(store, edit, known)


def _group_numbers(first_blocks: list[int], most: int) -> list[int]:
    """Each variant's group, from 1. A group's variants begin at the same block, so all skip the blocks below it."""
    numbers = [0] * len(first_blocks)
    n_groups = 0
    for block in sorted(set(first_blocks)):
        places = [i for i, own in enumerate(first_blocks) if own == block]
        for start in range(0, len(places), most):
            n_groups += 1
            for i in places[start : start + most]:
                numbers[i] = n_groups
    return numbers


def _name(edits: Sequence[object]) -> str | None:
    return " ".join(map(str, edits)) or None
