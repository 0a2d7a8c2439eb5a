"""Timing, memory, and the texts that the benchmarks share."""

import json
import random
import re
import statistics
import subprocess
import sys
import threading
import time
from pathlib import Path
from pydoc_data.topics import topics


def race(sides, rounds=3, before=lambda: None):
    """Run the sides in turn, `rounds` times. Returns each one's median seconds, and its last result."""
    seconds, results = {name: [] for name in sides}, {}
    for _ in range(rounds):
        for name, side in sides.items():
            results[name] = None
            before()
            started = time.perf_counter()
            results[name] = side()
            seconds[name].append(time.perf_counter() - started)
    return {name: statistics.median(values) for name, values in seconds.items()}, results


def verdict(what, value, target, at_most=False, unit="x"):
    met = value <= target if at_most else value >= target
    print(f"  => {what}: {value:.2f}{unit} (target {target}{unit}: {'met' if met else 'MISSED'})", flush=True)


def in_own_process(module, function, *args):
    """Call a benchmark's function in a new process, and return (its seconds, peak bytes that are not page cache)."""
    code = f"from benchmarks import common, {module}; common.watch({module}.{function}, *{[str(a) for a in args]!r})"
    output = subprocess.run([sys.executable, "-c", code], check=True, stdout=subprocess.PIPE, text=True).stdout
    return json.loads(output.splitlines()[-1])


def peak_memory(field="RssAnon"):
    """Start sampling, and return a function that gives the peak so far. VmRSS counts mapped files too."""
    peak = 0

    def sample():
        nonlocal peak
        while True:
            peak = max(peak, 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]))
            time.sleep(0.02)

    threading.Thread(target=sample, daemon=True).start()
    return lambda: peak


def watch(function, *args):
    """`function` may return its own seconds, to leave its imports out."""
    peak, started = peak_memory(), time.perf_counter()
    seconds = function(*args) or time.perf_counter() - started
    print(json.dumps([seconds, peak()]))


def paragraphs(n=None):
    """(topic, paragraph) pairs from Python's own help topics, in a fixed random order."""
    found = {
        text: topic for topic, page in sorted(topics.items()) for text in page.split("\n\n") if 80 < len(text) < 1500
    }
    pairs = [(topic, text) for text, topic in found.items()]
    random.Random(0).shuffle(pairs)
    return pairs[:n]


def statements(tokenizer, n):
    """Ten tokens of running text each, behind one instruction of thirty."""
    instruction = (
        "You will be shown one short statement from a technical manual. Read it with care, think about what "
        "it claims, and then decide whether it is true or false, and how sure you are of that."
    )
    head = tokenizer.decode(tokenizer(instruction)["input_ids"][:30])
    words = [word for _, text in paragraphs() for word in text.split() if word.isalpha()]
    starts = random.Random(0).choices(range(len(words) - 10), k=n)
    tails = tokenizer([" " + " ".join(words[start : start + 10]) for start in starts])["input_ids"]
    return [head + tokenizer.decode(ids[:10]) for ids in tails]


def unrelated(tokenizer, n, length):
    """Running text, with no first token in common."""
    found = {}
    for _, text in paragraphs():
        words = [word for word in text.split() if word.isalpha()]
        ids = tokenizer(" ".join(words[random.Random(text).randrange(3) :]))["input_ids"][:length]
        if len(ids) == length:
            found.setdefault(ids[0], tokenizer.decode(ids))
    return list(found.values())[:n]
