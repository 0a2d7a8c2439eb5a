"""Four kinds of prompts. Each function gives about that many tokens of them, for ingest."""

import random

from benchmarks.common import paragraphs, statements


def short(tokenizer, n_tokens):
    words = [word for _, text in paragraphs() for word in text.split() if word.isalpha()]
    starts = random.Random(0).choices(range(len(words) - 12), k=n_tokens // 12)
    found = tokenizer([" ".join(words[start : start + 12]) for start in starts])["input_ids"]
    return tokenizer.decode([ids[:12] for ids in found])


def instructed(tokenizer, n_tokens):
    return statements(tokenizer, n_tokens // 40)


def long(tokenizer, n_tokens):
    """Numbered, so that a paragraph which comes again shares no work."""
    chosen = random.Random(0).choices(paragraphs(), k=n_tokens // 80)
    return [f"{i} {text}" for i, (_, text) in enumerate(chosen)]


def chats(tokenizer, n_tokens):
    """One to three exchanges, each a line of a paragraph and a whole one in reply."""
    rng, texts = random.Random(0), [text for _, text in paragraphs()]

    def exchange():
        question = rng.choice(texts).strip().splitlines()[0]
        return [{"role": "user", "content": question}, {"role": "assistant", "content": rng.choice(texts)}]

    return {"messages": [[m for _ in range(rng.randint(1, 3)) for m in exchange()] for _ in range(n_tokens // 250)]}


def texts_of(prompts, tokenizer):
    """What a loop written by hand would tokenise."""
    if isinstance(prompts, dict):
        return tokenizer.apply_chat_template(prompts["messages"], tokenize=False)
    return prompts


def first(prompts, n):
    return {"messages": prompts["messages"][:n]} if isinstance(prompts, dict) else prompts[:n]


WORKLOADS = {"short": short, "instructed": instructed, "paragraphs": long, "chats": chats}
TEXT_MODEL = "EleutherAI/pythia-70m"
CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def model_for(workload):
    return CHAT_MODEL if workload == "chats" else TEXT_MODEL
