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
from actdb.analyses.training import Training, descend, precision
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
from actdb.store.files import content_id, read_json, replacing

_PASS_TOKENS = {"cpu": 2048, "cuda": 8192}


def tune(start: NameOrPath, texts: list[str], out: Path, training: Training, device: str, *, progress: bool) -> Path:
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


def subtract(start: NameOrPath, overtrained: Path, factor: float, out: Path) -> Path:
    """The task vector: w - factor * (w_overtrained - w)."""
    checkpoint, other = Checkpoint.find(start), Checkpoint.find(overtrained)
    if not _is_made(out, [checkpoint.fingerprint(), other.fingerprint(), factor]):
        model = checkpoint.load(torch.float32, head=True)
        for own, far in zip(model.parameters(), other.load(torch.float32, head=True).parameters(), strict=True):
            own.lerp_(far, -factor)
        _save(model, tokenizer_of(checkpoint), out)
        _finish(out)
    return out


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
