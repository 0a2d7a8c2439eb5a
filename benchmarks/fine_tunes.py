"""What a Trainer's callback costs, and KL between two runs: its error, its speed and its memory.

python -m benchmarks.fine_tunes
"""

import copy
import itertools
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import transformers

import actdb
from benchmarks.common import in_own_process, paragraphs, race, verdict

MODEL = "EleutherAI/pythia-70m"


def callback_cost(folder, model, tokenizer, n_prompts, **options):
    """Against the Trainer's own evaluation of the same texts, sorted by length so that it pads little."""
    texts = sorted((text[:400] for _, text in paragraphs(n_prompts)), key=len)
    callback = actdb.open(tempfile.mkdtemp(dir=folder)).callback(texts, every=1, **options)
    arguments = transformers.TrainingArguments(folder, report_to=[], disable_tqdm=True, prediction_loss_only=True)
    collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    data = [tokenizer(text) for text in texts]
    trainer = transformers.Trainer(model, arguments, collator, eval_dataset=data, processing_class=tokenizer)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.add_callback(callback)
    steps = itertools.count(1)

    def capture():
        trainer.state.global_step = next(steps)
        trainer.callback_handler.on_step_end(arguments, trainer.state, trainer.control)

    seconds, _ = race({"evaluation": trainer.evaluate, "callback": capture})
    print(f"{n_prompts} prompts, {sum(len(line['input_ids']) for line in data):,} tokens, {options}: {seconds}")
    verdict("of an evaluation pass", seconds["callback"] / seconds["evaluation"], 1.5, at_most=True)


@torch.no_grad()
def plain_kl(base, tuned, tokenizer, texts):
    values = []
    for text in texts:
        ids = tokenizer(text, return_tensors="pt")["input_ids"]
        p, q = (model(ids).logits[0].double().log_softmax(1) for model in (base, tuned))
        values.append((p.exp() * (p - q)).sum(1))
    return torch.cat(values).numpy()


def predictions(store, where):
    db = actdb.open(store)
    started = time.perf_counter()
    assert db.compare("base", where=where).predictions["kl"][0].as_py() > 0
    return time.perf_counter() - started


def kl(folder, base, tokenizer):
    tuned = copy.deepcopy(base)
    for parameter in tuned.parameters():
        parameter.data *= 1 + 0.01 * torch.randn_like(parameter)
    texts = [text for _, text in paragraphs(500)]
    db = actdb.open(folder / "store")
    for name, model in {"base": base, "tuned": tuned}.items():
        model.save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)
        db.ingest(texts, folder / name, run=name, layers=-1, progress=False)
    found = db.compare("base", where="prompt_id < 20", by=["prompt_id", "pos"]).predictions["kl"].to_numpy()
    expected = plain_kl(base, tuned, tokenizer, texts[:20])
    print(f"KL of {len(found):,} tokens: {found.mean():.6f}, and by two models {expected.mean():.6f}")
    print(f"  a token's error: median {np.median(abs(found - expected)):.1e}, worst {abs(found - expected).max():.1e}")
    peaks = []
    for where in ("prompt_id < 50", "true"):
        seconds, peak = in_own_process("fine_tunes", "predictions", db.path, where)
        n_tokens = len(db.select("run = 'base'").where(where))
        print(f"  {n_tokens:,} tokens: {seconds:.1f} s, {peak / 1e9:.2f} GB")
        peaks.append(peak)
    verdict("memory at 10x the tokens", peaks[1] / peaks[0], 1.2, at_most=True)


if __name__ == "__main__":
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokenizer.pad_token = tokenizer.eos_token
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32").eval()
    with tempfile.TemporaryDirectory() as name:
        callback_cost(name, model, tokenizer, 16, predictions=True)
        callback_cost(name, model, tokenizer, 128, predictions=True)
        callback_cost(name, model, tokenizer, 128, layers=3, tokens="last")
        kl(Path(name), model, tokenizer)
