"""How large a run's work is once prompts share their prefixes, and how it divides into parts."""

import math
from dataclasses import replace

import numpy as np

from actdb.ingest.engines.hf.forward.prefixes import count_prefixes
from actdb.ingest.engines.interface import Setup
from actdb.ingest.plans.work import PlanReader
from actdb.ingest.staging.stager import StagedRun
from actdb.store.format.records import ArraySpec, FeatureSet, Layout, most_part_rows

# A part is a few seconds' work, since each commit waits for the disk several times.
_PART_NODES = {"cpu": 1 << 16, "gpu": 1 << 18}
_SWEEP_TOKENS = 1 << 12  # of prompts whose lower layers are held at a time
_PART_ESTIMATES = 1 << 25  # which are in memory until the part is committed
_MOST_PART_BYTES = 2 << 30
_LEAST_PROMPTS = 16  # in a part, since a prompt that straddles two parts is computed in both
_MOST_PARTS = 1024
_SAMPLE_TOKENS = 1 << 17
_MOST_SHARING = 64  # tokens for each computed one, since a sample may overstate it


def count_nodes(staged: StagedRun) -> int:
    """About how many tokens are computed, by samples from the plan's start and middle."""
    plan, options = staged.draft.plan, staged.request.options
    if plan.n_tokens <= _PART_NODES["cpu"] or staged.trials or not options.pack or options.engine != "torch":
        return plan.n_tokens
    reader = PlanReader(staged.draft.folder, plan.longest, scored=False, skip_special=False)
    n_rows, n_tokens, n_nodes = math.ceil(_SAMPLE_TOKENS * plan.n_rows / plan.n_tokens), 0, 0
    for start in (0, plan.n_rows // 2):
        _, work = next(reader.windows(range(start, plan.n_rows), n_rows, _SAMPLE_TOKENS))
        starts, stops = work.bounds[:-1], work.bounds[1:]
        is_packed = stops - starts <= staged.request.checkpoint.plain_attention_length
        n_nodes += count_prefixes(work.token_ids, starts[is_packed], stops[is_packed])
        n_nodes += int(np.sum((stops - starts)[~is_packed]))
        n_tokens += len(work.token_ids)
    return math.ceil(plan.n_tokens * max(n_nodes / n_tokens, 1 / _MOST_SHARING))


def most_tokens(staged: StagedRun) -> int:
    """About the most that one pass could hold, if batches had no limit."""
    options, n_prompts = staged.request.options, staged.draft.dataset.n_prompts
    n_later = n_prompts * (options.generate or 0) * (staged.setup.sampling.n_samples if staged.setup.sampling else 1)
    n_tried = 0 if staged.setup.is_estimated else len(staged.trials)
    return (staged.draft.plan.n_tokens + n_later) * (1 + len(options.scored)) * (1 + n_tried)


def lay_out_parts(
    staged: StagedRun,
    setup: Setup,
    arrays: tuple[ArraySpec, ...],
    sets: tuple[FeatureSet, ...],
    n_groups: int,
    *,
    on_gpu: bool,
) -> Layout:
    """A sweep has each stretch of the plan once for each of its `n_groups` groups of variants."""
    plan = staged.draft.plan
    row_tokens = plan.n_tokens / plan.n_rows
    row_bytes = sum(array.row_bytes for array in arrays) or 1
    by_time = _PART_NODES["gpu" if on_gpu else "cpu"] * plan.n_tokens / setup.n_nodes
    by_size = _MOST_PART_BYTES / row_bytes * row_tokens
    least = max(_PART_NODES["cpu"], _LEAST_PROMPTS * plan.longest, plan.n_tokens // _MOST_PARTS)
    usual = _SWEEP_TOKENS if staged.trials else max(least, min(by_time, by_size))
    if sets:
        usual = min(usual, max(most_part_rows(sets) * row_tokens, 4 * plan.longest))
    if setup.is_estimated:
        n_estimates = sum(trial.place.n_units or 1 for trial in staged.trials)
        usual = min(usual, max(1, _PART_ESTIMATES // n_estimates) * row_tokens)
    if setup.attention:
        usual = min(usual, setup.attention.most_part_rows(plan.longest) * row_tokens)
    n_tokens = staged.request.options.part_tokens or usual
    if setup.sampling:  # whose work is mostly the tokens that it draws
        n_drawn = setup.sampling.n_samples * setup.sampling.max_new_tokens
        n_tokens = (staged.request.options.part_tokens or _PART_NODES["gpu" if on_gpu else "cpu"]) / (
            1 + n_drawn / row_tokens
        )
    layout = Layout.even(plan.n_rows, math.ceil(n_tokens * plan.n_rows / plan.n_tokens), arrays)
    return replace(layout, n_rows=layout.n_parts * n_groups * layout.rows_per_part) if staged.trials else layout
