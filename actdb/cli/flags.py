"""Turning an options dataclass into flags, so that each flag is the Python keyword of the same name."""

import inspect
import re
import typing
from collections.abc import Callable, Collection
from dataclasses import MISSING, Field, fields
from typing import Annotated, Any

import typer

from actdb._util.errors import Error
from actdb.ingest.parsing import as_list

Command = Callable[..., None]
_NUMBER_LISTS = ("C", "alpha", "shrinkage", "hidden")
_LISTS = ("by", "statistics", "balance", "order", "per")
_REPEATED = ("--model", "--edit", "--tag", "--heads", "--measure", "--encode")


def with_flags(options: type, without: Collection[str] = ()) -> Callable[[Command], Command]:
    """Give a command that takes `**options` one flag for each field."""
    hints = typing.get_type_hints(options, include_extras=True)

    def decorate(command: Command) -> Command:
        parameters = [p for p in inspect.signature(command).parameters.values() if p.kind != p.VAR_KEYWORD]
        parameters += [_parameter(field, hints[field.name]) for field in fields(options) if field.name not in without]

        def run(**values: Any) -> None:
            command(**{name: _parsed(name, value) for name, value in values.items()})

        # Typer reads a command's flags from these.
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        run.__name__, run.__doc__ = command.__name__, command.__doc__
        return run

    return decorate


def _parameter(field: Field[Any], hint: Any) -> inspect.Parameter:
    """The keyword from which Typer makes a field's flag. `hint` is `Annotated[type, help]`."""
    type_, help_ = typing.get_args(hint)
    if type_ not in (bool, int, float, int | None, float | None):
        type_ = str | None  # `_parsed`, or the options themselves, make sense of the text
    flag = "--" + field.name.replace("_", "-")
    default = field.default
    if flag in _REPEATED and "Iterable" in str(hint):
        type_ = list[str] | None
        help_ += " May be repeated."
        if default is not MISSING:
            default = list(as_list(default)) or None
    elif default == () and field.name not in _LISTS:
        default = None
    if field.name in (*_LISTS, *_NUMBER_LISTS) and default is not None:
        default = ",".join(map(str, default)) if isinstance(default, tuple) else str(default)
    if default is True:
        flag += f"/--no-{flag[2:]}"
    if field.name in _LISTS:
        help_ += " Separate several with commas."
    option = typer.Option(flag, help=help_, show_default=bool(default))
    return inspect.Parameter(
        field.name,
        inspect.Parameter.KEYWORD_ONLY,
        default=inspect.Parameter.empty if default is MISSING else default,
        annotation=Annotated[type_, option],
    )


def refuse_repeats(words: list[str]) -> None:
    """Of a flag that is given twice, the parser would keep the last value and say nothing."""
    flags = [word.partition("=")[0] for word in words if re.match(r"--[A-Za-z][\w-]*(=|$)", word)]
    for flag in flags:
        if flags.count(flag) > 1 and flag not in _REPEATED:
            raise Error(
                f"{flag} is given twice. Give it once: separate a list with commas, and join conditions with AND."
            )


def _parsed(name: str, value: Any) -> Any:
    if name == "template" and value:  # a shell passes \n and \t on as two characters each
        return re.sub(r"\\([nt\\])", lambda match: {"n": "\n", "t": "\t"}.get(match[1], "\\"), value)
    if name in _NUMBER_LISTS:
        try:
            return [(int if name == "hidden" else float)(item) for item in split_list(value)]
        except ValueError:
            raise Error(f"--{name} cannot be {value!r}. Give numbers, separated by commas.") from None
    return split_list(value) if name in _LISTS and value is not None else value


def split_list(text: str) -> list[str]:
    """Split at the commas that lie outside brackets and quotes."""
    items = [""]
    depth = 0
    quote = ""  # the one that is open
    for char in text:
        if quote:
            if char == quote:
                quote = ""
        elif char in "'\"":
            quote = char
        elif char in "([{":
            depth += 1
        elif char in ")]}":
            depth -= 1
        if char == "," and not depth and not quote:
            items.append("")
        else:
            items[-1] += char
    return [item.strip() for item in items if item.strip()]
