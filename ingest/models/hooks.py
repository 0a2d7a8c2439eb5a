"""Reaching into a model for the length of a `with` block, and leaving it as it was."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from actdb.ingest.models.anatomy import Share, Tap

Visit = Callable[[Any], Tensor | None]


@contextmanager
def hooked(model: nn.Module, tap: Tap, visit: Visit) -> Iterator[None]:
    """Show a tap's value to `visit`. If that returns a tensor, the pass goes on with it."""
    if tap.share:
        visit = partial(_visit_share, tap.share, visit)
    if tap.site == "resid_mid":
        visit = partial(_visit_in_place, visit)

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


def _visit_share(share: Share, visit: Visit, whole: Tensor) -> Tensor | None:
    def part(values: Tensor) -> Tensor:
        return values.view(*values.shape[:-1], share.n_groups, -1)[..., share.start : share.stop]

    new = visit(part(whole).flatten(-2))
    if new is None:
        return None
    whole = whole.clone()
    part(whole).copy_(new.unflatten(-1, (share.n_groups, -1)))
    return whole


def _visit_in_place(visit: Visit, stream: Tensor) -> None:
    """No module hands on the stream in the middle of a block. The block holds this very tensor, and adds to it next."""
    new = visit(stream)
    if new is not None:
        stream.copy_(new)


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


def body_of(model: Any) -> Any:
    """The model without its head. Llama 4's `base_model` is the whole model, since it names a module that it lacks."""
    if model.base_model is model and hasattr(model, "lm_head"):
        return getattr(model, "model", model)
    # BART and its like, as decoders alone, keep their body in a holder that is no model itself.
    return model.base_model.decoder if type(model.base_model).__name__.endswith("DecoderWrapper") else model.base_model


def device_of(model: Any) -> torch.device:
    """Where inputs go and rows are gathered. An offloaded weight is on no device until it is used."""
    embeddings = model.get_input_embeddings()
    placed = getattr(getattr(embeddings, "_hf_hook", None), "execution_device", None)
    return torch.device(embeddings.weight.device if placed is None else placed)


def first_of(output: Any) -> Any:
    return output[0] if isinstance(output, tuple | list) or hasattr(output, "to_tuple") else output


def with_first(output: Any, first: Tensor) -> Any:
    if hasattr(output, "to_tuple"):  # one of transformers' ModelOutputs
        return type(output)(**{**output, next(iter(output)): first})
    if hasattr(output, "_make"):  # a named tuple
        return output._make([first, *output[1:]])
    return type(output)([first, *output[1:]]) if isinstance(output, tuple | list) else first
