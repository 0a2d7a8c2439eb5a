"""Searching prompts with a user's regular expression, which may take for ever: (a+)+$ does on forty a's and a b.

Python cannot stop a search on another thread. So it runs in a small process, which the system ends when its time is up.
"""

import json
import subprocess
import sys

from actdb._util.errors import Error
from actdb.ingest.tokenizing import name_prompt

MAX_SEARCH_SECONDS = 5.0  # of processor time, for one batch of prompts
_SEARCH = """
import json, re, signal, sys
pattern, texts, seconds = json.load(sys.stdin)
signal.setitimer(signal.ITIMER_PROF, seconds)
compiled = re.compile(pattern)
group = compiled.groupindex.get("span", 0)
for text in texts:
    print(json.dumps([match.span(group) for match in compiled.finditer(text)]), flush=True)
"""


def find_matches(pattern: str, texts: list[str], first: int) -> list[list[tuple[int, int]]]:
    """In each text, where each match lies, or else its group named `span`. `first` is the first text's prompt_id."""
    request = json.dumps([pattern, texts, MAX_SEARCH_SECONDS])
    command = [sys.executable, "-I", "-S", "-W", "ignore", "-c", _SEARCH]  # a warning would be taken for the reason
    done = subprocess.run(command, input=request, capture_output=True, text=True)
    lines = done.stdout.splitlines()
    if done.returncode:
        i = min(len(lines), len(texts) - 1)
        reason = done.stderr.strip().splitlines()[-1:] or [f"it took over {MAX_SEARCH_SECONDS:g} seconds"]
        raise Error(
            f"{name_prompt(first + i, texts[i])} cannot be searched for {pattern!r:.80}: {reason[0]}. Simplify the "
            "pattern. A repeat within a repeat, as in (a+)+, is the usual cause."
        )
    return [list(map(tuple, json.loads(line))) for line in lines]
