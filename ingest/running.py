"""One staged run: deciding what it is, publishing it, computing its parts, and sealing it."""

from dataclasses import replace
from functools import partial
from typing import Any

from actdb._util.errors import notify
from actdb._util.progress import showing_progress
from actdb.ingest.edits.donors import Lookup
from actdb.ingest.engines.interface import Needs, Setup, Variant
from actdb.ingest.feature_report import report_features
from actdb.ingest.models.anatomy import Tap
from actdb.ingest.models.checkpoint import Checkpoint
from actdb.ingest.models.known_folders import remember_folders
from actdb.ingest.staging.earlier import as_recorded, find_reuse, is_wanted
from actdb.ingest.staging.recipe import choose_dtypes, recipe_of
from actdb.ingest.staging.sizing import count_nodes, lay_out_parts, most_tokens
from actdb.ingest.staging.stager import StagedRun
from actdb.ingest.staging.variants import Variants, check_saved_vectors, resolve_variants
from actdb.ingest.summary import IngestSummary, check_space, removed_if_unstorable, summarise
from actdb.ingest.workers.placement import Workers
from actdb.ingest.workers.task import Task
from actdb.ingest.workers.unaudited import unaudited_parts
from actdb.store.contents.features import StoredSet
from actdb.store.contents.runs import check_recipe, publish
from actdb.store.contents.tags import check_tags
from actdb.store.format.records import Run
from actdb.store.store import Contents, Store
from actdb.store.upkeep.replace import as_new, finish


def ingest_run(store: Store, staged: StagedRun, lookup: Lookup, workers: Workers, needs: Needs) -> IngestSummary:
    request, draft, options = staged.request, staged.draft, staged.setup.options
    contents = store.contents()
    # A run that is to be replaced hands down none of its settings, and one that is being resumed does.
    existing = contents.replacement(request.name) if options.replace else contents.find(request.name)
    # A dry run needs neither weights nor donors, which an earlier run of the job may have yet to make.
    only_sizing = options.dry_run and not contents.find(request.name)
    setup = _completed(staged, existing, workers, needs, "" if only_sizing else request.checkpoint.fingerprint())
    widths = partial(_widths, staged, setup, workers)

    # Decide what the run is.
    if only_sizing:
        check_saved_vectors(store, staged, widths)
        variants = Variants([[Variant(None, [])]])
    else:
        resolve = partial(resolve_variants, store, staged, lookup, widths(setup.edited_taps))
        variants = resolve(existing)
        if options.replace:
            existing = _wanted_run(store, contents, staged, setup, variants)
            if staged.trials:  # whose groups are those of the run that goes on
                variants = resolve(existing)
    if existing:
        run = _resumed_run(existing, staged, setup, variants)
    else:
        run = _new_run(
            staged, setup, variants, widths([*setup.taps, *(one.tap for one in setup.encoders)]), on_gpu=workers.on_gpu
        )
        run = as_new(store, contents, run, draft)
    check_tags(run, [column.name for column in draft.dataset.columns], contents)
    summary = summarise(store, run, draft, options.share(run.layout.n_parts))
    reuse = find_reuse(store, contents, run, staged, variants.groups[0][0]) if summary.n_parts_to_do else None
    summary = replace(summary, n_prompts_reused=reuse.n_prompts if reuse else 0)
    if options.dry_run:
        return summary

    # Whatever may still refuse it comes before anything is written.
    check_space(store, summary)
    unaudited = unaudited_parts(store, run) if existing and summary.n_parts_to_do else ()
    if summary.n_parts_to_do:
        workers.load(setup, staged.source)
    if not existing:
        _point_out_likely_mistakes(run, staged, contents)

    # Publish it, compute its parts, and seal it.
    if run != existing:
        run = publish(store, run, draft)
    remember_folders(setup.weights, request.checkpoint.folders())
    # The run's record names the unswept variant, since the same edits may have been spelt otherwise this time.
    groups = [[replace(variants.groups[0][0], name=run.edit)], *variants.groups[1:]]
    with removed_if_unstorable(store, run):
        _compute(Task(store, run, draft.plan, setup, staged.source, groups, unaudited, reuse), workers)
    finish(store, run)
    features = report_features(store, [StoredSet(run, one, [(run, i)]) for i, one in enumerate(run.feature_sets)])
    n_parts_left = run.layout.n_parts - len(store.committed_parts(run))
    return replace(summary, n_parts_left=n_parts_left, features=features, _ran=True)


def recipe_now(
    store: Store, staged: StagedRun, lookup: Lookup, workers: Workers, needs: Needs, existing: Run | None
) -> dict[str, Any]:
    """The recipe that a run would have, with the types of an `existing` one unless the call names others."""
    setup = _completed(staged, existing, workers, needs, staged.request.checkpoint.fingerprint())
    variants = resolve_variants(store, staged, lookup, _widths(staged, setup, workers, setup.edited_taps), None)
    return recipe_of(setup, staged, variants.groups)


def _completed(staged: StagedRun, existing: Run | None, workers: Workers, needs: Needs, weights: str) -> Setup:
    dtype, store_dtype = choose_dtypes(staged.request, existing, on_gpu=workers.on_gpu)
    setup = replace(staged.setup, needs=needs, dtype=dtype, store_dtype=store_dtype, weights=weights)
    return replace(setup, n_nodes=count_nodes(staged), most_tokens=most_tokens(staged), n_rows=staged.draft.plan.n_rows)


def _widths(staged: StagedRun, setup: Setup, workers: Workers, taps: list[Tap]) -> dict[Tap, int]:
    """The model is loaded only for a tap whose width the anatomy does not know."""
    return {tap: tap.width or workers.load(setup, staged.source)[tap] for tap in taps}


def _wanted_run(store: Store, contents: Contents, staged: StagedRun, setup: Setup, variants: Variants) -> Run | None:
    """For `replace`: the replacement that an earlier call began or finished, if it is the one that this asks for."""
    request = staged.request
    recipe = recipe_of(setup, staged, variants.groups)
    runs = (contents.replacement(request.name), contents.find(request.name))
    return next((run for run in runs if run and is_wanted(store, run, recipe, staged)), None)


def _new_run(staged: StagedRun, setup: Setup, variants: Variants, widths: dict[Tap, int], *, on_gpu: bool) -> Run:
    request, draft, arrays = staged.request, staged.draft, setup.arrays(widths)
    sets = tuple(placed.feature_set(widths) for placed in setup.encoders)
    return Run(
        name=request.name,
        checkpoint=setup.model_name,
        dataset=draft.dataset.id,
        plan=draft.plan.id,
        recipe=recipe_of(setup, staged, variants.groups),
        layout=lay_out_parts(staged, setup, arrays, sets, len(variants.groups), on_gpu=on_gpu),
        arrays=arrays,
        tables=setup.tables,
        edit=variants.groups[0][0].name,
        sweep=variants.sweep,
        donor_scores=variants.donor_scores,
        step=request.step,
        tags=request.tags,
        head=request.checkpoint.head_hash(),
        feature_sets=sets,
        attention=setup.attention,
    )


def _resumed_run(existing: Run, staged: StagedRun, setup: Setup, variants: Variants) -> Run:
    """The existing run with this call's labels, step and tags. It is refused if the recipe differs."""
    request, draft = staged.request, staged.draft
    check_recipe(existing, as_recorded(recipe_of(setup, staged, variants.groups), existing))
    return replace(existing, dataset=draft.dataset.id, plan=draft.plan.id, step=request.step, tags=request.tags)


def _compute(task: Task, workers: Workers) -> None:
    options = task.setup.options
    share, committed = options.share(task.run.layout.n_parts), task.store.committed_parts(task.run)
    parts = [part for part in share if part not in committed]
    if not parts:
        return
    total = round(sum(map(task.n_tokens, share)))
    done = total - round(sum(map(task.n_tokens, parts)))
    with showing_progress(task.run.name, done, total, options.progress) as update:
        workers.load(task.setup, task.source)
        workers.do(task, parts, update)


def _point_out_likely_mistakes(run: Run, staged: StagedRun, contents: Contents) -> None:
    """Give notice of the same weights under two names, and of an edit above every layer that is kept."""
    twins = [other for other in contents.runs.values() if other.recipe.get("weights") == run.recipe["weights"]]
    is_saved = isinstance(staged.request.checkpoint, Checkpoint)  # a model in memory has no name of its own
    if is_saved and twins and run.checkpoint not in {other.checkpoint for other in twins}:
        notify(f"Checkpoint {run.checkpoint} has the same weights as {twins[0].checkpoint}, of run {twins[0].name!r}.")
    setup = staged.setup
    if run.arrays and not run.tables and all(map(setup.anatomy.is_ordered, [*setup.taps, *setup.edited_taps])):
        deepest_kept = max(spec.layer for spec in run.arrays)
        for layer in {tap.layer for tap in setup.edited_taps if tap.layer > deepest_kept}:
            notify(f"Run {run.name!r} keeps nothing from layer {layer} on, so the edit there changes none of its rows.")
