"""The part of the vLLM engine that lives in vLLM's workers: hooks that choose and pool rows on the device.

vLLM reorders requests and cuts prompts across steps, so each step's tokens are named by request and position.
Work travels as files, and so do rows from another process: between processes, a call's result loses its types.
"""

import inspect
import json
import os
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from actdb._util.arrays import expand_ranges
from actdb._util.devices import send
from actdb.ingest.engines.rows import Collect, RowCollector
from actdb.ingest.models.anatomy import Tap
from actdb.ingest.models.hooks import first_of


class Extension:
    """vLLM makes this a base class of its worker."""

    model_runner: Any
    rank: int
    _actdb_recorders: "list[Recorder]"  # vLLM never calls an `__init__` of ours

    def actdb_begin(self, folders: list[str]) -> None:
        """Each folder has one request for rows."""
        self._actdb_recorders = [Recorder(self.model_runner, Path(folder), self.rank) for folder in folders]

    def actdb_end(self) -> str:
        """What went wrong, if anything did."""
        faults = [recorder.finish() for recorder in reversed(self._actdb_recorders)]
        return next(filter(None, faults), "")

    def actdb_process(self) -> int:
        return os.getpid()

    def actdb_take_rows(self) -> list[Tensor]:
        """For a caller in this process, with no copy."""
        return [rows for recorder in self._actdb_recorders for rows in recorder.take_rows()]

    def actdb_save_rows(self, path: str) -> None:
        if rows := self.actdb_take_rows():
            safetensors.torch.save_file({str(i): values.cpu() for i, values in enumerate(rows)}, path)


class Recorder:
    def __init__(self, runner: Any, folder: Path, rank: int) -> None:
        request = json.loads((folder / "request.json").read_text())
        with np.load(folder / "work.npz") as work:
            self._token_ids, self._bounds = work["token_ids"], work["bounds"]
            self._rows = RowCollector(
                [Tap(**tap) for tap in request["taps"]],
                work["starts"],
                work["stops"],
                request["pooling"],
                work["skipped"],
            )
        # Every rank holds the whole residual stream, so one keeps it.
        self._keeps = rank == 0
        # Each token's place among those wanted, until it has been read: a preempted request is computed again.
        self._unread = np.full(len(self._token_ids), -1)
        self._unread[self._rows.tokens] = np.arange(len(self._rows.tokens))
        self._counts = dict.fromkeys(self._rows.taps, 0)
        self._step: tuple[Collect, int] | None = None
        self._faults: list[str] = []
        self._mismatches: list[Tensor] = []  # one for each step, read at the end so that no step waits for the GPU
        self._stack = ExitStack()
        modules = dict(runner.get_model().named_modules())
        for tap in self._rows.taps:
            found = [module for name, module in modules.items() if name.partition(".")[2] == tap.module]
            if len(found) != 1:
                self._faults.append(f"its model has no module {tap.module!r}")
            elif tap.is_input:
                self._stack.enter_context(
                    found[0].register_forward_pre_hook(partial(self._before, tap), with_kwargs=True)
                )
            else:
                self._stack.enter_context(found[0].register_forward_hook(partial(self._after, tap)))
        self._stack.callback(setattr, runner, "prepare_inputs", runner.prepare_inputs)
        runner.prepare_inputs = partial(self._prepare, runner.prepare_inputs)

    def _prepare(self, prepare: Any, *args: Any, **kwargs: Any) -> Any:
        batch = prepare(*args, **kwargs)
        # vLLM adds "-<hex>" to the ids that it is given.
        prompts = np.array([int(name.partition("-")[0]) for name in batch.req_ids])
        starts = self._bounds[prompts] + batch.num_computed_tokens_np[: len(prompts)]
        tokens, owners = expand_ranges(starts, starts + np.diff(batch.query_start_loc_np[: len(prompts) + 1]))
        nodes = np.flatnonzero(tokens < self._bounds[prompts + 1][owners])
        device = batch.input_ids.device
        given, expected = batch.input_ids[send(nodes, device)], send(self._token_ids[tokens[nodes]], device)
        self._mismatches.append((given != expected).any())
        nodes = nodes[self._unread[tokens[nodes]] >= 0]
        self._step = self._rows.collector(nodes, self._unread[tokens[nodes]], device), len(nodes)
        self._unread[tokens[nodes]] = -1
        return batch

    def _before(self, tap: Tap, module: Any, args: Any, kwargs: Any) -> None:
        if tap.site != "resid_pre":
            return self._read(tap, args[0])
        given = inspect.signature(module.forward).bind_partial(*args, **kwargs).arguments
        return self._read(tap, given["hidden_states"] if "hidden_states" in given else args[0], given.get("residual"))

    def _after(self, tap: Tap, module: Any, args: Any, output: Any) -> None:
        # Some blocks leave their last addition to the next one's norm, and return both terms.
        is_pair = tap.site == "resid_post" and isinstance(output, tuple) and len(output) == 2
        self._read(tap, first_of(output), output[1] if is_pair else None)

    def _read(self, tap: Tap, value: Tensor, residual: Tensor | None = None) -> None:
        """Rows are copied now: vLLM's norms overwrite their inputs."""
        if value.shape[-1] != tap.width:
            from vllm.distributed import tensor_model_parallel_all_gather

            value = tensor_model_parallel_all_gather(value.contiguous())  # each rank has some heads or neurons
        if self._keeps and self._step:
            value = value if residual is None else value + residual
            self._step[0](tap, value.reshape(-1, value.shape[-1]))
            self._counts[tap] += self._step[1]

    @torch.inference_mode()
    def finish(self) -> str:
        self._stack.close()
        if not self._keeps:
            return ""
        if self._mismatches and torch.stack(self._mismatches).any():
            self._faults.append("a step's tokens were not where its batch said")
        for tap, count in self._counts.items():
            if count != len(self._rows.tokens):
                self._faults.append(f"it gave {count:,} of {len(self._rows.tokens):,} tokens at {tap.site} {tap.layer}")
        return next(iter(self._faults), "")

    def take_rows(self) -> list[Tensor]:
        """Once, after `finish` has found no fault. Only the first rank has any."""
        return self._rows.finished() if self._keeps else []
