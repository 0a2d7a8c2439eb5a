"""Ingesting from a transformers Trainer's model while it trains. `Database.callback` makes the callback."""

import os
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from actdb._util.errors import Error, check_count, first_line, listing, notify
from actdb._util.options import build_options
from actdb.ingest.loaded import LoadedModel
from actdb.ingest.models.in_memory import check_whole, in_memory
from actdb.ingest.models.known_folders import Folders, recall_folders
from actdb.ingest.options import IngestOptions
from actdb.ingest.parsing import parse_tags
from actdb.ingest.prompts.sources import expand
from actdb.ingest.staging.request import filled
from actdb.store.contents.runs import check_run_name
from actdb.store.format.records import Run
from actdb.store.store import Store


class IngestCallback(transformers.TrainerCallback):  # type: ignore[misc]
    """Makes a run before the first step, after every `every` steps, and at the end."""

    def __init__(
        self, store: Store, ingest: Callable[..., object], prompts: Any, every: int, options: dict[str, Any]
    ) -> None:
        check_count("every", every)
        if "model" in options:
            raise Error("A callback takes the model from its Trainer. Leave out model=.")
        if isinstance(prompts, str | os.PathLike):
            expand(prompts)  # refuses a file that is not there
        self._store, self._ingest, self._every = store, ingest, every
        # Whatever can be read only once becomes a list, since each capture reads it.
        self._prompts = list(prompts) if isinstance(prompts, Iterator) else prompts
        checked = build_options(IngestOptions, {"model": "", "progress": False, **options})
        self._options = {name: getattr(checked, name) for name in ("progress", *options)}
        self._template, self._tags = checked.run or "step{step}", parse_tags(checked.tag)
        if "step" in self._tags:
            raise Error("A callback sets the tag step itself. Leave it out.")
        if self._name(1) == self._name(2):
            raise Error(f"run cannot be {checked.run!r}, which names every step alike. Add the step: 'step{{step}}'")
        self._first_step = 0  # above 0 in a resumed training
        self._tried: set[int] = set()

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        # On every rank, or the others would wait for the one that has stopped.
        check_whole(given["model"], "the Trainer's model", is_sharded=bool(args.fsdp))
        self._first_step, self._tried = state.global_step, set()
        if not state.is_world_process_zero:
            return
        step, runs = state.global_step, {}
        with self._as_warning(step):
            runs = self._runs()
        in_the_way = [run.name for at, run in runs.items() if at > step and not self._is_abandoned(run, args)]
        if in_the_way and not self._options.get("replace"):
            notify(
                f"The store has runs {listing(in_the_way, 4)} from an earlier training. They are kept, so other "
                "weights cannot be ingested under those names. Give the callback another run=, or replace=True."
            )
        # A resumed training has taken its first step already.
        if step % self._every == 0 or step in runs or not runs:
            self._capture(step, args, state, given)

    def on_step_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        # The last step is taken here, since by `on_train_end` the Trainer may have loaded an earlier one.
        if state.global_step % self._every == 0 or state.global_step >= state.max_steps:
            self._capture(state.global_step, args, state, given)

    def on_train_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        has_gone_back = args.load_best_model_at_end and state.best_model_checkpoint
        step = int(state.best_model_checkpoint.rpartition("-")[2]) if has_gone_back else state.global_step
        self._capture(step, args, state, given)
        left = []
        with self._as_warning(step):
            left = [run.name for at, run in self._runs().items() if at > self._first_step and at not in self._tried]
        if left and state.is_world_process_zero:
            notify(
                f"Runs {listing(left, 4)} are left from an earlier training, and a comparison would take them for "
                "steps of this one. Remove them, or name the runs to compare."
            )

    def _capture(self, step: int, args: Any, state: Any, given: dict[str, Any]) -> None:
        if not state.is_world_process_zero or step in self._tried:
            return
        self._tried.add(step)
        with self._as_warning(step):
            model = in_memory(given["model"])
            if step:
                model.name = _checkpoint_name(args, step)
                model.own_folders[:0] = _saved_folders(args, step)
            options = self._options | {"run": self._name(step), "tag": self._tags | {"step": step}}
            if options.get("tokenizer") is None:
                processor = given.get("processing_class")
                options["tokenizer"] = getattr(processor, "tokenizer", processor)
            earlier = self._runs().get(step)
            if earlier and self._is_abandoned(earlier, args):
                options["replace"] = True
            with _keeping_random_state(model.device):
                self._ingest(self._prompts, LoadedModel(model), **options)

    def _name(self, step: int) -> str:
        if "{checkpoint}" in self._template:
            raise Error(f"run cannot be {self._template!r} in a callback. Name its runs by {{step}} and tags.")
        name = filled(self._template, {"checkpoint": "a callback", **self._tags, "step": step})
        check_run_name(name)
        return name

    def _runs(self) -> dict[int, Run]:
        """The store's runs that have this callback's names, by step."""
        runs = sorted(self._store.contents().runs.values(), key=lambda run: run.step or 0)
        return {run.step: run for run in runs if run.step is not None and run.name == self._name(run.step)}

    def _is_abandoned(self, run: Run, args: Any) -> bool:
        """Whether this training made the run, past the checkpoint that it has now gone back to.

        Those steps are taken again, and on a GPU they seldom give the very same weights.
        """
        step = run.step or 0
        if not 0 < self._first_step < step or run.checkpoint != _checkpoint_name(args, step):
            return False
        # Two trainings' folders may have one name. If the run was made on this machine, its whole path is known.
        folders = recall_folders(str(run.recipe.get("weights")))
        return not folders or _saved_folders(args, step)[0] in folders

    @contextmanager
    def _as_warning(self, step: int) -> Iterator[None]:
        """Whatever goes wrong, the training is worth more than one run."""
        try:
            yield
        except Exception as error:
            reason = str(error) if isinstance(error, Error) else f"{type(error).__name__}: {first_line(error)}"
            notify(f"Step {step:,} was not ingested, and the training goes on. {reason}")


def _checkpoint_name(args: Any, step: int) -> str:
    """As an ingest of the Trainer's folder would name it."""
    return f"{Path(os.path.abspath(args.output_dir)).name}/checkpoint-{step}"  # noqa: PTH100 (a link keeps its name)


def _saved_folders(args: Any, step: int) -> list[Folders]:
    """Where the Trainer saves this step and its final model, if it does, and so where a head may be found later."""
    folder = Path(args.output_dir).resolve()
    return [(str(folder / f"checkpoint-{step}"), None), (str(folder), None)]


@contextmanager
def _keeping_random_state(device: torch.device) -> Iterator[None]:
    """A model or its hooks may draw random numbers even in eval mode. The training must not see that."""
    of_python, of_numpy = random.getstate(), np.random.get_state()
    on_gpu = device.type == "cuda"
    try:
        with torch.random.fork_rng([device] if on_gpu else [], device_type="cuda"):
            yield
    finally:
        random.setstate(of_python)
        np.random.set_state(of_numpy)
