"""A job: one or many runs, from checking the requests to doing each in turn. Read this file first."""

import operator
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial, reduce
from itertools import groupby

from actdb._util.errors import Error, notify
from actdb._util.scratch import Scratch
from actdb._util.spelling import option
from actdb.ingest.edits.donors import Lookup
from actdb.ingest.engines.interface import Needs
from actdb.ingest.models.anatomy import Tap
from actdb.ingest.models.checkpoint import Checkpoint
from actdb.ingest.running import ingest_run, recipe_now
from actdb.ingest.staging.recipe import choose_dtypes
from actdb.ingest.staging.replies import Replies
from actdb.ingest.staging.request import Request, check_distinct
from actdb.ingest.staging.stager import StagedRun, Stager
from actdb.ingest.staging.variants import check_saved_vectors
from actdb.ingest.summary import IngestSummary
from actdb.ingest.workers.placement import Workers, choose_workers
from actdb.store.contents.runs import check_recipe, confirming_name, recipe_changes
from actdb.store.store import Store
from actdb.store.upkeep.remove import remove

# The keys of a recipe that decide its replies.
_OF_REPLIES = ("weights", "config", "dtype", "engine", "edits", "sample")
_PLACEMENT_OPTIONS = ("engine", "device", "tensor_parallel", "ray", "workers")


def ingest(store: Store, requests: list[Request], lookup: Lookup) -> IngestSummary:
    """Every run is planned before the first is computed, so that a mistake in the last stops the job at once."""
    check_distinct(requests)
    summaries = []
    with Scratch() as folder, ExitStack() as started_workers:
        stager = Stager(folder, store)
        workers = choose_workers(requests[0].options, started_workers)
        staged_runs = [stager.stage(requests[0], _preloader(store, requests, workers))]
        staged_runs += [stager.stage(request) for request in requests[1:]]
        for staged in staged_runs:
            check_saved_vectors(store, staged, _known_widths)
        # Consecutive runs with the same placement share their workers, and so their loaded models.
        for i, (_, members) in enumerate(groupby(staged_runs, lambda staged: _placement(staged.request))):
            group = list(members)
            if i > 0:
                started_workers.close()
                workers = choose_workers(group[0].request.options, started_workers)
            needs = _needs(group)
            for staged in group:
                if staged.request.reading:
                    summaries.append(_sample(store, stager, staged, lookup, workers, needs))
                elif staged.request.sweep and staged.request.sweep.confirm:
                    summaries.append(_estimate_and_confirm(store, stager, staged, lookup, workers, needs))
                else:
                    summaries.append(ingest_run(store, staged, lookup, workers, needs))
    return reduce(operator.add, summaries)


def _sample(
    store: Store, stager: Stager, drawing: StagedRun, lookup: Lookup, workers: Workers, needs: Needs
) -> IngestSummary:
    """A run's rows are planned before it begins, so the replies are drawn first, by a run of their own."""
    request, sampling, contents = drawing.request.reading, drawing.request.sampling, store.contents()
    assert request
    assert sampling
    options, draws = request.options, contents.find(drawing.request.name)
    if draws and "draws" not in draws.tables:
        raise Error(
            f"The replies would be drawn in run {draws.name!r}, which is taken. Choose another {option('run')}."
        )

    # A run that has begun to read these very replies has them all in its plan.
    earlier = [run for run in (contents.replacement(request.name), contents.find(request.name)) if run]
    replies = None
    for run in earlier:
        recipe = recipe_now(store, drawing, lookup, workers, needs, None if options.replace else run)
        wanted = {key: (recipe if key in _OF_REPLIES else run.recipe).get(key) for key in (*run.recipe, *_OF_REPLIES)}
        if not recipe_changes(run, wanted):
            replies = Replies.read_in(store, run, drawing.draft, sampling.n_samples)
        elif not options.replace and run is earlier[-1]:
            check_recipe(run, wanted)
    if replies is None and options.dry_run:
        notify(f"This counts {sampling.max_new_tokens:,} tokens for every reply, so it is the most that can be needed.")
        replies = Replies.longest(drawing.draft.dataset.n_prompts * sampling.n_samples, sampling.max_new_tokens)
        request = replace(request, options=replace(options, span=None, skip_special=False))
    elif replies is None:
        summary = ingest_run(store, drawing, lookup, workers, needs)
        if not summary.complete:
            notify("The replies can be read only once all are drawn. When every shard is done, run each of them again.")
            return summary
        draws = store.contents().run(drawing.request.name)
        replies = Replies.drawn_in(store, draws)
        # They are read in the type that drew them, which on another device may not be the default.
        request = replace(request, options=replace(options, dtype=draws.recipe["dtype"]))

    staged = stager.stage_reading(drawing, replies, request)
    summary = ingest_run(store, staged, lookup, workers, replace(needs, longest=max(needs.longest, staged.longest)))
    if draws and summary.complete and not options.dry_run:
        with suppress(Error):  # another shard may have removed it just now
            remove(store, [draws.name])
    return summary


def _estimate_and_confirm(
    store: Store, stager: Stager, staged: StagedRun, lookup: Lookup, workers: Workers, needs: Needs
) -> IngestSummary:
    """A run's edits are fixed before it begins, so the largest estimates are run exactly by a sweep of their own."""
    name, sweep = staged.request.name, staged.request.sweep
    assert sweep
    taken = store.contents().find(confirming_name(name))
    if taken and "confirms" not in taken.recipe:
        raise Error(
            f"The estimates would be confirmed in run {taken.name!r}, which is taken. Choose another {option('run')}."
        )
    summary = ingest_run(store, staged, lookup, workers, needs)
    if not summary.complete:
        return summary
    contents = store.contents()
    run = contents.run(name)
    has_more = any(len(one.sweep) > sweep.confirm and store.is_sealed(one) for one in contents.confirming(run.id))
    if not has_more and (chosen := lookup.largest_estimates(name, sweep.confirm)):
        ingest_run(store, stager.stage_confirming(staged, run, chosen), lookup, workers, needs)
    return summary


def _placement(request: Request) -> list[object]:
    return [getattr(request.options, name) for name in _PLACEMENT_OPTIONS]


def _preloader(store: Store, requests: list[Request], workers: Workers) -> Callable[[], None] | None:
    """How to load the first run's weights ahead, if they will be needed."""
    first = requests[0]
    if not isinstance(first.checkpoint, Checkpoint) or first.options.dry_run or first.options.device_map:
        return None
    contents = store.contents()
    existing = contents.replacement(first.name) if first.options.replace else contents.find(first.name)
    if existing and store.is_sealed(existing):
        return None
    dtype, _ = choose_dtypes(first, existing, on_gpu=workers.on_gpu)
    _, sharing_workers = next(groupby(requests, _placement))
    return partial(workers.preload, first.checkpoint, dtype, head=_needs_head(list(sharing_workers)))


def _needs_head(requests: list[Request]) -> bool:
    adapters = [request.checkpoint.adapter for request in requests if request.checkpoint.adapter]
    adapts_whole_model = any(adapter.settings.get("task_type") == "CAUSAL_LM" for adapter in adapters)
    return adapts_whole_model or any(request.options.tables or request.sampling for request in requests)


def _needs(group: list[StagedRun]) -> Needs:
    requests = [staged.request for staged in group]
    ranks = [request.checkpoint.adapter.rank for request in requests if request.checkpoint.adapter]
    longest, draws = max(staged.longest for staged in group), any(request.sampling for request in requests)
    return Needs(_needs_head(requests), max(ranks, default=0), longest, draws)


def _known_widths(taps: list[Tap]) -> dict[Tap, int]:
    return {tap: tap.width for tap in taps if tap.width}
