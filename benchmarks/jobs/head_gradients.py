"""For benchmarks.circuits: what zeroing each head of GPT-2 would do, by gradient. Each side runs in its own Python.

python -m benchmarks.jobs.head_gradients actdb|transformer_lens FOLDER
"""

import json
import sys
import time
from pathlib import Path

import numpy as np
import torch

from benchmarks.common import peak_memory

GPT2 = "openai-community/gpt2"


def with_actdb(folder):
    import actdb

    model = actdb.load_model(GPT2, device="cpu")

    def estimates(prompts):
        db = actdb.open(folder / f"store{time.time_ns()}")
        return db.sweep(prompts, model, score="answer,foil", method="gradient", progress=False).table["estimate"]

    return estimates


def with_transformer_lens(folder):
    """With care: no gradients of the weights, only the hooks that are needed, and batches of like length."""
    from transformer_lens.model_bridge import TransformerBridge

    model = TransformerBridge.boot_transformers(GPT2, dtype=torch.float32, device="cpu").requires_grad_(False)
    names = [f"blocks.{layer}.attn.hook_z" for layer in range(12)]

    def estimates(prompts):
        ids = [model.to_tokens(prompt["text"], prepend_bos=False)[0] for prompt in prompts]
        order, kept, sums = sorted(range(len(ids)), key=lambda i: len(ids[i])), {}, torch.zeros(12, 12)

        def keep(z, hook):
            kept[hook.name] = z.detach()

        def add(gradient, hook):
            sums[int(hook.name.split(".")[1])] -= (kept[hook.name] * gradient).sum((0, 1, 3))

        forward = [("blocks.0.hook_in", lambda x, hook: x.requires_grad_()), *((name, keep) for name in names)]
        for start in range(0, len(order), 32):
            own = order[start : start + 32]
            batch = torch.nn.utils.rnn.pad_sequence([ids[i] for i in own], batch_first=True)
            answers = torch.tensor(
                [[model.to_single_token(prompts[i][key]) for key in ("answer", "foil")] for i in own]
            )
            with model.hooks(fwd_hooks=forward, bwd_hooks=[(name, add) for name in names]):
                logits = model(batch)[range(len(own)), [len(ids[i]) - 1 for i in own]].gather(1, answers)
                (logits[:, 0] - logits[:, 1]).sum().backward()
        return sums.flatten().numpy() / len(ids)

    return estimates


if __name__ == "__main__":
    side, folder = sys.argv[1], Path(sys.argv[2])
    prompts, estimates = json.loads((folder / "prompts.json").read_text()), globals()[f"with_{side}"](folder)
    peak = peak_memory("VmRSS")  # from here on, and with the weights, whether they are mapped or copied
    estimates(prompts[:32])
    started = time.perf_counter()
    found = np.asarray(estimates(prompts)).tolist()
    print(json.dumps([time.perf_counter() - started, peak(), found]))
