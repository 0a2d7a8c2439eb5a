"""A job: one or many runs, from checking the request to sealing each."""

import operator
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial, reduce
from itertools import groupby
from pathlib import Path
from typing import Any

from actdb._util.errors import notify
from actdb._util.progress import showing_progress
from actdb.ingest.edits.changes import Resolver
from actdb.ingest.edits.donors import Lookup
from actdb.ingest.engines.hf.forward.replay import first_block
from actdb.ingest.engines.interface import Needs, Setup, Variant
from actdb.ingest.models.anatomy import Tap
from actdb.ingest.models.checkpoint import Checkpoint
from actdb.ingest.staging.request import Request, check_distinct
from actdb.ingest.staging.sizing import count_nodes, lay_out_parts, most_tokens
from actdb.ingest.staging.stager import StagedRun, Stager
from actdb.ingest.summary import IngestSummary, check_space, summarise, writing
from actdb.ingest.workers.pools import Workers, choose_workers
from actdb.ingest.workers.task import Task
from actdb.ingest.workers.unaudited import unaudited_parts
from actdb.store.contents.runs import check_recipe, publish
from actdb.store.contents.tags import check_tags
from actdb.store.contents.vectors import load_vector
from actdb.store.contents.writer import seal
from actdb.store.files import content_id
from actdb.store.format.records import Plan, Run, SweptEdit
from actdb.store.store import Contents, Store

_GROUP_VARIANTS = 32


def ingest(store: Store, requests: list[Request], lookup: Lookup) -> IngestSummary:
    """Every run is planned before the first is computed, so that a mistake in the last stops the job at once."""
    check_distinct(requests)
    summaries = []
    with tempfile.TemporaryDirectory(prefix="actdb-") as folder, ExitStack() as stack:
        stager, groups = Stager(Path(folder), store), [list(members) for _, members in groupby(requests, _placement)]
        workers = choose_workers(requests[0].options, stack)
        planned = [stager.stage(requests[0], _preloader(store, groups[0], workers)), *map(stager.stage, requests[1:])]
        edits = [edit for staged in planned for edit in (*staged.edits, *(t.edit for t in staged.trials[:1]))]
        for name in {edit.settings[key] for edit in edits for key in ("vector", "direction") if key in edit.settings}:
            load_vector(store, name)
        for i, (_, members) in enumerate(groupby(planned, lambda staged: _placement(staged.request))):
            group = list(members)
            if i:
                stack.close()
                workers = choose_workers(group[0].request.options, stack)
            summaries += [_ingest(store, staged, lookup, workers, _needs(group)) for staged in group]
    return reduce(operator.add, summaries)


def _placement(request: Request) -> object:
    return [getattr(request.options, name) for name in ("engine", "device", "tensor_parallel", "ray", "workers")]


def _preloader(store: Store, group: list[Request], workers: Workers) -> Callable[[], None] | None:
    """How to load the first run's weights ahead, if they will be needed."""
    model, options = group[0].checkpoint, group[0].options
    if not isinstance(model, Checkpoint) or options.dry_run or options.device_map:
        return None
    existing = store.contents().find(group[0].name)
    if existing and store.is_sealed(existing):
        return None
    return partial(workers.preload, model, _dtypes(group[0], existing, workers)[0], head=_needs_head(group))


def _needs_head(group: list[Request]) -> bool:
    adapters = [request.checkpoint.adapter for request in group if request.checkpoint.adapter]
    for_lm = any(adapter.settings.get("task_type") == "CAUSAL_LM" for adapter in adapters)
    return for_lm or any(request.options.tables for request in group)


def _needs(group: list[StagedRun]) -> Needs:
    adapters = [adapter for staged in group if (adapter := staged.request.checkpoint.adapter)]
    return Needs(
        _needs_head([staged.request for staged in group]),
        max((adapter.rank for adapter in adapters), default=0),
        max(staged.draft.plan.longest for staged in group),
    )


def _ingest(store: Store, staged: StagedRun, lookup: Lookup, workers: Workers, needs: Needs) -> IngestSummary:
    request, draft, contents = staged.request, staged.draft, store.contents()
    checkpoint, options, existing = request.checkpoint, request.options, contents.find(request.name)
    # A dry run needs neither weights nor donors, which an earlier run of the job may have yet to make.
    only_sizing = options.dry_run and not existing
    dtype, store_dtype = _dtypes(request, existing, workers)
    setup = replace(staged.setup, needs=needs, dtype=dtype, store_dtype=store_dtype)
    setup = replace(setup, n_nodes=count_nodes(staged), most_tokens=most_tokens(staged))
    setup = replace(setup, weights="" if only_sizing else checkpoint.fingerprint())

    def width(tap: Tap) -> int:
        return tap.width or workers.load(setup)[tap]

    groups = [[Variant(None, [])]] if only_sizing else _variants(store, staged, lookup, width)
    recipe = _recipe(setup, draft.plan, groups)
    labels: dict[str, Any] = {
        "dataset": draft.dataset.id,
        "plan": draft.plan.id,
        "step": request.step,
        "tags": request.tags,
    }
    if existing:
        check_recipe(existing, recipe)
        run = replace(existing, **labels)
        groups[0] = [replace(groups[0][0], name=existing.edit)]  # the same edits may have been spelt otherwise
    else:
        edit, arrays = groups[0][0].name, setup.arrays(width)
        swept = tuple(SweptEdit(_name([*staged.edits, t.edit]) or "", t.layer, t.head, t.pos) for t in staged.trials)
        layout = lay_out_parts(staged, setup, arrays, len(groups), on_gpu=workers.on_gpu)
        labels |= {"recipe": recipe, "layout": layout, "arrays": arrays, "tables": options.tables, "sweep": swept}
        run = Run(name=request.name, checkpoint=checkpoint.name, edit=edit, **labels)
    check_tags(run, [column.name for column in draft.dataset.columns], contents)
    summary = summarise(store, run, draft, options.share(run.layout.n_parts))
    if options.dry_run:
        return summary
    check_space(store, summary)
    unaudited = unaudited_parts(store, run) if existing and summary.n_parts_to_do else ()
    if summary.n_parts_to_do:
        workers.load(setup)
    if not existing:
        _point_out(run, staged, contents)
    if run != existing:
        run = publish(store, run, draft)
    with writing(store, run):
        _compute(Task(store, run, draft.plan, setup, groups, unaudited), workers)
    seal(store, run)
    return replace(summary, n_parts_left=run.layout.n_parts - len(store.committed_parts(run)), _ran=True)


def _dtypes(request: Request, existing: Run | None, workers: Workers) -> tuple[str, str]:
    """To compute in and to store. A resumed run keeps its types, though the default differs between devices."""
    model, options, recorded = request.checkpoint, request.options, existing.recipe if existing else {}
    dtype = model.default_dtype(on_gpu=workers.on_gpu)
    if isinstance(model, Checkpoint):  # one in memory has only the type that it is in
        dtype = options.dtype or recorded.get("dtype") or dtype
    store_dtype = recorded.get("store_dtype") if dtype == recorded.get("dtype") else None
    return dtype, options.store_dtype or store_dtype or dtype


def _name(edits: list[Any]) -> str | None:
    return " ".join(map(str, edits)) or None


def _variants(store: Store, staged: StagedRun, lookup: Lookup, width: Callable[[Tap], int]) -> list[list[Variant]]:
    """The unswept variant, then a sweep's in groups that resume at the same block."""
    widths = {tap: width(tap) for tap in staged.setup.edited_taps}
    resolver = Resolver(store, lookup, staged.draft.folder, staged.setup.anatomy, widths)
    common = [change for edit in staged.edits for change in resolver.changes(edit)]
    swept = [Variant(_name([*staged.edits, t.edit]), common, resolver.changes(t.edit)) for t in staged.trials]

    def start(variant: Variant) -> int:
        return first_block(variant.own, staged.setup.anatomy)

    groups = [[Variant(_name(staged.edits), common)]]
    for members in (list(members) for _, members in groupby(sorted(swept, key=start), start)):
        groups += [members[i : i + _GROUP_VARIANTS] for i in range(0, len(members), _GROUP_VARIANTS)]
    return groups


def _recipe(setup: Setup, plan: Plan, groups: list[list[Variant]]) -> dict[str, Any]:
    checkpoint, options = setup.checkpoint, setup.options
    swept = [[variant.name, [change.recipe for change in variant.own]] for group in groups[1:] for variant in group]
    optional = {
        "edits": [change.recipe for change in groups[0][0].common],
        "sweep": swept and content_id(swept),
        "score": options.scored,
        "rows": plan.rows,
        "completions": plan.completions,
        "predictions": options.predictions,
        "generate": options.generate and {"tokens": options.generate, "stop_ids": checkpoint.stop_ids()},
    }
    return {
        "weights": setup.weights,
        "config": checkpoint.config_hash(),
        "token_ids": plan.token_ids,
        "tokens": str(setup.choice) if setup.taps else None,
        "sites": options.kept_sites,
        "layers": sorted({tap.layer for tap in setup.taps}),
        "dtype": setup.dtype,
        "store_dtype": setup.store_dtype if setup.taps else None,
        "engine": options.engine,
        **{key: value for key, value in optional.items() if value},
    }


def _point_out(run: Run, staged: StagedRun, contents: Contents) -> None:
    """Two likely mistakes that still give right results."""
    same = [r for r in contents.runs.values() if r.recipe.get("weights") == run.recipe["weights"]]
    is_saved = isinstance(staged.request.checkpoint, Checkpoint)  # a model in memory has no name of its own
    if is_saved and same and run.checkpoint not in {other.checkpoint for other in same}:
        notify(f"Checkpoint {run.checkpoint} has the same weights as {same[0].checkpoint}, of run {same[0].name!r}.")
    setup = staged.setup
    if not run.tables and all(map(setup.anatomy.is_ordered, [*setup.taps, *setup.edited_taps])):
        for layer in {tap.layer for tap in setup.edited_taps if tap.layer > max(spec.layer for spec in run.arrays)}:
            notify(f"Run {run.name!r} keeps nothing from layer {layer} on, so the edit there changes none of its rows.")


def _compute(task: Task, workers: Workers) -> None:
    share, committed = task.setup.options.share(task.run.layout.n_parts), task.store.committed_parts(task.run)
    if parts := [part for part in share if part not in committed]:
        left, total = (round(sum(map(task.n_tokens, some))) for some in (parts, share))
        with showing_progress(task.run.name, total - left, total, task.setup.options.progress) as update:
            workers.load(task.setup)
            workers.do(task, parts, update)
