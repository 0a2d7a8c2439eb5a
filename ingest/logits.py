"""The LM head, applied a few tokens at a time, so that a batch's logits are never held."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from actdb.ingest.anatomy import Tap
from actdb.ingest.capture import Collect
from actdb.ingest.hooks import device_of, hooked
from actdb.ingest.shortcuts import Shortcuts
from actdb.store.devices import send
from actdb.store.encodings import NDArray
from actdb.store.errors import Error
from actdb.store.tables import LOGIT_STATISTICS

_SLICE_VALUES = {"cpu": 1 << 24, "cuda": 1 << 28}


class Head:
    def __init__(self, model: Any, tap: Tap) -> None:
        """`tap` is the output of the model's body. Refuses a model whose own logits are not these."""
        config = model.config.get_text_config()
        self.tap, self._linear = tap, model.get_output_embeddings()
        self._scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
        self._cap = getattr(config, "final_logit_softcapping", None)
        self._rows = max(1, _SLICE_VALUES[device_of(model).type] // config.vocab_size)
        self._shortcuts = Shortcuts(self._linear or nn.Identity())
        states: list[Tensor] = []
        with torch.inference_mode(), hooked(model.base_model, tap, states.append):
            own = model(input_ids=torch.arange(2, device=device_of(model))[None], use_cache=False).logits[0].float()
            fits = states and self._linear is not None and states[0].shape[-1] == self._linear.weight.shape[-1]
            # Not `<=`: NaN is reported later, with its prompt.
            if (
                not fits
                or (self.logits(states[0][0]).to(own) - own).norm() > 8 * torch.finfo(model.dtype).eps * own.norm()
            ):
                raise Error(
                    f"{type(model).__name__} does not predict the next token by a linear head on its last state. "
                    "Leave out --score, --predictions and --generate."
                )

    def logits(self, states: Tensor) -> Tensor:
        with self._shortcuts.taken():
            logits: Tensor = self._linear(states).float()
        logits = logits if self._scale == 1 else logits.mul_(self._scale)
        return logits.div_(self._cap).tanh_().mul_(self._cap) if self._cap else logits

    def slices(self, states: Tensor) -> Iterator[tuple[int, Tensor]]:
        """Yield (first row, float32 logits)."""
        size = -(-len(states) // -(-len(states) // self._rows)) if len(states) else 1
        for start in range(0, len(states), size):
            yield start, self.logits(states[start : start + size])


class Logits:
    """The log-probability of `targets[i]` after `tokens[i]`, and if asked, the statistics of that prediction."""

    def __init__(self, head: Head, tokens: NDArray, targets: NDArray, *, described: bool) -> None:
        self.taps, self.tokens = [head.tap], tokens
        self._head, self._targets = head, targets
        self.logprobs = np.full(len(tokens), np.nan, np.float32)
        self.top = np.zeros(len(tokens) * described, np.int32)
        self.statistics = np.zeros((len(self.top), len(LOGIT_STATISTICS)), np.float32)

    def collector(self, nodes: NDArray, places: NDArray, device: torch.device) -> Collect:
        distinct, inverse = np.unique(nodes, return_inverse=True)

        def collect(tap: Tap, states: Tensor) -> None:
            for start, logits in self._head.slices(states[send(distinct, device)]):
                pairs = slice(*inverse.searchsorted([start, start + len(logits)]))
                self._read(logits, inverse[pairs] - start, places[pairs])

        return collect

    def _read(self, logits: Tensor, rows: NDArray, places: NDArray) -> None:
        # Shifted first: some models' logits are all near 1,000, where float32 keeps few digits.
        largest = logits.amax(1)
        shifted = logits.sub_(largest[:, None])
        lines, targets = (send(values, logits.device) for values in (rows, self._targets[places]))
        picked = shifted[lines, targets]
        weights = shifted.exp() if len(self.top) else shifted.exp_()
        total = weights.sum(1)
        log_total = total.log()
        self.logprobs[places] = (picked - log_total[lines]).cpu().numpy()
        if len(self.top):
            mean = shifted.mean(1)
            found = {
                "entropy": log_total - weights.mul_(shifted).sum(1) / total,
                "top_logprob": -log_total,
                "logit_max": largest,
                "logit_mean": largest + mean,
                "logsumexp": largest + log_total,
            }
            self.top[places] = shifted.argmax(1).cpu().numpy()[rows]
            found["logit_std"] = shifted.sub_(mean[:, None]).square_().mean(1).sqrt()
            self.statistics[places] = torch.stack([found[name] for name in LOGIT_STATISTICS], 1).cpu().numpy()[rows]
