"""Turning an options dataclass into flags, so that each flag is the Python keyword of the same name."""

import inspect
import re
import typing
from collections.abc import Callable
from dataclasses import MISSING, fields
from typing import Annotated, Any

import typer

from actdb._util.errors import Error
from actdb.ingest.options import as_list

Command = Callable[..., None]
_NUMBER_LISTS = ("C", "alpha", "shrinkage")
_LISTS = ("by", "statistics", "balance", "order")
_REPEATED = ("--model", "--edit", "--tag", "--heads")


def with_flags(options: type) -> Callable[[Command], Command]:
    """Give a command that takes `**options` one flag for each field."""
    hints = typing.get_type_hints(options, include_extras=True)

    def decorate(command: Command) -> Command:
        parameters = [p for p in inspect.signature(command).parameters.values() if p.kind != p.VAR_KEYWORD]
        for field in fields(options):
            type_, help_ = typing.get_args(hints[field.name])
            type_ = type_ if type_ in (bool, int, float, int | None, float | None) else str | None
            flag, default = "--" + field.name.replace("_", "-"), field.default
            if flag in _REPEATED and "Iterable" in str(hints[field.name]):
                type_, help_ = list[str] | None, f"{help_} May be repeated."
                default = default if default is MISSING else list(as_list(default)) or None
            elif default == () and field.name not in _LISTS:
                default = None
            if field.name in (*_LISTS, *_NUMBER_LISTS) and default is not None:
                default = ",".join(default) if isinstance(default, tuple) else str(default)
            flag += f"/--no-{flag[2:]}" * (default is True)
            help_ += " Separate several with commas." * (field.name in _LISTS)
            option = typer.Option(flag, help=help_, show_default=bool(default))
            annotation = Annotated[type_, option]  # type: ignore[valid-type]
            default = inspect.Parameter.empty if default is MISSING else default
            parameters.append(
                inspect.Parameter(field.name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)
            )

        def run(**values: Any) -> None:
            command(**{name: _parsed(name, value) for name, value in values.items()})

        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        run.__name__, run.__doc__ = command.__name__, command.__doc__
        return run

    return decorate


def refuse_repeats(words: list[str]) -> None:
    """The parser would keep the last one, and say nothing."""
    flags = [word.partition("=")[0] for word in words if re.match(r"--[A-Za-z][\w-]*(=|$)", word)]
    for flag in (flag for flag in flags if flags.count(flag) > 1 and flag not in _REPEATED):
        raise Error(f"{flag} is given twice. Give it once: separate a list with commas, and join conditions with AND.")


def _parsed(name: str, value: Any) -> Any:
    if name == "template" and value:  # a shell passes these on as they are typed
        return re.sub(r"\\([nt\\])", lambda match: {"n": "\n", "t": "\t"}.get(match[1], "\\"), value)
    if name in _NUMBER_LISTS:
        try:
            return [float(item) for item in split_list(value)]
        except ValueError:
            raise Error(f"--{name} cannot be {value!r}. Give numbers, separated by commas.") from None
    return split_list(value) if name in _LISTS and value is not None else value


def split_list(text: str) -> list[str]:
    """Split at the commas that lie outside brackets and quotes."""
    items, depth, quote = [""], 0, ""
    for char in text:
        if quote or char in "'\"":
            quote = "" if char == quote else quote or char
        else:
            depth += (char in "([{") - (char in ")]}")
        if char == "," and not depth and not quote:
            items.append("")
        else:
            items[-1] += char
    return [item.strip() for item in items if item.strip()]
