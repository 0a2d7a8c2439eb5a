"""A seeded training loop that resumes where it stopped. The studies' fine-tuning uses it too."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
import transformers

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
    decay: bool = True  # linearly to zero
    ascend: bool = False
    lora_rank: int = 0  # merged into the weights that are saved
    bfloat16: bool = False  # for the products, where the hardware has it
    keep: tuple[int, ...] = ()  # steps that are saved too, as checkpoint-N
    seed: int = 0


def descend(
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
    n_steps, state = training.epochs * per_epoch, out / "state.safetensors"
    first, saved = _restore(state, weights, optimizer), time.monotonic()
    with showing_progress(out.name, first, n_steps, progress, "steps") as update:
        for step in range(first, n_steps):
            order = np.random.default_rng([training.seed, step // per_epoch]).permutation(n)
            backward(np.array_split(order, per_epoch)[step % per_epoch])
            if not torch.nn.utils.clip_grad_norm_(weights.values(), 1.0).isfinite():
                raise Error(f"Training {out.name} diverged at step {step + 1}. Lower its rate, {training.rate:g}.")
            optimizer.param_groups[0]["lr"] = training.rate * (1 - training.decay * step / n_steps)
            optimizer.step()
            optimizer.zero_grad()
            yield step + 1
            update(step + 1 - first)
            if time.monotonic() - saved >= _SAVE_SECONDS:
                _keep(state, step + 1, weights, optimizer)
                saved = time.monotonic()


def precision(model: Any, training: Training) -> torch.autocast:
    device = model.device
    is_fast = torch.cuda.is_bf16_supported() if device.type == "cuda" else torch.cpu._is_avx512_bf16_supported()
    is_safe = model.config.model_type != "gpt_neox"  # Pythia's attention scores are too large for 8 bits
    return torch.autocast(device.type, torch.bfloat16, training.bfloat16 and is_fast and is_safe)


def _keep(path: Path, step: int, weights: dict[str, Any], optimizer: Any) -> None:
    tensors = {"step": torch.tensor(step)} | {f"{name}/": weight.detach() for name, weight in weights.items()}
    for name, weight in weights.items():
        tensors |= {f"{name}/{key}": torch.as_tensor(value) for key, value in optimizer.state[weight].items()}
    with replacing(path) as temporary:
        safetensors.torch.save_file(tensors, temporary)


def _restore(path: Path, weights: dict[str, Any], optimizer: Any) -> int:
    tensors = safetensors.torch.load_file(path) if path.exists() else {}
    step = int(tensors.pop("step", 0))
    for label, tensor in tensors.items():
        name, _, key = label.partition("/")
        if key:
            # Adafactor reads its whole number of steps on the host. From a GPU, it would wait once for each weight.
            device = weights[name].device if tensor.is_floating_point() else "cpu"
            optimizer.state[weights[name]][key] = tensor.to(device)
        else:
            weights[name].data.copy_(tensor)
    return step
