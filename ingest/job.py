"""One ingest, from checking the request to sealing the run."""

import math
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from actdb.ingest.checkpoint import Checkpoint, load_tokenizer
from actdb.ingest.dataset import stage_prompts
from actdb.ingest.options import IngestOptions, TokenChoice, parse_indices, split_words
from actdb.ingest.plan import Limits, stage_plan
from actdb.ingest.progress import showing_progress
from actdb.ingest.running import IngestSummary, check_space, summarise, writing
from actdb.ingest.torch_engine import TorchEngine
from actdb.ingest.work import Engine, PlanReader
from actdb.store.errors import Error
from actdb.store.files import writing_to
from actdb.store.records import Layout, Plan, Run
from actdb.store.runs import Draft, check_recipe, publish
from actdb.store.store import Store
from actdb.store.writer import seal

_PART_TOKENS = 1 << 16
_WINDOW_BYTES = (32 << 20, 1 << 30)


def ingest(store: Store, prompts: Any, options: IngestOptions) -> IngestSummary:
    choice = TokenChoice.parse(options.tokens)
    with tempfile.TemporaryDirectory(prefix="actdb-") as name:
        folder = Path(name)
        with writing_to(folder):
            dataset = stage_prompts(prompts, options.text_column, folder)
        existing = store.contents().find(options.run)
        if existing:
            options = _with_recorded_dtypes(options, existing)
        needs_weights = bool(existing) or not options.dry_run
        checkpoint = Checkpoint.find(options.model, weights=needs_weights)
        layers = parse_indices(options.layers, checkpoint.text_config.num_hidden_layers)
        engine: Engine = TorchEngine(checkpoint, options, choice)
        tokenizer = load_tokenizer(options.tokenizer or checkpoint.folder)
        with writing_to(folder):
            plan = stage_plan(folder, tokenizer, choice, _limits(checkpoint, options))
        recipe = {
            "weights": checkpoint.fingerprint() if needs_weights else None,
            "config": checkpoint.config_hash(),
            "token_ids": plan.token_ids,
            "tokens": str(choice),
            "sites": sorted(set(split_words(options.sites))),
            "layers": layers,
            "dtype": engine.dtype,
            "store_dtype": engine.store_dtype,
            "engine": options.engine,
        }
        if existing:
            check_recipe(existing, recipe)
            run = replace(existing, dataset=dataset.id, plan=plan.id)
        else:
            layout = Layout.even(plan.n_rows, _rows_per_part(plan, options.part_tokens), engine.arrays())
            run = Run(options.run, checkpoint.name, dataset.id, plan.id, recipe, layout, engine.arrays())
        draft = Draft(dataset, plan, folder)
        summary = summarise(store, run, draft)
        if options.dry_run:
            return summary
        check_space(store, summary)
        if summary.n_parts_to_do:
            engine.load()
            if checkpoint.fingerprint() != recipe["weights"]:
                raise Error(f"The weights of {checkpoint.name} changed while they were loading. Run the command again.")
        if run != existing:
            run = publish(store, run, draft)
    if summary.n_parts_to_do:
        _compute(store, run, plan, engine, options.progress)
    seal(store, run)
    return replace(summary, complete=True)


def _with_recorded_dtypes(options: IngestOptions, run: Run) -> IngestOptions:
    """A resumed run keeps its types, though the default differs between devices."""
    dtype = options.dtype or run.recipe.get("dtype")
    recorded = run.recipe.get("store_dtype") if dtype == run.recipe.get("dtype") else None
    return replace(options, dtype=dtype, store_dtype=options.store_dtype or recorded)


def _limits(checkpoint: Checkpoint, options: IngestOptions) -> Limits:
    context = getattr(checkpoint.text_config, "max_position_embeddings", None)
    if context and (options.max_tokens or 0) > context:
        raise Error(f"max_tokens is {options.max_tokens:,}, and {checkpoint.name} reads at most {context:,}. Lower it.")
    return Limits(options.max_tokens or context, options.truncate, checkpoint.text_config.vocab_size)


def _rows_per_part(plan: Plan, part_tokens: int | None) -> int:
    # A prompt that straddles two parts is computed in both, so a part spans many prompts.
    tokens = part_tokens or max(_PART_TOKENS, 16 * plan.longest, plan.n_tokens // 1024)
    return math.ceil(tokens * plan.n_rows / plan.n_tokens)


def _compute(store: Store, run: Run, plan: Plan, engine: Engine, progress: bool) -> None:
    reader = PlanReader(store.root / "plans" / run.plan, plan.longest)
    tokens_per_row = plan.n_tokens / plan.n_rows
    row_bytes = sum(array.row_bytes for array in run.arrays)
    # Enough rows to fill a few batches, if memory allows.
    window_bytes = min(max(4 * engine.batch_tokens / tokens_per_row * row_bytes, _WINDOW_BYTES[0]), _WINDOW_BYTES[1])
    committed = store.committed_parts(run)
    rows_before = sum(len(run.layout.rows(part)) for part in committed)
    n_rows = 0
    with (
        showing_progress(run.name, round(rows_before * tokens_per_row), plan.n_tokens, progress) as update,
        writing(store, run) as writer,
    ):
        for part in range(run.layout.n_parts):
            rows = range(0) if store.is_committed(run, part) else run.layout.rows(part)
            for first_row, work in reader.windows(rows, math.ceil(window_bytes / row_bytes)):

                def advance(share: float, before: int = n_rows, size: int = work.n_rows) -> None:
                    update((before + share * size) * tokens_per_row)

                writer.write(first_row, engine.compute(work, advance))
                n_rows += work.n_rows
