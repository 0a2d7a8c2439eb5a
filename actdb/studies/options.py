"""The options of each study. A preset fills in those that are not given."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar, Self

from actdb.ingest.options import Source, Words
from actdb.store.errors import Error, check_choice, check_count

_SMALLEST = "EleutherAI/pythia-70m"
_SMALL = "HuggingFaceTB/SmolLM2-135M"
_STEPS = (1000, 2000, 4000, 8000, 16000, 32000, 64000, 80000, 100000, 120000, 143000)


@dataclass(frozen=True, kw_only=True)
class StudyOptions:
    PRESETS: ClassVar[dict[str, dict[str, Any]]]

    preset: Annotated[str, "smoke (a minute), cpu, or paper (the source's scale, for a GPU)."] = "cpu"
    model: Annotated[Source | None, "A hub name or a folder, in place of the preset's."] = None
    seed: Annotated[int, "Decides the generated data, and any training."] = 0
    device: Annotated[str, "auto (CUDA, else CPU), cpu, cuda or cuda:N."] = "auto"
    progress: Annotated[bool, "Show progress on stderr."] = True

    def filled(self) -> Self:
        check_choice("preset", self.preset, self.PRESETS)
        check_count("seed", self.seed, 0)
        given = {name: value for name in self.PRESETS[self.preset] if (value := getattr(self, name)) is not None}
        for name, value in given.items():
            if type(usual := self.PRESETS[self.preset][name]) is int:
                check_count(name, value, min(usual, 1))
            elif type(usual) is float and not (isinstance(value, float) and 0 < value < 1):
                raise Error(f"{name} cannot be {value!r}. Give a small number, such as {usual:g}.")
        return replace(self, **self.PRESETS[self.preset] | given)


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

    prompts: Annotated[Source | None, "Texts to look into. By default, prose from Python's own manual."] = None
    n_texts: Annotated[int | None, "How many paragraphs of that prose, at most."] = None
    window: Annotated[int | None, "The texts are cut into windows of this many tokens."] = None
    choices: Annotated[Source | None, "Multiple-choice files in MMLU's layout, or a glob. By default, generated."] = (
        None
    )
    letters: Annotated[bool, "List the choices and score their letters, as MMLU does, and not their text."] = False
    stories: Annotated[Source | None, "Files in BABILong's layout, or a glob. By default, generated."] = None
    n_questions: Annotated[int | None, "How many questions of each task are used, at most."] = None
    n_filler: Annotated[int | None, "Sentences of filler in a generated story."] = None
    words: Annotated[Words, "A list of your own to remove too."] = ()


@dataclass(frozen=True, kw_only=True)
class HeadsOptions(StudyOptions):
    PRESETS: ClassVar = {
        "smoke": {"model": _SMALLEST, "n_pairs": 2, "n_generated": 2, "n_ranked": 1},
        "cpu": {"model": "EleutherAI/pythia-160m", "n_pairs": 25, "n_generated": 20, "n_ranked": 5},
        "paper": {
            "model": [f"EleutherAI/pythia-160m@step{n}" for n in _STEPS],
            "n_pairs": 25,
            "n_generated": 20,
            "n_ranked": 25,
        },
    }

    model: Annotated[Source | Iterable[Source] | None, "Checkpoints in order. The last is looked at closely."] = None  # type: ignore[assignment]
    layer: Annotated[int | None, "The block to patch. By default the middle one: 6 of 12."] = None
    pairs: Annotated[Words, "Numbers to compare, such as 9.8/9.11,5.4/5.25. The first pair is reworded."] = ()
    n_pairs: Annotated[int | None, "How many pairs are generated, if none are given."] = None
    n_generated: Annotated[int | None, "Tokens to decode."] = None
    n_ranked: Annotated[int | None, "On how many pairs every split of the heads is tried."] = None


STUDIES: dict[str, tuple[type[StudyOptions], str]] = {
    "microscope": (MicroscopeOptions, "Linearity and context by layer and token class, and what filler words carry."),
    "heads": (HeadsOptions, "Do the even heads of one layer decide whether 9.8 is bigger than 9.11?"),
}
