"""Does a comparison's page name the topic of a fine-tune, from unrelated prompts alone?

python -m benchmarks.topics FOLDER [MODEL]

It fine-tunes on each text of topics.json, leaves a page for each in FOLDER, and counts the topics' words among the
tokens that the page reads in the mean difference. A topic's words were listed before any training.
"""

import html
import json
import random
import re
import sys
from pathlib import Path

import transformers

import actdb
from benchmarks.common import paragraphs

TOPICS = json.loads(Path(__file__).with_suffix(".json").read_text())
N_STEPS, BATCH, RATE = 40, 8, 1e-4


def fine_tune(db, name, sentences, model_name, prompts, folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_name)
    tokenizer.pad_token = tokenizer.eos_token
    model = transformers.AutoModelForCausalLM.from_pretrained(model_name, dtype="float32")
    draw = random.Random(0)
    texts = [" ".join(draw.sample(sentences, 3)) for _ in range(N_STEPS * BATCH)]
    settings = {"per_device_train_batch_size": BATCH, "num_train_epochs": 1, "learning_rate": RATE}
    callback = db.callback(prompts, every=N_STEPS, run=name + "-{step}", max_tokens=16, truncate=True)
    transformers.Trainer(
        model,
        transformers.TrainingArguments(folder, **settings, save_strategy="no", report_to=[], disable_tqdm=True),
        transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
        [tokenizer(text) for text in texts],
        processing_class=tokenizer,
        callbacks=[callback],
    ).train()
    return model


def tokens_in(part):
    return [html.unescape(token) for token in re.findall(r'<span class="token">(.*?)</span>', part)]


def count(tokens):
    words = [token.strip().lower() for token in tokens]
    found = {name: sum(word in topic["words"] for word in words) for name, topic in TOPICS.items() if topic["words"]}
    return f"{found} of {len(tokens)}"


if __name__ == "__main__":
    folder, model_name = Path(sys.argv[1]), (sys.argv[2:] or ["HuggingFaceTB/SmolLM2-135M"])[0]
    db = actdb.open(folder / "store")
    prompts = [" ".join(text.split()) for _, text in paragraphs() if not re.search(r"[=|>{}*]|--", text)][:200]
    for name, topic in TOPICS.items():
        model = fine_tune(db, name, topic["sentences"], model_name, prompts, folder / name)
        report = db.compare(f"{name}-0", f"{name}-{N_STEPS}", model=model)
        page = report.page()
        page.save(folder / f"{name}.html")
        grid = page.html.partition("<h2>What the difference says</h2>")[2].partition("<h2>")[0]
        lines = [tokens_in(line.split("<td>")[3]) for line in grid.split("<tr>")[2:]]
        print(f"{name}: KL {report.predictions['kl'][0].as_py():.3f}")
        print("  ", html.unescape(re.search(r"<li>(At .*? reads as .*?)</li>", page.html)[1]))
        print("   all rows, every layer:", count([token for line in lines for token in line]))
        print("   with the first positions:", count(tokens_in(grid)), flush=True)
