"""The best loops that we know how to write on transformers alone."""

import copy

import pandas as pd
import torch
import transformers

from benchmarks.jobs import ANSWER, FOIL, HEAD_SIZE, HEADS, LAYER, LAYERS, MODEL
from benchmarks.jobs.shared import fit_probes, summarise


def load(path, kind=transformers.AutoModel, n_layers=6):
    torch.set_grad_enabled(False)
    table, tokenizer = pd.read_csv(path), transformers.AutoTokenizer.from_pretrained(MODEL)
    model = kind.from_pretrained(MODEL, dtype=torch.float32)
    del model.base_model.layers[n_layers:]
    return model, tokenizer, table, [torch.tensor(own) for own in tokenizer(list(table.text))["input_ids"]]


def batches(ids):
    """Sorted by length, and padded on the right, where no real token looks."""
    order = sorted(range(len(ids)), key=lambda i: -len(ids[i]))
    while order:
        size = max(1, 2048 // len(ids[order[0]]))
        chosen, order = order[:size], order[size:]
        yield chosen, torch.nn.utils.rnn.pad_sequence([ids[i] for i in chosen], batch_first=True)


def probes(path):
    """The instruction's keys and values are computed once."""
    (model, _, table, ids), states = load(path, n_layers=len(LAYERS)), []
    shared = next(
        i for i, column in enumerate(zip(*(own.tolist() for own in ids), strict=False)) if len(set(column)) > 1
    )
    prefix, tails = model(ids[0][None, :shared], use_cache=True).past_key_values, [own[shared:] for own in ids]
    rows = torch.empty(len(LAYERS), len(ids), model.config.hidden_size)
    for block in model.layers:
        block.register_forward_hook(lambda module, args, output: states.append(output))
    for chosen, batch in batches(tails):
        (cache := copy.deepcopy(prefix)).batch_repeat_interleave(len(chosen))
        model(batch, past_key_values=cache)
        rows[:, chosen] = torch.stack([own[range(len(chosen)), [len(tails[i]) - 1 for i in chosen]] for own in states])
        states.clear()
    return fit_probes(rows, table.label), lambda: rows[LAYER]


def topics(path):
    model, tokenizer, table, ids = load(path, n_layers=LAYER + 1)
    model.final_layer_norm, rows = torch.nn.Identity(), [None] * len(ids)
    for chosen, batch in batches(ids):
        for i, states in zip(chosen, model(batch, use_cache=False).last_hidden_state, strict=True):
            rows[i] = states[: len(ids[i])]
    return summarise(rows, ids, table.topic, tokenizer), lambda: torch.cat(rows)


def heads(path):
    """Each pass starts at the edited block, and ends in two logits."""
    (model, tokenizer, _, ids), effects = load(path, transformers.AutoModelForCausalLM), []
    (answer,), (foil,) = tokenizer([ANSWER, FOIL])["input_ids"]
    body, weights = model.base_model, model.get_output_embeddings().weight
    inputs = body(torch.stack(ids), output_hidden_states=True).hidden_states
    rotation = body.rotary_emb(inputs[0], torch.arange(len(ids[0]))[None])
    for layer, head in HEADS:
        states, dims = inputs[layer], torch.arange(head * HEAD_SIZE, (head + 1) * HEAD_SIZE)
        projection = body.layers[layer].attention.dense
        with projection.register_forward_pre_hook(lambda module, args, dims=dims: args[0].index_fill(2, dims, 0)):
            for block in body.layers[layer:]:
                states = block(states, position_embeddings=rotation)
        effects.append(float((body.final_layer_norm(states[:, -1]) @ (weights[answer] - weights[foil])).mean()))
    return effects, lambda: effects
