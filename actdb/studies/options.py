"""The options of each study. A preset fills in those that are not given."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar, Self

from actdb._util.errors import Error, check_choice, check_count
from actdb._util.spelling import option
from actdb.ingest.loaded import is_in_memory
from actdb.ingest.options import NameOrPath
from actdb.ingest.parsing import Words, as_list, dtype_name

_SMALLEST = "EleutherAI/pythia-70m"
_SMALL = "HuggingFaceTB/SmolLM2-135M"
_TINY = "EleutherAI/pythia-31m"
_LLAMA = "meta-llama/Llama-3.2-1B"
N_POSITIONS = 8  # the recency study keeps this many last tokens of a question: enough to reach into the alias
_PYTHIA_STEPS = (1000, 2000, 4000, 8000, 16000, 32000, 64000, 80000, 100000, 120000, 143000)


@dataclass(frozen=True, kw_only=True)
class StudyOptions:
    PRESETS: ClassVar[dict[str, dict[str, Any]]]

    preset: Annotated[str, "smoke (a minute), cpu, or paper (the source's scale, for a GPU)."] = "cpu"
    model: Annotated[NameOrPath | None, "A hub name or a folder, in place of the preset's."] = None
    seed: Annotated[int, "Decides the generated data, and any training."] = 0
    dtype: Annotated[str | None, "What its ingests and sweeps compute in: float32, float16 or bfloat16."] = None
    device: Annotated[str, "auto (CUDA, else CPU), cpu, cuda or cuda:N."] = "auto"
    progress: Annotated[bool, "Show progress on stderr."] = True

    def filled(self) -> Self:
        """Checked, and with the preset's value for each option that was not given."""
        check_choice("preset", self.preset, self.PRESETS)
        check_count("seed", self.seed, 0)
        if any(map(is_in_memory, as_list(self.model))):
            raise Error(
                "A study cannot take a model in memory, since it records the model's name to resume by. "
                f"Give {option('model')} a hub name or a folder that save_pretrained wrote."
            )
        preset = self.PRESETS[self.preset]
        given = {name: getattr(self, name) for name in preset if getattr(self, name) is not None}
        for name, value in given.items():
            usual = preset[name]  # its type says what kind of value the option takes
            if type(usual) is int:
                check_count(name, value, min(usual, 1))
            elif type(usual) is float and not (isinstance(value, float) and 0 < value < 1):
                raise Error(f"{name} cannot be {value!r}. Give a small number, such as {usual:g}.")
        dtype = None if self.dtype is None else dtype_name("dtype", self.dtype)
        return replace(self, dtype=dtype, **(preset | given))


@dataclass(frozen=True, kw_only=True)
class MicroscopeOptions(StudyOptions):
    PRESETS: ClassVar = {
        "smoke": {"model": _SMALLEST, "n_texts": 12, "window": 8, "n_questions": 4, "n_filler": 2},
        "cpu": {"model": _SMALL, "n_texts": 450, "window": 16, "n_questions": 150, "n_filler": 8},
        "paper": {
            "model": "meta-llama/Llama-3.2-3B",
            "n_texts": 1000,
            "window": 64,
            "n_questions": 1000,
            "n_filler": 400,
        },
    }

    prompts: Annotated[NameOrPath | None, "Texts to look into. By default, prose from Python's own manual."] = None
    n_texts: Annotated[int | None, "How many paragraphs of that prose, at most."] = None
    window: Annotated[int | None, "The texts are cut into windows of this many tokens."] = None
    choices: Annotated[
        NameOrPath | None, "Multiple-choice files in MMLU's layout, or a glob. By default, generated."
    ] = None
    letters: Annotated[bool, "List the choices and score their letters, as MMLU does, and not their text."] = False
    stories: Annotated[NameOrPath | None, "Files in BABILong's layout, or a glob. By default, generated."] = None
    n_questions: Annotated[int | None, "How many questions of each task are used, at most."] = None
    n_filler: Annotated[int | None, "Sentences of filler in a generated story."] = None
    words: Annotated[Words, "A list of your own to remove too."] = ()


@dataclass(frozen=True, kw_only=True)
class HeadsOptions(StudyOptions):
    PRESETS: ClassVar = {
        "smoke": {"model": _SMALLEST, "n_pairs": 2, "n_generated": 2, "n_ranked": 1},
        "cpu": {"model": "EleutherAI/pythia-160m", "n_pairs": 25, "n_generated": 20, "n_ranked": 5},
        "paper": {
            "model": [f"EleutherAI/pythia-160m@step{n}" for n in _PYTHIA_STEPS],
            "n_pairs": 25,
            "n_generated": 20,
            "n_ranked": 25,
        },
    }

    model: Annotated[
        NameOrPath | Iterable[NameOrPath] | None, "Checkpoints in order. The last is looked at closely."
    ] = None  # type: ignore[assignment]
    layer: Annotated[int | None, "The block to patch. By default the middle one: 6 of 12."] = None
    pairs: Annotated[Words, "Numbers to compare, such as 9.8/9.11,5.4/5.25. The first pair is reworded."] = ()
    n_pairs: Annotated[int | None, "How many pairs are generated, if none are given."] = None
    n_generated: Annotated[int | None, "Tokens to decode."] = None
    n_ranked: Annotated[int | None, "On how many pairs every split of the heads is tried."] = None


_FACTS = "Your own facts: a file with the columns person, relation and value. By default, invented."


@dataclass(frozen=True, kw_only=True)
class RecencyOptions(StudyOptions):
    PRESETS: ClassVar = {
        "smoke": {"model": _TINY, "n_stages": 2, "n_people": 30, "rate": 1e-4, "batch_size": 60, "epochs": 1}
        | {"depth": 0.8, "pos_from_end": 0},
        "cpu": {"model": _SMALL, "n_stages": 6, "n_people": 1500, "rate": 6e-4, "batch_size": 64, "epochs": 5}
        | {"depth": 0.85, "pos_from_end": 0},
        "paper": {"model": _LLAMA, "n_stages": 6, "n_people": 16_000, "rate": 5e-5, "batch_size": 256, "epochs": 5}
        | {"depth": 0.8, "pos_from_end": 0},
    }

    facts: Annotated[NameOrPath | None, _FACTS] = None
    n_stages: Annotated[int | None, "How many sets of people are trained on in turn."] = None
    n_people: Annotated[int | None, "How many people there are in all, at most."] = None
    rate: Annotated[float | None, "Adafactor's first rate in each stage, which falls to zero."] = None
    batch_size: Annotated[int | None, "Texts in a step."] = None
    epochs: Annotated[int | None, "Passes over each stage."] = None
    lora_rank: Annotated[int, "Train a LoRA of this rank in each stage. 0 trains all weights."] = 0
    again: Annotated[int | None, "Afterwards, train on this stage once more."] = None
    mixed_epochs: Annotated[int, "Afterwards, train on all stages together for this many epochs."] = 0
    depth: Annotated[float | None, "Where the headline figures are read, as a share of the blocks."] = None
    pos_from_end: Annotated[int | None, "And at which token of the question. 0 is the last."] = None

    def filled(self) -> Self:
        full = super().filled()
        check_count("n_stages", full.n_stages, 2)
        check_count("lora_rank", full.lora_rank, 0)
        check_count("mixed_epochs", full.mixed_epochs, 0)
        check_choice("again", full.again, [None, *range(1, (full.n_stages or 0) + 1)])
        check_choice("pos_from_end", full.pos_from_end, range(N_POSITIONS))
        return full


@dataclass(frozen=True, kw_only=True)
class UnlearningOptions(StudyOptions):
    PRESETS: ClassVar = {
        "smoke": {"model": _TINY, "n_people": 8, "n_facts": 16, "rate": 5e-4, "batch_size": 16, "epochs": 12}
        | {"ascent_rate": 1e-4, "ascent_epochs": 6, "n_checkpoints": 2}
        | {"overtraining_rate": 3e-4, "overtraining_epochs": 3},
        "cpu": {"model": _TINY, "n_people": 40, "n_facts": 200, "rate": 3e-4, "batch_size": 25, "epochs": 14}
        | {"ascent_rate": 2e-5, "ascent_epochs": 12, "n_checkpoints": 6}
        | {"overtraining_rate": 4e-5, "overtraining_epochs": 5},
        "paper": {"model": "meta-llama/Llama-2-7b-hf", "n_people": 100, "n_facts": 862, "rate": 1e-5}
        | {"batch_size": 16, "epochs": 5, "ascent_rate": 3e-6, "ascent_epochs": 4, "n_checkpoints": 15}
        | {"overtraining_rate": 1e-5, "overtraining_epochs": 20},
    }

    facts: Annotated[NameOrPath | None, _FACTS] = None
    n_people: Annotated[int | None, "How many people are invented."] = None
    n_facts: Annotated[int | None, "How many facts are invented in all."] = None
    encodings: Annotated[Words, "Some of: one, three, woven, listed. By default, all."] = ()
    rate: Annotated[float | None, "AdamW's first rate in teaching, which falls to zero."] = None
    batch_size: Annotated[int | None, "Facts in a step."] = None
    epochs: Annotated[int | None, "Passes over the three versions of each fact."] = None
    ascent_rate: Annotated[float | None, "AdamW's rate in gradient ascent."] = None
    ascent_epochs: Annotated[int | None, "Its passes over the facts to forget."] = None
    n_checkpoints: Annotated[int | None, "How many checkpoints of each method are scored, at most."] = None
    overtraining_rate: Annotated[float | None, "AdamW's first rate in making the task vector."] = None
    overtraining_epochs: Annotated[int | None, "Its passes over the facts to forget."] = None


STUDIES: dict[str, tuple[type[StudyOptions], str]] = {
    "microscope": (MicroscopeOptions, "Linearity and context by layer and token class, and what filler words carry."),
    "heads": (HeadsOptions, "Do the even heads of one layer decide whether 9.8 is bigger than 9.11?"),
    "recency": (RecencyOptions, "Do activations show how recently a person was trained on?"),
    "unlearning": (UnlearningOptions, "Does the way that facts were taught decide how cleanly they are forgotten?"),
}
