"""A run's variants: its own edits, and each edit of a sweep on top of those, in the groups that share a part."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from actdb.ingest.edits.changes import Replied, Resolver, check_vectors, naming_edit
from actdb.ingest.edits.donors import Donor, Lookup
from actdb.ingest.edits.positions import StagedPrompts
from actdb.ingest.edits.sweep import Trial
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
    sweep: tuple[SweptEdit, ...] = ()  # these two are for the run's record
    donor_scores: tuple[float | None, ...] = ()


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
        Variant(_swept_name(staged, trial), common, resolver.resolve(trial.edit), trial.place.n_units or 1)
        for trial in staged.trials
    ]
    unswept, donor_scores = Variant(_name(staged.edits), common), _donor_scores(staged, swept, lookup)
    places = [replace(trial.place, edit=one.name or "") for trial, one in zip(staged.trials, swept, strict=True)]
    if staged.setup.is_estimated:
        return Variants([[replace(unswept, estimated=swept)]], tuple(places), donor_scores)
    first_blocks = [first_block(variant.own, anatomy) for variant in swept]
    recorded = [edit.group for edit in existing.sweep if edit.group] if existing else []
    if recorded and len(recorded) == len(swept):
        numbers = recorded
    else:
        numbers = _group_numbers(first_blocks, _UNRECORDED_GROUP_SIZE if existing else _GROUP_SIZE)
    members = defaultdict(list)
    for number, variant in zip(numbers, swept, strict=True):
        members[number].append(variant)
    groups = [[unswept], *(members[number] for number in sorted(members))]
    sweep = tuple(replace(place, group=number) for place, number in zip(places, numbers, strict=True))
    return Variants(groups, sweep, donor_scores)


def _swept_name(staged: StagedRun, trial: Trial) -> str | None:
    to = staged.request.sweep and staged.request.sweep.to
    return _name([*staged.edits, trial.edit, *([f"to {''.join(to.split())}"] if to else [])])


def _donor_scores(staged: StagedRun, swept: list[Variant], lookup: Lookup) -> tuple[float | None, ...]:
    """What a patch would bring the scores to if it carried everything. (None,) if the donor lacks those scores."""
    donor, scored = swept[0].own[0].value if swept else None, staged.request.options.scored
    if not scored or not isinstance(donor, Donor) or staged.trials[0].edit.op != "patch":
        return ()
    completions = staged.draft.folder / "completions.parquet"
    return tuple(lookup.donor_scores(donor.array.run, donor.partners, completions, scored)) or (None,)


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
