import pandas as pd
import torch
from nnsight import TransformersModel

from benchmarks.jobs import ANSWER, FOIL, HEAD_SIZE, HEADS, LAYER, LAYERS, MODEL
from benchmarks.jobs.shared import fit_probes, summarise


def load():
    torch.set_grad_enabled(False)
    return TransformersModel(MODEL, task="text-generation", dispatch=True, dtype=torch.float32)


def probes(path):
    model, table, batches = load(), pd.read_csv(path), []
    for start in range(0, len(table), 32):
        with model.trace(list(table.text[start : start + 32])) as tracer:
            batches.append(torch.stack([model.gpt_neox.layers[layer].output[:, -1] for layer in LAYERS]))
            tracer.stop()
    rows = torch.cat(batches, 1)
    return fit_probes(rows, table.label), lambda: rows[LAYER]


def topics(path):
    model, table, rows = load(), pd.read_csv(path), []
    ids = [torch.tensor(own) for own in model.tokenizer(list(table.text))["input_ids"]]
    for start in range(0, len(table), 32):
        with model.trace(list(table.text[start : start + 32])) as tracer:
            batch = model.gpt_neox.layers[LAYER].output.save()
            tracer.stop()
        rows += [states[-len(own) :].clone() for states, own in zip(batch, ids[start:], strict=False)]
    return summarise(rows, ids, table.topic, model.tokenizer), lambda: torch.cat(rows)


def heads(path):
    model, texts, effects = load(), list(pd.read_csv(path).text), []
    (answer,), (foil,) = model.tokenizer([ANSWER, FOIL])["input_ids"]
    for layer, head in HEADS:
        with model.trace(texts):
            model.gpt_neox.layers[layer].attention.dense.input[..., head * HEAD_SIZE : (head + 1) * HEAD_SIZE] = 0
            logits = model.output.logits[:, -1].save()
        effects.append(float((logits[:, answer] - logits[:, foil]).mean()))
    return effects, lambda: effects
