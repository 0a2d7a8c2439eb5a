"""From one call to its runs: a request for each checkpoint, each with a name of its own."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from typing import Any

from actdb._util.errors import Error, listing
from actdb.ingest.loaded import is_in_memory
from actdb.ingest.models.checkpoint import Checkpoint, timeline
from actdb.ingest.models.in_memory import InMemory, in_memory
from actdb.ingest.models.model import Model
from actdb.ingest.options import IngestOptions, RunOptions, SweepOptions, as_list, parse_tags
from actdb.store.contents.runs import check_room, check_run_name

_FIELD = re.compile(r"\{(\w+)\}")


@dataclass(frozen=True)
class Request:
    name: str
    prompts: Any
    checkpoint: Model
    options: IngestOptions
    step: int | None
    tags: dict[str, Any]
    sweep: SweepOptions | None


def requests_for(prompts: Any, options: RunOptions, known: dict[str, str] | None = None) -> list[Request]:
    """`known` are further fields for the names, from a job file."""
    sweep = options if isinstance(options, SweepOptions) else None
    if not isinstance(options, IngestOptions):
        shared = {field.name: getattr(options, field.name) for field in fields(RunOptions)}
        options = IngestOptions(**shared, sites="none")
    wants_one = options.run is not None and not re.search(r"\{(checkpoint|step)\}", options.run)
    models: list[Any] = []
    for given in options.models:
        models += [given] if is_in_memory(given) else timeline(given, wants_one=wants_one)
    check_room(len(models))
    defaults = ("sweep", "sweep-{checkpoint}") if sweep else ("base", "{checkpoint}")
    template = options.run or defaults[len(models) > 1]
    if isinstance(prompts, Iterator) and len(models) > 1:
        prompts = list(prompts)  # each tokenizer may have to read them
    found = []
    for model in models:
        eager = len(models) == 1 and known is None and not options.dry_run
        checkpoint: Model
        if is_in_memory(model):
            checkpoint = held = in_memory(model)
            held.check_options(options)
            device: Any = str(held.device)
        else:
            checkpoint, device = Checkpoint.find(model, options.base_model, weights=eager), options.device
        tags = parse_tags(options.tag)
        step = tags.pop("step", checkpoint.step)
        values = {"checkpoint": checkpoint.name, "step": step, **tags, **(known or {})}
        name = _filled(template, values)
        check_run_name(name)
        # So that each checkpoint can draw on a run of its own.
        edits = [_with_donor(edit, values) for edit in as_list(options.edit)]
        own = replace(options, edit=edits, device=device)
        found.append(Request(name, prompts, checkpoint, own, step, tags, sweep))
    return found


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
            raise Error(
                f"{count} runs would be named {name!r}, of the checkpoints {listing(checkpoints, 4)}. Put what "
                "differs into the name, as in --run '{checkpoint}', or ingest like-named folders one at a time."
            )


def _with_donor(edit: Any, values: dict[str, Any]) -> Any:
    if not isinstance(edit, str):
        return edit
    return re.sub(r"(?<=:from=)[^:]+", lambda match: _filled(match[0], values), edit)


def _filled(template: str, values: dict[str, Any]) -> str:
    def value(match: re.Match[str]) -> str:
        if values.get(match[1]) is None:
            present = [name for name, value in values.items() if value is not None]
            raise Error(f"{template!r} needs a {match[1]}, and {values['checkpoint']} has only {listing(present)}.")
        return str(values[match[1]])

    return _FIELD.sub(value, template)
