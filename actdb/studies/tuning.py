"""Fine-tuning on short texts, into ordinary Hugging Face checkpoints. Seeded, and resumed where it stopped."""

import copy
import json
import math
import shutil
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
import transformers

from actdb.ingest.anatomy import Anatomy
from actdb.ingest.attention import attending
from actdb.ingest.checked import CheckedModel
from actdb.ingest.checkpoint import Checkpoint
from actdb.ingest.hooks import body_of
from actdb.ingest.hub import loading
from actdb.ingest.options import Source
from actdb.ingest.passes import PACKING
from actdb.ingest.schedule import Sequences, packed, padded
from actdb.ingest.tokenizer import tokenizer_of
from actdb.store.devices import choose_device, send
from actdb.store.errors import Error, require
from actdb.store.files import content_id, read_json, replacing
from actdb.store.progress import showing_progress

_SAVE_SECONDS = 120
_PASS_TOKENS = {"cpu": 2048, "cuda": 8192}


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


def tune(start: Source, texts: list[str], out: Path, training: Training, device: str, *, progress: bool) -> Path:
    if (checkpoint := Checkpoint.find(start)).adapter:
        raise Error(
            f"{start} is an adapter, which cannot be trained further here. Merge it into its base, and save that."
        )
    if _is_made(out, [checkpoint.fingerprint(), texts, asdict(training)]):
        return out
    tokenizer, model = tokenizer_of(checkpoint), checkpoint.load(torch.float32, head=True).to(choose_device(device))
    ids = [np.array(own) for own in tokenizer(texts)["input_ids"]]
    if (longest := max(map(len, ids))) > (checkpoint.context or math.inf):
        raise Error(f"A text has {longest:,} tokens, and {start} reads at most {checkpoint.context:,}. Shorten it.")
    anatomy = Anatomy(body_of(model), checkpoint.text_config)
    packs = longest <= checkpoint.plain_attention_length
    size = min(_PASS_TOKENS[model.device.type], training.batch_size * longest)
    check = CheckedModel(model, checkpoint, anatomy).self_check([anatomy.output], size)
    packs = packs and not check.test([PACKING]).objection
    torch.manual_seed(training.seed)
    adapted = _with_lora(model, training.lora_rank) if training.lora_rank else model.requires_grad_(True)

    def backward(batch: np.ndarray[Any, Any]) -> None:
        _backward(model, [ids[i] for i in batch], training, packs=packs)

    for step in descend(model, backward, len(ids), training, out, progress=progress):
        if step in training.keep:
            _save(adapted, tokenizer, out / f"checkpoint-{step}")
    _save(adapted, tokenizer, out)
    _finish(out)
    return out


def subtract(start: Source, overtrained: Path, factor: float, out: Path) -> Path:
    """The task vector: w - factor * (w_overtrained - w)."""
    checkpoint, other = Checkpoint.find(start), Checkpoint.find(overtrained)
    if not _is_made(out, [checkpoint.fingerprint(), other.fingerprint(), factor]):
        model = checkpoint.load(torch.float32, head=True)
        for own, far in zip(model.parameters(), other.load(torch.float32, head=True).parameters(), strict=True):
            own.lerp_(far, -factor)
        _save(model, tokenizer_of(checkpoint), out)
        _finish(out)
    return out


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


def _backward(model: Any, texts: list[Any], training: Training, *, packs: bool) -> None:
    """A few texts at a time, since their logits are held. Shared prefixes are computed once."""
    n_targets, size = sum(len(text) - 1 for text in texts), _PASS_TOKENS[model.device.type]
    texts = sorted(texts, key=lambda text: text.tobytes())
    step = max(1, size // max(map(len, texts)))
    for group in (texts[i : i + step] for i in range(0, len(texts), step)):
        ids, bounds = np.concatenate(group), np.cumsum([0, *map(len, group)])
        sequences = Sequences(ids, ids, bounds[:-1], bounds[1:] - 1, bounds[1:] - 1)
        schedule = (packed if packs else padded)(sequences, len(ids), model.device)
        for batch in schedule.batches:
            nodes = schedule.node_of_token - batch.nodes.start
            inside = np.flatnonzero((nodes >= 0) & (nodes < len(batch.nodes)))
            with attending(model, batch.pack), precision(model, training):
                logprobs = model(**batch.inputs, use_cache=False).logits.flatten(0, 1).log_softmax(1)
            total = logprobs[send(nodes[inside], model.device), send(ids[inside + 1], model.device)].float().sum()
            (total * ((1 if training.ascend else -1) / n_targets)).backward()


def _with_lora(model: Any, rank: int) -> Any:
    require("peft", "LoRA", "peft")
    import peft

    return peft.get_peft_model(model, peft.LoraConfig(r=rank, lora_alpha=rank, target_modules="all-linear")).eval()


def _save(model: Any, tokenizer: Any, folder: Path) -> None:
    with loading(str(folder)):
        (copy.deepcopy(model).merge_and_unload() if hasattr(model, "peft_config") else model).save_pretrained(folder)
        tokenizer.save_pretrained(folder)


def _is_made(out: Path, recipe: object) -> bool:
    """Whether `out` is finished. If it was begun from other inputs, it is begun again."""
    record, wanted = out / "tuning.json", content_id(recipe)
    found = read_json(record) if record.exists() else {}
    if found.get("recipe") != wanted:
        shutil.rmtree(out, ignore_errors=True)
        out.mkdir(parents=True)
        record.write_text(json.dumps({"recipe": wanted}))
    return found == {"recipe": wanted, "finished": True}


def _finish(out: Path) -> None:
    record = read_json(out / "tuning.json") | {"finished": True}
    with replacing(out / "tuning.json") as temporary:
        temporary.write_text(json.dumps(record))
    (out / "state.safetensors").unlink(missing_ok=True)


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
