"""Fine-tuning on short texts, into ordinary Hugging Face checkpoints. Seeded, and resumed where it stopped."""

import copy
import json
import math
import shutil
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch

from actdb._util.devices import choose_device, send
from actdb._util.errors import Error, require
from actdb.analyses.training import Training, mixed_precision, seeded_weights, train_steps
from actdb.ingest.engines.hf.checks.checked_model import CheckedModel
from actdb.ingest.engines.hf.forward.attention import attending
from actdb.ingest.engines.hf.forward.passes import PACKING
from actdb.ingest.engines.hf.forward.schedule import Sequences, packed, padded
from actdb.ingest.models.anatomy import Anatomy
from actdb.ingest.models.checkpoint import Checkpoint
from actdb.ingest.models.hooks import body_of
from actdb.ingest.models.hub import loading
from actdb.ingest.models.tokenizer import tokenizer_of
from actdb.ingest.options import NameOrPath
from actdb.store.files import read_json, replacing
from actdb.store.local import content_id

_PASS_TOKENS = {"cpu": 2048, "cuda": 8192}


def tune(start: NameOrPath, texts: list[str], out: Path, training: Training, device: str, *, progress: bool) -> Path:
    """Train `start` on the texts, into the checkpoint folder `out`, unless that has been done."""
    checkpoint = Checkpoint.find(start)
    if checkpoint.adapter:
        raise Error(
            f"{start} is an adapter, which cannot be trained further here. Merge it into its base, and save that."
        )
    if _finished_or_begun(out, [checkpoint.fingerprint(), texts, asdict(training)]):
        return out
    tokenizer = tokenizer_of(checkpoint)
    model = checkpoint.load(torch.float32, head=True).to(choose_device(device))
    ids = [np.array(text_ids) for text_ids in tokenizer(texts)["input_ids"]]
    longest = max(map(len, ids))
    if longest > (checkpoint.context or math.inf):
        raise Error(f"A text has {longest:,} tokens, and {start} reads at most {checkpoint.context:,}. Shorten it.")
    anatomy = Anatomy(body_of(model), checkpoint.text_config)
    packs = longest <= checkpoint.plain_attention_length
    size = min(_PASS_TOKENS[model.device.type], training.batch_size * longest)
    check = CheckedModel(model, checkpoint, anatomy).self_check([anatomy.output], size)
    packs = packs and not check.test([PACKING]).objection
    adapted = _with_lora(model, training) if training.lora_rank else model.requires_grad_(True)

    def backward(batch: np.ndarray[Any, Any]) -> None:
        _backward(model, [ids[i] for i in batch], training, packs=packs)

    for step in train_steps(model, backward, len(ids), training, out, progress=progress):
        if step in training.keep:
            _save(adapted, tokenizer, out / f"checkpoint-{step}")
    _save(adapted, tokenizer, out)
    _finish(out)
    return out


def subtract(start: NameOrPath, overtrained: Path, factor: float, out: Path) -> Path:
    """The task vector: w - factor * (w_overtrained - w)."""
    checkpoint, other = Checkpoint.find(start), Checkpoint.find(overtrained)
    if not _finished_or_begun(out, [checkpoint.fingerprint(), other.fingerprint(), factor]):
        model = checkpoint.load(torch.float32, head=True)
        trained = other.load(torch.float32, head=True)
        for weight, overtrained_weight in zip(model.parameters(), trained.parameters(), strict=True):
            weight.lerp_(overtrained_weight, -factor)
        _save(model, tokenizer_of(checkpoint), out)
        _finish(out)
    return out


def _backward(model: Any, texts: list[Any], training: Training, *, packs: bool) -> None:
    """Add one batch's gradients, a few texts at a time, since their logits are large.

    With `packs`, a prefix that texts share is computed once.
    """
    n_targets = sum(len(text) - 1 for text in texts)
    size = _PASS_TOKENS[model.device.type]
    texts = sorted(texts, key=lambda text: text.tobytes())  # so that texts which share a prefix meet in a pass
    step = max(1, size // max(map(len, texts)))
    for group in (texts[i : i + step] for i in range(0, len(texts), step)):
        ids = np.concatenate(group)
        bounds = np.cumsum([0, *map(len, group)])
        # A text's last token predicts nothing, so it is not run.
        sequences = Sequences(ids, ids, bounds[:-1], bounds[1:] - 1, bounds[1:] - 1)
        schedule = (packed if packs else padded)(sequences, len(ids), model.device)
        for batch in schedule.batches:
            nodes = schedule.node_of_token - batch.nodes.start
            inside = np.flatnonzero((nodes >= 0) & (nodes < len(batch.nodes)))
            with attending(model, batch.pack), mixed_precision(model, training):
                logprobs = model(**batch.inputs, use_cache=False).logits.flatten(0, 1).log_softmax(1)
            total = logprobs[send(nodes[inside], model.device), send(ids[inside + 1], model.device)].float().sum()
            (total * ((1 if training.ascend else -1) / n_targets)).backward()


def _with_lora(model: Any, training: Training) -> Any:
    require("peft", "LoRA", "peft")
    import peft

    config = peft.LoraConfig(r=training.lora_rank, lora_alpha=training.lora_rank, target_modules="all-linear")
    with seeded_weights(training.seed):
        return peft.get_peft_model(model, config).eval()


def _save(model: Any, tokenizer: Any, folder: Path) -> None:
    with loading(str(folder)):
        if hasattr(model, "peft_config"):  # a copy is merged, since training may go on
            model = copy.deepcopy(model).merge_and_unload()
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)


def _finished_or_begun(out: Path, recipe: object) -> bool:
    """Whether `out` is finished. If it was begun from other inputs, or never, it is left empty and ready to begin."""
    record = out / "tuning.json"
    wanted = content_id(recipe)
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
