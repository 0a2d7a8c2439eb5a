"""Resuming a run whose first parts were never audited, and may be wrong. Right rows must not join wrong ones."""

import math
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import torch

from actdb._util.errors import Error
from actdb._util.spelling import how_to_remove, option
from actdb.ingest.engines.interface import Engine
from actdb.ingest.engines.precision import row_errors
from actdb.ingest.workers.task import PartWindow, Task
from actdb.store.files import open_parquet
from actdb.store.format.arrays import value_arrays
from actdb.store.format.encodings import decode
from actdb.store.format.parts import Block
from actdb.store.format.records import Audit, Run
from actdb.store.format.tables import table_path
from actdb.store.store import Store

# How much of a part is computed again.
_N_TOKENS = 4096
_LEAST_ROWS = 32
_QUANTILE = 0.9  # of the errors, since rounding alone can throw a few rows far
_FLOOR = 0.005
_TIMES_ROUNDING = 4
_LOGPROB_TOLERANCE = 0.01


def parts_without_audit(store: Store, run: Run) -> tuple[int, ...]:
    """The parts that a release without audits committed."""
    if run.recipe.get("engine") != "torch":
        return ()
    parts = sorted(store.committed_parts(run))
    audits = store.read_each(lambda part: Audit.of_commit(store.folder(run) / "commits" / str(part)), parts)
    return tuple(part for part, audit in zip(parts, audits, strict=True) if audit is None)


def unaudited_parts(store: Store, run: Run) -> tuple[int, ...]:
    """The committed parts of an unfinished run that must be held to today's values before it goes on."""
    found = parts_without_audit(store, run)
    if found and run.tables and run.recipe["dtype"] != "float32":
        raise _refusal(run, f"its {run.tables[0]} come from logits in {run.recipe['dtype']}, and now from float32")
    return found


def check_unaudited(engine: Engine, task: Task) -> None:
    """Compute the start of the first and the last such part again, and compare."""
    rounding = 0.0  # only the first window is sure to be audited
    for part in dict.fromkeys([task.unaudited[0], task.unaudited[-1]]):
        n_rows = math.ceil(_N_TOKENS * len(task.rows(part)) / task.n_tokens(part))
        for window in task.windows_of(part, max(n_rows, _LEAST_ROWS)):
            block = engine.start(engine.prepare(window.work, task.variants(part)), lambda share: None)()
            rounding = max(rounding, block.audit.rounding if block.audit else 0)
            if difference := next(_differences(task, window, block, rounding), None):
                raise _refusal(task.run, difference)
            # A model that limits its packs went wrong late in one, which may be anywhere in the part.
            if not task.source.model.largest_pack:
                break


def _differences(task: Task, window: PartWindow, block: Block, rounding: float) -> Iterator[str]:
    folder, rows = task.store.folder(task.run), window.first_row + np.arange(len(block))
    for array, values in zip(value_arrays(task.run, folder), block.values, strict=True):
        stored = np.concatenate([array.chunk(chunk, offsets)[offsets] for chunk, _, offsets in array.by_chunk(rows)])
        old, new = (torch.tensor(decode(own, array.spec.encoding)) for own in (stored, values))
        error = np.quantile(row_errors(old, new).numpy(), _QUANTILE, method="higher")
        if error > max(_FLOOR, _TIMES_ROUNDING * rounding):
            yield f"its rows at {array.spec.site} {array.spec.layer} are {error:.0%} from the right ones"
    for name, key in (("scores", "name"), ("predictions", "pos")):
        if len(block.tables.get(name, ())):
            with open_parquet(table_path(folder, name, window.part)) as file:
                before, now = _logprobs(file.read(), key), _logprobs(block.tables[name], key)
            errors = [abs(before[line] - value) / max(1, abs(value)) for line, value in now.items() if value]
            if errors and np.quantile(errors, _QUANTILE, method="higher") > _LOGPROB_TOLERANCE:
                yield f"its {name} are not the right ones"


def _logprobs(table: pa.Table, key: str) -> dict[tuple[object, ...], float]:
    return {(line["edit"], line["prompt_id"], line[key]): line["logprob"] for line in table.to_pylist()}


def _refusal(run: Run, reason: str) -> Error:
    return Error(
        f"Run {run.name!r} was begun by an earlier actdb, and cannot be resumed: {reason}.\n"
        f"Add {option('replace', True)}, choose another {option('run')}, or remove it with: {how_to_remove(run.name)}"
    )
