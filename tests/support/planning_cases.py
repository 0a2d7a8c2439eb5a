"""Prompts and options for planning, and all that planning them gives.

`planning_pins.json` holds what commit 6ec8341 gives. It is never written again.
"""

import hashlib
import json
import random
import tempfile
import warnings
from dataclasses import asdict
from pathlib import Path
from unittest import mock

import pyarrow.parquet as pq
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

import actdb
from actdb.ingest.options import IngestOptions
from actdb.ingest.plans import batches, plan
from actdb.ingest.plans.row_selection import RowSelection
from actdb.ingest.prompts import dataset, rendering

PINS = Path(__file__).with_name("planning_pins.json")
BATCH_SIZES = (1, 300, None)  # None is the product's own
PLAIN = "<s>{% for m in messages %}[{{ m.role }}]{{ m.content }}</s>{% endfor %}{{ '[a]' if add_generation_prompt }}"
TEMPLATES = {
    "plain": PLAIN,
    "trimming": PLAIN.replace("m.content", "m.content | trim"),
    "rewriting": PLAIN.replace("m.content", "m.content if loop.last else m.content.split('cat')[-1]"),
    "naming": PLAIN.replace("{{ m.role }}", "{{ m.role }}{{ m.name }}"),
    "peeking": PLAIN.replace("</s>", "</s>{{ '!' if 'cat' in m.content }}"),
    "refusing": PLAIN.replace("</s>", "{{ raise_exception('no dogs') if 'dog' in m.content }}"),
    "dropping": PLAIN.replace("in messages", "in messages if m.role != 'system'"),
}
_WORDS = ("the", "cat", "that", "at", "then", "é", "猫", "🙂", "it's", '"', "\\", "\n", " ", "<s>", "12")


def make_tokenizer(around="$A", template="plain", kind=transformers.PreTrainedTokenizerFast):
    """Bytes and a few merges, so that tokens span several characters and characters several tokens."""
    merges = [("t", "h"), ("th", "e"), ("a", "t"), ("Ġ", "the"), ("c", "at"), ("Ġ", "cat"), ("Ġ", "Ġ")]
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges), "<s>", "</s>"]
    ids = {piece: i for i, piece in enumerate(pieces)}
    rust = Tokenizer(models.BPE(ids, merges))
    rust.pre_tokenizer, rust.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    rust.post_processor = processors.TemplateProcessing(around, special_tokens=[(s, ids[s]) for s in ("<s>", "</s>")])
    return kind(tokenizer_object=rust, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATES[template])


def texts(n, seed=0, most=12):
    rng = random.Random(seed)
    return [" ".join(rng.choices(_WORDS, k=2 + int(rng.random() * most))) for _ in range(n)]


def chats(n, seed=0):
    rng, said = random.Random(seed), iter(texts(4 * n, seed))
    roles = (["user"], ["user", "assistant"], ["system", "user"], ["user", "assistant", "user", "assistant"])
    return [[{"role": role, "content": next(said)} for role in rng.choices(roles)[0]] for _ in range(n)]


def _cases():
    some, talks, bos, both = texts(60), chats(40), "<s> $A", "<s> $A </s>"
    ids = make_tokenizer(bos)(some)["input_ids"]
    ids = [own[i % 2 :] if i % 3 else own[::-1] for i, own in enumerate(ids)]
    named = [[m | {"name": "ab"[i % 2] if i % 3 else None} for m in chat] for i, chat in enumerate(talks)]
    table = {
        "text": some,
        "word": [["cat"], ["the", "é"], None] * 20,
        "answer": [" cat", "t", None] * 20,
        "end": [2] * 60,
    }
    dog = [{"role": "user", "content": "dog"}]
    return {
        "texts": (some, {}),
        "many texts": (texts(5000), {}),
        "texts with bos": (some, {"around": bos}),
        "texts with both": (some, {"around": both, "tokens": "last:2", "skip_special": True}),
        "nothing added": (some, {"around": both, "add_special_tokens": False, "tokens": "0,-1"}),
        "cut": (some, {"around": bos, "max_tokens": 9, "truncate": True, "tokens": "mean"}),
        "template": (table, {"template": "Q: {text} {end}", "tokens": "last"}),
        "slow": (some, {"slow": True}),
        "slow windows": (some, {"slow": True, "window": 8}),
        "slow span": (some, {"slow": True, "span": "regex=.+"}),
        "ids": (ids, {"around": bos}),
        "ids column": ({"text": some, "own": ids}, {"around": bos, "ids_column": "own"}),
        "windows": (table, {"window": 7}),
        "windows with a stride": (table, {"around": both, "window": 9, "stride": 3}),
        "windows of ids": (ids, {"around": bos, "window": 6, "stride": 4}),
        "regex span": (some, {"span": "regex=c?at", "skip_unmatched": True, "tokens": "max"}),
        "column span": (table, {"around": bos, "span": "column=word", "skip_unmatched": True}),
        "chars span": (table, {"span": "chars=0,end", "tokens": "last"}),
        "scores": (table, {"around": bos, "score": "answer"}),
        "scores of chats": (table, {"around": bos, "score": "answer", "chat": True, "system": "the cat"}),
        "many chats": (chats(1500), {"around": bos}),
        "roles": (talks, {"role": "assistant", "skip_unmatched": True, "tokens": "last"}),
        "cut chats": (talks, {"max_tokens": 30, "truncate": True, "role": "user,template", "skip_unmatched": True}),
        "continued": (talks, {"chat_end": "continue"}),
        **{f"{name} chats": (named if name == "naming" else talks, {"chat_template": name}) for name in TEMPLATES},
        "too long": (some, {"max_tokens": 25}),
        "too long, then too large": ([*some, "a" * (5 << 20)], {"max_tokens": 25}),
        "too large": ([*some, "a" * (5 << 20)], {}),
        "cut before a score": (table, {"max_tokens": 25, "truncate": True, "score": "answer"}),
        "no room to generate": (some, {"generate": 490}),
        "closed before a score": (table, {"around": both, "score": "answer"}),
        "unknown id": ([*ids, [1, 4000]], {}),
        "negative id": ([*ids, [1, -1]], {}),
        "no such position": (some, {"tokens": "4"}),
        "no such role": (talks, {"role": "assistant"}),
        "no such span": (some, {"span": "regex=a"}),
        "role without chats": (some, {"role": "user"}),
        "refused chat": ([*talks, dog, [{"role": "user", "content": None}]], {"chat_template": "refusing"}),
        "second system": (talks, {"system": "the cat"}),
        "narrow window": (some, {"around": both, "window": 2}),
    }


CASES = _cases()


def stage(folder, prompts, tokenizer, **options):
    given = IngestOptions(model="unused", **options)
    planning = batches.PlanSettings.of(given, RowSelection.of(given), 512, 400)
    found = dataset.stage_prompts(prompts, given.reading, planning.scored, folder, lambda: tokenizer)
    return found, plan.stage_plan(folder, tokenizer, planning)


def outcome(name, batch_size):
    """The records, a hash of each file's schema and values, and the notices; or else the error."""
    prompts, options = CASES[name][0], dict(CASES[name][1])
    tokenizer = make_tokenizer(options.pop("around", "$A"), options.pop("chat_template", "plain"))
    tokenizer = transformers.ByT5Tokenizer() if options.pop("slow", False) else tokenizer
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(batches, "_BATCH_CHARS", batch_size or batches._BATCH_CHARS),
        mock.patch.object(rendering, "_BATCH_BYTES", batch_size or rendering._BATCH_BYTES),
        warnings.catch_warnings(record=True) as notices,
    ):
        warnings.simplefilter("always")
        try:
            records = stage(Path(folder), prompts, tokenizer, **options)
        except actdb.Error as error:
            return str(error)
        paths = (Path(folder, f"{name}.parquet") for name in ("prompts", "tokens", "rows", "completions"))
        tables = [pq.read_table(path) for path in paths if path.exists()]
    contents = [[list(map(str, table.schema.types)), table.to_pydict()] for table in tables]
    hashes = [hashlib.sha256(json.dumps(one).encode()).hexdigest()[:12] for one in contents]
    counts = [str(value) for value in asdict(records[1]).values() if value]
    return " ".join([records[0].id, *counts, *hashes, *(str(notice.message) for notice in notices)])


def batch_sizes(name):
    return BATCH_SIZES[-1:] if name.startswith("many") else BATCH_SIZES
