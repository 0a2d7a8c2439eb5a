"""From one call to its runs: a request for each checkpoint, each with a name of its own."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from typing import Any

from actdb._util.errors import Error, listing
from actdb._util.spelling import option
from actdb.ingest.loaded import is_in_memory
from actdb.ingest.models.checkpoint import Checkpoint, timeline
from actdb.ingest.models.in_memory import InMemory, in_memory
from actdb.ingest.models.model import Model
from actdb.ingest.options import IngestOptions, RunOptions, SampleOptions, Sampling, SweepOptions
from actdb.ingest.parsing import as_list, parse_tags
from actdb.store.contents.runs import check_room, check_run_name

_FIELD = re.compile(r"\{(\w+)\}")


@dataclass(frozen=True)
class Request:
    """One run that the user asked for, before its prompts are read."""

    name: str
    prompts: Any
    checkpoint: Model
    options: IngestOptions
    step: int | None
    tags: dict[str, Any]
    sweep: SweepOptions | None
    reading: "Request | None" = None  # of a run that draws replies: the run that will read them

    @property
    def sampling(self) -> Sampling | None:
        options = (self.reading or self).options
        return options.sampling if isinstance(options, SampleOptions) else None

    def drawing(self) -> "Request":
        """The run that draws a sampled run's replies, and is removed once they are read."""
        assert self.sampling
        given = {field.name: getattr(self.options, field.name) for field in fields(RunOptions)}
        given |= {name: getattr(self.options, name) for name in ("engine", "tensor_parallel", "dry_run")}
        given |= {"sites": "none", "generate": self.sampling.max_new_tokens, "score": (), "predictions": False}
        return replace(self, name=f"{self.name}/draws", options=IngestOptions(**given), tags={}, reading=self)


def requests_for(prompts: Any, options: RunOptions, known: dict[str, str] | None = None) -> list[Request]:
    """`known` has further fields for the runs' names, such as `dataset`. Only a job file gives it."""
    sweep = options if isinstance(options, SweepOptions) else None
    if not isinstance(options, IngestOptions):  # a sweep is an ingest that keeps no vectors
        shared = {field.name: getattr(options, field.name) for field in fields(RunOptions)}
        options = IngestOptions(**shared, sites="none")
    models = _models(options)
    check_room(len(models))
    kind = "sweep" if sweep else "samples" if isinstance(options, SampleOptions) else None
    if options.run:
        template = options.run
    elif len(models) > 1:
        template = f"{kind}-{{checkpoint}}" if kind else "{checkpoint}"
    else:
        template = kind or "base"
    if isinstance(prompts, Iterator) and len(models) > 1:
        prompts = list(prompts)  # each tokenizer may have to read them
    # With several runs, each model's weights are fetched only when its turn comes.
    fetch_now = len(models) == 1 and known is None and not options.dry_run
    requests = []
    for model in models:
        checkpoint: Model
        if is_in_memory(model):
            held = in_memory(model)
            held.check_options(options)
            checkpoint = held
            device: Any = str(held.device)
        else:
            checkpoint = Checkpoint.find(model, options.base_model, weights=fetch_now)
            device = options.device
        tags = parse_tags(options.tag)
        step = tags.pop("step", checkpoint.step)
        values = {"checkpoint": checkpoint.name, "step": step, **tags, **(known or {})}
        name = filled(template, values)
        check_run_name(name)
        edits = [_with_donor(edit, values) for edit in as_list(options.edit)]
        run_options = replace(options, edit=edits, device=device)
        requests.append(Request(name, prompts, checkpoint, run_options, step, tags, sweep))
    return requests


def _models(options: IngestOptions) -> list[Any]:
    """The models given, with each Trainer's folder replaced by its checkpoints."""
    wants_one = options.run is not None and not re.search(r"\{(checkpoint|step)\}", options.run)
    models: list[Any] = []
    for given in options.models:
        if is_in_memory(given):
            models.append(given)
        else:
            models += timeline(given, wants_one=wants_one)
    return models


def check_distinct(requests: list[Request]) -> None:
    for name, count in Counter(request.name for request in requests).items():
        if count > 1:
            models = [request.checkpoint for request in requests if request.name == name]
            checkpoints = [model.name for model in models]
            if len(set(checkpoints)) < count and any(isinstance(model, InMemory) for model in models):
                raise Error(
                    f"{count} runs would be named {name!r}, since a model in memory is named after where it was "
                    "loaded from, or else its class. Give each model a call of its own, with its own run=."
                )
            example = option("run", "{checkpoint}")
            raise Error(
                f"{count} runs would be named {name!r}, of the checkpoints {listing(checkpoints, 4)}. Put what "
                f"differs into the name, as in {example}, or ingest like-named folders one at a time."
            )


def _with_donor(edit: Any, values: dict[str, Any]) -> Any:
    """Fill in the fields of an edit's `from=`, so that each checkpoint can have a donor of its own."""
    if not isinstance(edit, str):
        return edit
    return re.sub(r"(?<=:from=)[^:]+", lambda match: filled(match[0], values), edit)


def filled(template: str, values: dict[str, Any]) -> str:
    def value(match: re.Match[str]) -> str:
        if values.get(match[1]) is None:
            present = [name for name, value in values.items() if value is not None]
            raise Error(f"{template!r} needs a {match[1]}, and {values['checkpoint']} has only {listing(present)}.")
        return str(values[match[1]])

    return _FIELD.sub(value, template)
