"""Options are declared once, as dataclass fields with an `Annotated` help text. Keywords and flags come from those."""

import difflib
import inspect
import typing
from collections.abc import Callable, Collection, Mapping
from dataclasses import MISSING, fields
from typing import Any, TypeVar

from actdb._util.errors import Error, listing

Options = TypeVar("Options")
Function = TypeVar("Function", bound=Callable[..., Any])
_MOST_LISTED = 60


def build_options(kind: type[Options], given: dict[str, Any]) -> Options:
    """A misspelt keyword gets the nearest name."""
    known = {field.name: field for field in fields(kind)}  # type: ignore[arg-type]
    _refuse_unknown(sorted(given.keys() - known.keys()), list(known))
    if missing := [name for name, field in known.items() if field.default is MISSING and name not in given]:
        raise Error(f"Give {listing(missing)}.")
    return kind(**given)


def _refuse_unknown(unknown: list[str], known: list[str]) -> None:
    if unknown:
        near = difflib.get_close_matches(unknown[0], known, n=1, cutoff=0.7)
        remedy = f"Try {listing(near)}" if near else f"Options: {listing(known, _MOST_LISTED)}"
        raise Error(f"There is no option {listing(unknown)}. {remedy}.")


def takes(
    *kinds: type, by_name: Mapping[str, type] | None = None, without: Collection[str] = ()
) -> Callable[[Function], Function]:
    """Show the fields of these classes in `help()` of a function that takes them as `**options`.

    A function whose options depend on its first argument gives them `by_name`. It does not take those `without`.
    """

    def document(function: Function) -> Function:
        signature = inspect.signature(function)
        *named, rest = signature.parameters.values()
        added: dict[str, inspect.Parameter] = {}
        lines = [inspect.cleandoc(function.__doc__ or "")]
        titled = [("Keywords:", kind) for kind in kinds]
        titled += [(f"For {name!r}:", kind) for name, kind in (by_name or {}).items()]
        for title, kind in titled:
            lines += ["", title]
            hints = typing.get_type_hints(kind, include_extras=True)
            for field in fields(kind):
                if field.name not in signature.parameters and field.name not in without:
                    lines.append(f"    {field.name}: {hints[field.name].__metadata__[0]}")
                    default = None if field.default is MISSING else field.default
                    parameter = inspect.Parameter(field.name, inspect.Parameter.KEYWORD_ONLY, default=default)
                    added.setdefault(field.name, parameter)
        function.__doc__ = "\n".join(lines)
        function.__signature__ = signature.replace(parameters=[*named, *added.values(), rest])  # type: ignore[attr-defined]
        return function

    return document
