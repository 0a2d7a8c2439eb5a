"""A seeded training loop that resumes where it stopped. The studies' fine-tuning uses it too."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
import transformers
from torch.overrides import TorchFunctionMode

from actdb._util.errors import Error
from actdb._util.progress import showing_progress
from actdb.store.files import replacing

_SAVE_SECONDS = 120


@dataclass(frozen=True)
class Training:
    """The loss is the mean over every token of a batch. There is no dropout, and gradients are clipped to norm 1."""

    rate: float
    batch_size: int
    epochs: int
    optimizer: str = "adamw"  # or adafactor
    decay: bool = True  # whether the rate falls linearly to zero
    ascend: bool = False  # raise the loss, to unlearn
    lora_rank: int = 0  # merged into the weights that are saved
    bfloat16: bool = False  # for the products, where the hardware has it
    keep: tuple[int, ...] = ()  # steps that are saved too, as checkpoint-N
    seed: int = 0


class _OwnGenerator(TorchFunctionMode):
    """Hands a generator to the functions of `torch.nn.init`, which layers call without one."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._generator = torch.Generator().manual_seed(seed)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:
        kwargs = kwargs or {}
        if "generator" in kwargs and kwargs["generator"] is None:
            kwargs = kwargs | {"generator": self._generator}
        return func(*args, **kwargs)


def seeded_weights(seed: int) -> AbstractContextManager[Any]:
    """Layers that this thread makes on the CPU start as they would after `torch.manual_seed(seed)`.

    The global generator is the caller's, and other threads may be drawing from it, so it is never touched.
    """
    return _OwnGenerator(seed)


def train_steps(
    model: torch.nn.Module, backward: Callable[[Any], None], n: int, training: Training, out: Path, *, progress: bool
) -> Iterator[int]:
    """Train on batches of n examples, yielding each step's number. `backward` leaves one batch's gradients."""
    weights = {name: p for name, p in model.named_parameters() if p.requires_grad}
    optimizer: Any = (
        transformers.Adafactor(weights.values(), training.rate, scale_parameter=False, relative_step=False)
        if training.optimizer == "adafactor"
        else torch.optim.AdamW(weights.values(), training.rate, weight_decay=0, fused=True)
    )
    per_epoch = math.ceil(n / training.batch_size)
    n_steps = training.epochs * per_epoch
    state = out / "state.safetensors"
    first = _restore_state(state, weights, optimizer)
    saved = time.monotonic()
    with showing_progress(out.name, first, n_steps, progress, "steps") as update:
        for step in range(first, n_steps):
            # The order depends only on the seed and the epoch, so a resumed job meets the same batches.
            order = np.random.default_rng([training.seed, step // per_epoch]).permutation(n)
            backward(np.array_split(order, per_epoch)[step % per_epoch])
            if not torch.nn.utils.clip_grad_norm_(weights.values(), 1.0).isfinite():
                raise Error(f"Training {out.name} diverged at step {step + 1}. Lower its rate, {training.rate:g}.")
            if training.decay:
                optimizer.param_groups[0]["lr"] = training.rate * (1 - step / n_steps)
            optimizer.step()
            optimizer.zero_grad()
            yield step + 1
            update(step + 1 - first)
            if time.monotonic() - saved >= _SAVE_SECONDS:
                _save_state(state, step + 1, weights, optimizer)
                saved = time.monotonic()


def mixed_precision(model: Any, training: Training) -> torch.autocast:
    device = model.device
    is_fast = torch.cuda.is_bf16_supported() if device.type == "cuda" else torch.cpu._is_avx512_bf16_supported()
    is_safe = model.config.model_type != "gpt_neox"  # Pythia's attention scores are too large for bfloat16's precision
    return torch.autocast(device.type, torch.bfloat16, training.bfloat16 and is_fast and is_safe)


def _save_state(path: Path, step: int, weights: dict[str, Any], optimizer: Any) -> None:
    """Each weight is saved as "NAME/", and each part of its optimizer state as "NAME/KEY"."""
    tensors = {"step": torch.tensor(step)} | {f"{name}/": weight.detach() for name, weight in weights.items()}
    for name, weight in weights.items():
        tensors |= {f"{name}/{key}": torch.as_tensor(value) for key, value in optimizer.state[weight].items()}
    with replacing(path) as temporary:
        safetensors.torch.save_file(tensors, temporary)


def _restore_state(path: Path, weights: dict[str, Any], optimizer: Any) -> int:
    """Load what `_save_state` saved, if anything, and return the number of steps done."""
    tensors = safetensors.torch.load_file(path) if path.exists() else {}
    step = int(tensors.pop("step", 0))
    for label, tensor in tensors.items():
        name, _, key = label.partition("/")
        if key:
            # Adafactor reads its integer step count on the host. On a GPU, that would be a wait for each weight.
            device = weights[name].device if tensor.is_floating_point() else "cpu"
            optimizer.state[weights[name]][key] = tensor.to(device)
        else:
            weights[name].data.copy_(tensor)
    return step
