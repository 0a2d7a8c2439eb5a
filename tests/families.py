"""What each family of models supports, by trial. `python -m tests.families` writes the table in docs/models.md."""

import re
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch

import actdb
from actdb.ingest.models.anatomy import SITES
from tests.support.models import Tiny, assert_rows, build, ragged, reloaded

PAGE = Path(__file__).parents[1] / "docs/models.md"
NAMES = {
    "llama": "Llama",
    "mistral": "Mistral",
    "qwen2": "Qwen 2",
    "qwen3": "Qwen 3",
    "qwen3_moe": "Qwen 3 MoE",
    "mixtral": "Mixtral",
    "gemma2": "Gemma 2",
    "gemma3_text": "Gemma 3",
    "gemma3": "Gemma 3, multimodal",
    "phi": "Phi",
    "phi3": "Phi 3",
    "olmo2": "OLMo 2",
    "gpt2": "GPT-2",
    "gpt_neox": "GPT-NeoX, Pythia",
    "bloom": "BLOOM",
    "bert": "BERT",
    "opt": "OPT",
    "falcon": "Falcon",
    "gptj": "GPT-J",
    "gpt_neo": "GPT-Neo",
    "mamba": "Mamba",
    "llama4_text": "Llama 4",
    "qwen3_5_text": "Qwen 3.5",
    "qwen3_next": "Qwen 3 Next",
    "lfm2": "LFM 2",
    "jamba": "Jamba",
    "gpt_oss": "gpt-oss",
    "olmoe": "OLMoE",
    "deepseek_v3": "DeepSeek V3",
}


def table_line(family, folder):
    """Whatever is not refused must equal solo passes."""
    model, db, texts = Tiny(build(family), folder / "model"), actdb.open(folder / "store"), ragged(8)
    sites = list(SITES)
    with warnings.catch_warnings(record=True) as notices:
        warnings.simplefilter("always", actdb.Notice)
        while not db.sql("FROM runs").fetchall():
            try:
                db.ingest(texts, model.folder, sites=sites, batch_tokens=70, progress=False)
            except actdb.Error as error:
                if not (named := re.match(r"Site '(\w+)'", str(error))):
                    raise
                sites.remove(named[1])
        packs = _packs(notices)
        notices.clear()
        _check_in_bfloat16(db, model, texts)
        assert _packs(notices) == packs
        scores = _scores(db, model, texts)
    for site in sites:
        for layer in [2] if site == "final_norm" else range(3):
            found = db.select(f"run = 'base' AND site = '{site}' AND layer = {layer}").numpy()
            assert_rows(found, model.rows(texts, site, layer), 3e-4)
    refused = ", ".join(f"`{site}`" for site in SITES if site not in sites) or "none"
    return f"| {NAMES[family]} | {refused} | {'yes' if packs else 'no'} | {'yes' if scores else 'no'} |"


def _packs(notices):
    assert not [notice.message for notice in notices if "fails the self-check" in str(notice.message)]
    return not any("cannot be packed" in str(notice.message) for notice in notices)


def _check_in_bfloat16(db, model, texts):
    """Against solo passes in the same type. By each prompt's median, since rounding can throw single tokens far."""
    db.ingest(texts, model.folder, run="half", layers=2, dtype="bfloat16", batch_tokens=16_384, progress=False)
    kind = type(model.model)
    twin = reloaded(model, kind.from_pretrained(model.folder, dtype=torch.bfloat16, attn_implementation="eager"))
    for i, text in enumerate(texts):
        found, expected = db.select(f"run = 'half' AND prompt_id = {i}").numpy(), twin.solo(text)
        assert np.median(np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)) < 0.05


def _scores(db, model, texts):
    try:
        db.ingest(
            {"text": texts, "answer": [" ab"] * len(texts)},
            model.folder,
            run="s",
            sites="none",
            score="answer",
            progress=False,
        )
    except actdb.Error as error:
        if "next token" not in str(error) and "LM head" not in str(error):
            raise
        return False
    found = [logprob for (logprob,) in db.sql("SELECT logprob FROM scores ORDER BY prompt_id").fetchall()]
    assert found == pytest.approx([model.score(text, " ab") for text in texts], rel=1e-3)
    return True


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as root:
        lines = "".join(f"{table_line(family, Path(root, family))}\n" for family in NAMES)
    PAGE.write_text(re.sub(r"(\| scores \|\n.*\n)(\|.*\n)*", lambda match: match[1] + lines, PAGE.read_text()))
