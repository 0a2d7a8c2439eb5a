"""A run's recipe: all that decides its values. A run is resumed only under the same recipe."""

from dataclasses import asdict
from typing import Any

from actdb.ingest.engines.interface import Setup, Variant
from actdb.ingest.models.checkpoint import Checkpoint
from actdb.ingest.staging.request import Request
from actdb.ingest.staging.stager import StagedRun
from actdb.store.format.records import Run
from actdb.store.local import content_id


def choose_dtypes(request: Request, existing: Run | None, *, on_gpu: bool) -> tuple[str, str]:
    """To compute in and to store. A resumed run keeps its types, though the default differs between devices."""
    model, options = request.checkpoint, request.options
    recorded = existing.recipe if existing else {}
    dtype = model.default_dtype(on_gpu=on_gpu)
    if isinstance(model, Checkpoint):  # a model in memory has only the type that it is in
        dtype = options.dtype or recorded.get("dtype") or dtype
    store_dtype = recorded.get("store_dtype") if dtype == recorded.get("dtype") else None
    return dtype, options.store_dtype or store_dtype or dtype


def recipe_of(setup: Setup, staged: StagedRun, groups: list[list[Variant]]) -> dict[str, Any]:
    options, plan = setup.options, staged.draft.plan
    model, sampling = staged.request.checkpoint, staged.request.sampling
    prompts = (staged.replied_to or staged.draft).plan.token_ids
    variants = groups[0][0].estimated or [variant for group in groups[1:] for variant in group]
    swept = [[variant.name, [change.recipe for change in variant.own]] for variant in variants]
    # Left out where they are empty, so that a new option does not change the recipes of runs that lack it.
    optional = {
        "edits": [change.recipe for change in groups[0][0].common],
        "sweep": content_id(swept) if swept else None,
        "method": "gradient" if setup.is_estimated else None,
        "confirms": setup.confirms,
        "score": options.scored,
        "rows": plan.rows,
        "completions": plan.completions,
        "quantization": model.quantization,
        "predictions": options.predictions,
        "generate": {"tokens": options.generate, "stop_ids": model.stop_ids()} if options.generate else None,
        "measure": [measure.recipe for measure in setup.measures],
        "encode": [placed.recipe for placed in setup.encoders],
        "attention": {"k": kept.k, "layers": list(kept.layers)} if (kept := setup.attention) else None,
        "sample": asdict(sampling) | {"prompts": prompts, "stop_ids": model.stop_ids()} if sampling else None,
    }
    return {
        "weights": setup.weights,
        "config": model.config_hash(),
        "token_ids": plan.token_ids,
        "tokens": str(setup.choice) if options.reads_rows else None,
        "sites": options.kept_sites,
        "layers": sorted({tap.layer for tap in setup.taps}),
        "dtype": setup.dtype,
        "store_dtype": setup.store_dtype if setup.taps else None,
        "engine": options.engine,
        **{key: value for key, value in optional.items() if value},
    }
