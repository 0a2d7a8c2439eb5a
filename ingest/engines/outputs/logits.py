"""The LM head, applied a few tokens at a time, so that a batch's logits are never held."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from actdb._util.arrays import NDArray
from actdb._util.devices import send
from actdb._util.errors import Error
from actdb._util.spelling import option
from actdb.ingest.engines.memory import running
from actdb.ingest.engines.precision import InFloat32
from actdb.ingest.engines.products import products
from actdb.ingest.engines.rows import Collect
from actdb.ingest.engines.transfer import to_host
from actdb.ingest.models.anatomy import Tap
from actdb.ingest.models.hooks import body_of, device_of, hooked
from actdb.store.format.tables import LOGIT_STATISTICS

_SLICE_VALUES = {"cpu": 1 << 24, "mps": 1 << 24, "cuda": 1 << 28}  # logits at a time
_ROUNDINGS = 8
_LEAST_LEAK = 1e-3  # how far a later token must move the logits, for that not to be rounding


def without_head() -> str:
    """The remedy for a model whose logits we cannot compute."""
    return f"Leave out {option('score')}, {option('predictions')} and {option('generate')}."


class Head:
    def __init__(self, model: Any, tap: Tap) -> None:
        """`tap` is the output of the model's body. Refuses a model whose own logits are not these."""
        config = model.config.get_text_config()
        self.tap, self._linear = tap, model.get_output_embeddings()
        self._scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
        self._scale *= getattr(config, "lm_head_multiplier", None) or 1
        self._cap = getattr(config, "final_logit_softcapping", None) or getattr(config, "logits_soft_cap", None)
        self.n_rows_at_once = max(1, _SLICE_VALUES[device_of(model).type] // config.vocab_size)
        self._product = _in_float32(self._linear)
        with running(model, "give logits", without_head()):
            self._check(model)

    @torch.inference_mode()
    def _check(self, model: Any) -> None:
        name, eps = type(model).__name__, torch.finfo(model.dtype).eps
        states: list[Tensor] = []
        with hooked(body_of(model), self.tap, states.append):
            ids = send(np.array([[5, 6], [5, 7]]), device_of(model))  # lower ids are often padding, which is masked
            own = model(input_ids=ids, use_cache=False).logits.float()
        found = self.logits(states[0][0]) if states and states[0].shape[-1] == self._linear.weight.shape[-1] else None
        # Written so that NaN passes. It is reported later, with its prompt.
        if found is None or found.shape != own[0].shape or _distance(found.to(own), own[0]) > _ROUNDINGS * eps:
            raise Error(f"{name} does not predict the next token by a linear head on its last state. {without_head()}")
        if _distance(own[1, 0], own[0, 0]) > max(_LEAST_LEAK, _ROUNDINGS * eps):
            raise Error(f"{name} sees the next token, so it does not predict it. {without_head()}")

    def logits(self, states: Tensor) -> Tensor:
        """In float32 whatever the model's type: logits near 1,000, as Pythia's are, step by 1 in float16."""
        logits = self._product(states)
        logits = logits if self._scale == 1 else logits.mul_(self._scale)
        return logits.div_(self._cap).tanh_().mul_(self._cap) if self._cap else logits

    def gradient(self, states: Tensor, rows: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        """By `states`, of the sum of `weights[i]` times the log-probability of `targets[i]` after `states[rows[i]]`."""
        given = states.detach().float().requires_grad_()
        with torch.enable_grad():
            logits = self.differentiable_logits(given)
            total = logits.log_softmax(1)[rows.to(logits.device), targets.to(logits.device)] @ weights.to(logits.device)
        return torch.autograd.grad(total, given)[0]

    def differentiable_logits(self, states: Tensor, *, capped: bool = True) -> Tensor:
        logits = _widening(self._linear, states)
        logits = logits if self._scale == 1 else logits * self._scale
        return (logits / self._cap).tanh() * self._cap if self._cap and capped else logits

    def slices(self, states: Tensor) -> Iterator[tuple[int, Tensor]]:
        """Yield (first row, float32 logits)."""
        if not len(states):
            return
        n_slices = math.ceil(len(states) / self.n_rows_at_once)
        size = math.ceil(len(states) / n_slices)  # equal, since a small last slice would be slow
        for start in range(0, len(states), size):
            yield start, self.logits(states[start : start + size])


def _distance(found: Tensor, expected: Tensor) -> Tensor:
    distance: Tensor = (found - expected).norm() / expected.norm()
    return distance


def _in_float32(head: Any) -> Callable[[Tensor], Tensor]:
    """The fastest way to get this head's product in float32."""
    if type(head) is not nn.Linear or "forward" in vars(head) or head._forward_hooks or head._forward_pre_hooks:
        return partial(_widening, head)  # adapted, offloaded or hooked
    if head.weight.is_cuda:
        if head.weight.dtype == torch.float32:
            return head
        # Before Ampere, cuBLAS cannot give float32 from bfloat16.
        if head.weight.dtype == torch.bfloat16 and torch.cuda.get_device_capability(head.weight.device) < (8, 0):
            return partial(_widening, head)
        return partial(_summing_in_float32, head)
    if not head.weight.is_cpu:
        return partial(_widening, head)
    n_tokens, width = head.weight.shape  # tied weights may have another shape than the module was made with
    wide = nn.Linear(width, n_tokens, head.bias is not None, device="meta")
    wide.load_state_dict({name: value.float() for name, value in head.state_dict().items()}, assign=True)
    product = products([wide.requires_grad_(False)])[wide]
    return lambda states: product(states.float())


def _widening(head: nn.Module, states: Tensor) -> Tensor:
    with InFloat32():
        logits: Tensor = head(states.float())
    return logits.float()


def _summing_in_float32(head: nn.Linear, states: Tensor) -> Tensor:
    """The same values as widening both sides first, at the speed of 16 bits."""
    logits = torch.mm(states.to(head.weight), head.weight.T, out_dtype=torch.float32)
    return logits if head.bias is None else logits.add_(head.bias)


@dataclass(frozen=True)
class Predicted:
    logprobs: NDArray
    top: NDArray  # these two are empty unless the predictions were to be described
    statistics: NDArray


class Logits:
    """The log-probability of `targets[i]` after `tokens[i]`, and if asked, the statistics of that prediction."""

    def __init__(self, head: Head, tokens: NDArray, targets: NDArray, *, described: bool) -> None:
        self.taps, self.tokens = [head.tap], tokens
        self._head, self.targets = head, targets
        self._described = described
        # For each slice of logits: its places among the tokens, and its results, which stay on the device.
        self._places: list[NDArray] = []
        self._results: list[list[Tensor]] = []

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
        lines, targets = (send(values, logits.device) for values in (rows, self.targets[places]))
        picked = shifted[lines, targets]
        weights = shifted.exp() if self._described else shifted.exp_()
        total = weights.sum(1)
        log_total = total.log()
        results = [picked - log_total[lines]]
        if self._described:
            mean = shifted.mean(1)
            found = {
                "entropy": log_total - weights.mul_(shifted).sum(1) / total,
                "top_logprob": -log_total,
                "logit_max": largest,
                "logit_mean": largest + mean,
                "logsumexp": largest + log_total,
            }
            results.append(shifted.argmax(1)[lines])
            found["logit_std"] = shifted.sub_(mean[:, None]).square_().mean(1).sqrt()
            results.append(torch.stack([found[name] for name in LOGIT_STATISTICS], 1)[lines])
        self._places.append(places)
        self._results.append(results)

    def start_copying(self) -> Callable[[], Predicted]:
        """Once every token is read. The result waits for the device."""
        arrived = to_host([torch.cat(pieces) for pieces in zip(*self._results, strict=True)])

        def finish() -> Predicted:
            n_described = len(self.tokens) if self._described else 0
            logprobs, top = np.full(len(self.tokens), np.nan, np.float32), np.zeros(n_described, np.int32)
            statistics = np.zeros((n_described, len(LOGIT_STATISTICS)), np.float32)
            for out, values in zip((logprobs, top, statistics), arrived(), strict=False):
                out[np.concatenate(self._places)] = values
            return Predicted(logprobs, top, statistics)

        return finish
