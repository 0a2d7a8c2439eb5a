"""Reaching into a model for the length of a `with` block, and leaving it as it was."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from actdb.ingest.anatomy import Tap


@contextmanager
def hooked(model: nn.Module, tap: Tap, visit: Callable[[Any], Tensor | None]) -> Iterator[None]:
    """Show a tap's value to `visit`. If that returns a tensor, the pass goes on with it."""

    def before(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        new = visit(args[0] if args else kwargs.get("hidden_states"))
        if new is None:
            return None
        return ((new, *args[1:]), kwargs) if args else (args, kwargs | {"hidden_states": new})

    def after(module: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
        new = visit(first_of(output))
        return None if new is None else with_first(output, new)

    module = model.get_submodule(tap.module)
    with (
        module.register_forward_pre_hook(before, with_kwargs=True)
        if tap.is_input
        else module.register_forward_hook(after)
    ):
        yield


@contextmanager
def running_instead(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    own = vars(module).get("forward")
    module.forward = forward
    try:
        yield
    finally:
        del module.forward
        if own:
            module.forward = own


def first_of(output: Any) -> Any:
    return output[0] if isinstance(output, tuple | list) or hasattr(output, "to_tuple") else output


def with_first(output: Any, first: Tensor) -> Any:
    return type(output)([first, *output[1:]]) if isinstance(output, tuple | list) else first
