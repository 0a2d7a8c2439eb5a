"""Every causal family that transformers has, on a tiny model: exact, or refused by name, and never a traceback.

`python -m tests.every_family [FAMILY...]` prints a line for each. The whole sweep also checks the count in
docs/models.md. The families run in other processes, with limits on their time and memory.
"""

import json
import os
import resource
import signal
import sys
import tempfile
import traceback
import warnings
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import actdb
from actdb.ingest import job  # noqa: F401 (imported once, before the forks)
from actdb.ingest.models.checkpoint import Checkpoint
from tests.support.models import assert_rows, byte_tokenizer, ragged
from tests.support.shrinking import CONTEXT, build_tiny

PAGE = Path(__file__).parents[1] / "docs/models.md"
# Multimodal families that AutoModelForCausalLM does not list.
WRAPPERS = ("llava", "mistral3", "paligemma", "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "internvl")
EXACT, ROWS_ONLY, REFUSED, NOT_BUILT, FAILED = "exact", "exact in part", "refused", "not built", "FAILED"
_OUTCOMES = (EXACT, ROWS_ONLY, REFUSED, NOT_BUILT, FAILED)
_SECONDS, _BYTES, _PER_PROCESS = 30, 8 << 30, 60
_TOLERANCE = 1e-3
_N_NEW = 3


class Trial:
    """One family. The reference is the model that was saved, run on one prompt at a time with no cache."""

    def __init__(self, family, folder):
        self.model, self.folder, self.db = build_tiny(family), folder / family, actdb.open(folder / "store")
        self.prompts = [byte_tokenizer()(text).input_ids for text in ragged(5, longest=20)]
        self.logits(self.prompts[0])
        self.model.save_pretrained(self.folder)

    @torch.no_grad()
    def logits(self, ids):
        return self.model(input_ids=torch.tensor([ids]), use_cache=False).logits[0].double()

    def last_block(self, ids):
        """Found as the stack with the most weights that runs, so as to share nothing with actdb's own search."""
        stacks = [one for one in self.model.modules() if isinstance(one, torch.nn.ModuleList) and len(one)]
        outputs = defaultdict(list)
        hooks = [one[-1].register_forward_hook(lambda _, __, out, one=one: outputs[one].append(out)) for one in stacks]
        self.logits(ids)
        for hook in hooks:
            hook.remove()
        (output,) = outputs[max(outputs, key=lambda one: sum(p.numel() for p in one.parameters()))]
        return (output[0] if isinstance(output, tuple | list) else output).flatten(0, -2).numpy()

    def ingest(self, run, prompts, **options):
        self.db.ingest(prompts, self.folder, tokenizer=byte_tokenizer(), run=run, progress=False, **options)

    def rows(self):
        """With one prompt that is cut to the model's context."""
        long = np.random.default_rng(0).integers(2, 256, CONTEXT + 8).tolist()
        self.ingest("rows", {"input_ids": [*self.prompts, long]}, layers=-1, truncate=True, batch_tokens=70)
        expected = [self.last_block(ids) for ids in (*self.prompts, long[: Checkpoint.find(self.folder).context])]
        assert_rows(self.db.select("run = 'rows'").numpy(), np.vstack(expected), _TOLERANCE)

    def scores(self):
        self.ingest("scores", {"text": ragged(5, longest=20), "answer": [" ab"] * 5}, sites="none", score="answer")
        answer = byte_tokenizer()(" ab").input_ids
        expected = [
            sum(self.logits(ids + answer[:i])[-1].log_softmax(0)[token].item() for i, token in enumerate(answer))
            for ids in self.prompts
        ]
        found = [logprob for (logprob,) in self.db.sql("SELECT logprob FROM scores ORDER BY prompt_id").fetchall()]
        np.testing.assert_allclose(found, expected, rtol=_TOLERANCE)

    def generation(self):
        self.ingest("generation", {"input_ids": self.prompts}, sites="none", generate=_N_NEW)
        found = self.db.sql("SELECT continuation_ids FROM generations ORDER BY prompt_id").fetchall()
        for ids, (new,) in zip(self.prompts, found, strict=True):
            for i, token in enumerate([*new, 256][:_N_NEW]):
                logits = self.logits(ids + new[:i])[-1]
                assert logits.max() - logits[token] <= _TOLERANCE * logits.std(), "it is not the likeliest token"


def outcome_of(family, folder):
    """One of the outcomes, and what there is to say of it."""
    try:
        trial = Trial(family, folder)
    except Exception as error:
        return NOT_BUILT, f"{type(error).__name__}: {' '.join(str(error).split())}"
    refusals = {}
    for step in (trial.rows, trial.scores, trial.generation):
        try:
            step()
        except actdb.Error as error:
            name = family.replace("_", "").replace("-", "")[:4]
            if name not in str(error).lower().replace("_", "").replace("-", ""):
                return FAILED, f"{step.__name__} is refused without naming the family: {error}"
            refusals[step.__name__] = str(error)
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            said = " ".join(str(error).split())
            return (
                FAILED,
                f"{step.__name__}: {type(error).__name__} in {Path(place.filename).name}:{place.lineno} {said}",
            )
    if not refusals:
        return EXACT, ""
    reasons = " ".join(dict.fromkeys(refusals.values()))
    return REFUSED if "rows" in refusals else ROWS_ONLY, f"no {', '.join(refusals)}: {reasons}"


def outcomes(families):
    """Yield each one's name, outcome and remark. A process tries several, since its first takes seconds longer."""
    while families:
        reading, writing = os.pipe()
        if not (pid := os.fork()):
            try:
                resource.setrlimit(resource.RLIMIT_DATA, (_BYTES, _BYTES))
                for family in families[:_PER_PROCESS]:
                    signal.alarm(_SECONDS)
                    with tempfile.TemporaryDirectory() as folder:
                        os.write(writing, f"{json.dumps(outcome_of(family, Path(folder)))}\n".encode())
            finally:
                os._exit(0)
        os.close(writing)
        n_done = 0
        with os.fdopen(reading) as lines:
            for n_done, line in enumerate(lines, 1):
                yield families[n_done - 1], *json.loads(line)
        os.waitpid(pid, 0)
        if n_done < len(families[:_PER_PROCESS]):
            yield families[n_done], FAILED, "it ran out of time or memory"
            n_done += 1
        families = families[n_done:]


def main(names):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    families = defaultdict(list)
    for family, outcome, remark in outcomes(names or [*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *WRAPPERS]):
        families[outcome].append(family)
        print(f"{family:26} {outcome:13} {remark:.220}", flush=True)
    counts = [len(families[outcome]) for outcome in _OUTCOMES]
    line = f"| {transformers.__version__} | {sum(counts)} | {' | '.join(map(str, counts[:-1]))} |"
    print(f"\n{line}", *(f"{outcome}: {', '.join(families[outcome]) or 'none'}" for outcome in _OUTCOMES[1:]), sep="\n")
    if families[FAILED]:
        sys.exit("Some families are neither exact nor refused by name.")
    if not names and line not in PAGE.read_text():
        sys.exit(f"Put the line above into {PAGE}.")


if __name__ == "__main__":
    main(sys.argv[1:])
