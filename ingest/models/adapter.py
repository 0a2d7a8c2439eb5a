"""PEFT adapters: their files, and what identifies one."""

import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor

from actdb._util.errors import Error
from actdb._util.spelling import option
from actdb.ingest.models.fingerprint import fingerprint
from actdb.ingest.models.hub import Files
from actdb.ingest.models.weight_files import ADAPTER_FILES, find_weights, read_tensors, unwrapped
from actdb.ingest.options import NameOrPath
from actdb.store.files import read_json
from actdb.store.local import content_id

_KINDS = ("LORA", "IA3")
_CLASSIFYING_TASKS = ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS")
_CLASSIFIER = re.compile(r"For(\w+Classification|QuestionAnswering|MultipleChoice|MaskedLM)")
# These add blocks, need PEFT's own forward pass, or import a module that the file names.
_REFUSED_KEYS = ("layer_replication", "alora_invocation_tokens", "megatron_config")
# These do not change what the adapter computes.
_IDLE_KEYS = {"base_model_name_or_path", "revision", "peft_version", "inference_mode", "auto_mapping", "lora_dropout"}


@dataclass(frozen=True)
class Adapter:
    name: str
    files: Files

    @cached_property
    def settings(self) -> dict[str, Any]:
        raw = read_json(self.files.folder / "adapter_config.json")
        check_settings(self.name, raw)
        return dict(raw)

    @property
    def weights(self) -> Path:
        return find_weights(f"Adapter {self.name}", self.files.with_weights, ADAPTER_FILES)[0]

    def tensors(self) -> dict[str, Tensor]:
        return unwrapped(f"Adapter {self.name}", read_tensors([self.weights]))

    @property
    def is_for_classifier(self) -> bool:
        """Whether it was trained under a head that does not predict the next token, as a reward model's is."""
        trained_on = str(self.settings.get("auto_mapping"))  # PEFT names the class if it was given no task
        return self.settings.get("task_type") in _CLASSIFYING_TASKS or bool(_CLASSIFIER.search(trained_on))

    @property
    def rank(self) -> int:
        return int(self.settings.get("r") or 1)

    @property
    def rewrites_base(self) -> bool:
        """PiSSA and its like take the adapter's first values out of the base."""
        return self.settings.get("init_lora_weights", True) not in (True, False, "gaussian")

    def find_base(self, given: NameOrPath | None, *, weights: bool) -> tuple[NameOrPath, Files]:
        named, revision = self.settings.get("base_model_name_or_path"), self.settings.get("revision")
        if not given and not named:
            raise Error(f"Adapter {self.name} does not name its base model. Give it with {option('base_model')}.")
        base = given or (f"{named}@{revision}" if revision else str(named))
        try:
            return base, Files.find(base, weights=weights)
        except Error as error:
            raise Error(
                f"Adapter {self.name} needs its base; {option('base_model')} says where that is. {error}"
            ) from None

    def fingerprint(self) -> str:
        return identify_adapter(fingerprint([self.weights]), self.settings)


def check_settings(name: str, raw: Any) -> None:
    kind = raw.get("peft_type") if isinstance(raw, dict) else None
    reasons = [f"is of kind {kind}"] if kind not in _KINDS else [f"has {key}" for key in _REFUSED_KEYS if raw.get(key)]
    if reasons:
        raise Error(
            f"Adapter {name} {reasons[0]}, and actdb loads plain LoRA and IA3. Merge it into its base and save that."
        )


def identify_adapter(weights: str, settings: dict[str, Any]) -> str:
    # Sets are saved in any order.
    deciding = {
        key: sorted(value, key=str) if isinstance(value, list) else value
        for key, value in settings.items()
        if key not in _IDLE_KEYS
    }
    return content_id([weights, deciding])
