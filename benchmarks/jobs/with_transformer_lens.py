import pandas as pd
import torch
from transformer_lens.model_bridge import TransformerBridge

from benchmarks.jobs import ANSWER, FOIL, HEADS, LAYER, LAYERS, MODEL
from benchmarks.jobs.shared import fit_probes, summarise


def load():
    torch.set_grad_enabled(False)
    return TransformerBridge.boot_transformers(MODEL, dtype=torch.float32, device="cpu")


def probes(path):
    model, table, batches = load(), pd.read_csv(path), []
    names = [f"blocks.{layer}.hook_out" for layer in LAYERS]
    for start in range(0, len(table), 32):
        texts = list(table.text[start : start + 32])
        options = {"prepend_bos": False, "padding_side": "left", "stop_at_layer": len(LAYERS)}
        _, cache = model.run_with_cache(texts, names_filter=names, **options)
        batches.append(torch.stack([cache[name][:, -1] for name in names]))
    rows = torch.cat(batches, 1)
    return fit_probes(rows, table.label), lambda: rows[LAYER]


def topics(path):
    model, table, rows, name = load(), pd.read_csv(path), [], f"blocks.{LAYER}.hook_out"
    ids = [model.to_tokens(text, prepend_bos=False)[0] for text in table.text]
    for start in range(0, len(table), 32):
        texts = list(table.text[start : start + 32])
        options = {"prepend_bos": False, "padding_side": "right", "stop_at_layer": LAYER + 1}
        _, cache = model.run_with_cache(texts, names_filter=name, **options)
        rows += [states[: len(own)].clone() for states, own in zip(cache[name], ids[start:], strict=False)]
    return summarise(rows, ids, table.topic, model.tokenizer), lambda: torch.cat(rows)


def heads(path):
    model, effects = load(), []
    ids = model.to_tokens(list(pd.read_csv(path).text), prepend_bos=False)
    answer, foil = model.to_single_token(ANSWER), model.to_single_token(FOIL)
    for layer, head in HEADS:
        zero = (f"blocks.{layer}.attn.hook_z", lambda z, hook, head=head: z.index_fill(2, torch.tensor(head), 0))
        logits = model.run_with_hooks(ids, fwd_hooks=[zero])[:, -1]
        effects.append(float((logits[:, answer] - logits[:, foil]).mean()))
    return effects, lambda: effects
