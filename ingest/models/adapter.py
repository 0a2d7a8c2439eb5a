"""PEFT adapters: what identifies one, and putting it on its base."""

import warnings
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import safetensors

from actdb._util.errors import Error, listing, require
from actdb._util.spelling import option
from actdb.ingest.models.fingerprint import fingerprint
from actdb.ingest.models.hub import Files, loading
from actdb.ingest.options import NameOrPath
from actdb.store.files import read_json
from actdb.store.local import content_id

_KINDS = ("LORA", "IA3")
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
        path = self.files.with_weights / "adapter_model.safetensors"
        if not path.exists():
            raise Error(
                f"Adapter {self.name} has no {path.name}, and actdb never loads pickled weights. Save it again."
            )
        return path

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

    def weight_names(self) -> list[str]:
        with loading(str(self.weights)), safetensors.safe_open(self.weights, "pt") as file:
            return list(file.keys())

    def is_for_whole(self, body_name: str) -> bool:
        """Whether it was trained on a model with a head, whose body has that name."""
        starts = (f"base_model.model.{body_name}.", "base_model.model.lm_head")
        return any(name.startswith(starts) for name in self.weight_names())

    def attach(self, model: Any) -> Any:
        """Change `model` in place. The result's `unload()` undoes that."""
        require("peft", f"Adapter {self.name}", "peft")
        import peft

        # PEFT only warns of weights that it did not use, and goes on with an adapter that does nothing.
        with loading(f"adapter {self.name}"), warnings.catch_warnings(action="ignore"):
            folder = str(self.weights.parent)
            adapted = peft.PeftModel(model, peft.PeftConfig.from_pretrained(folder))
            report = adapted.load_adapter(folder, "default", torch_device="cpu")
        for fault, keys in (
            ("weights that fit no module", report.unexpected_keys),
            ("no weights", report.missing_keys),
        ):
            if keys:
                raise Error(f"Adapter {self.name} has {fault}: {listing(keys, 2)}. Check that this is its base model.")
        return adapted.eval().requires_grad_(False)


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
