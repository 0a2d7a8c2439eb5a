"""Direct effects: each head's and each MLP's share of an answer's logit, from stored rows.

With each norm's scale frozen at its value in the real pass, the logit is linear in all that was added to the stream.
So it is one direction for each row, and a share is a product with that. The shares must add up to the real logit.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from scipy.special import stdtrit
from torch import Tensor
from torch.linalg import vecdot

from actdb._util.arrays import NDArray
from actdb._util.devices import choose_device, send
from actdb._util.errors import Error
from actdb._util.spelling import option
from actdb.analyses.answers import Answers
from actdb.analyses.ends import norm_feeds_head
from actdb.analyses.options import DirectOptions
from actdb.analyses.origin import checkpoint_of, has_late_edit
from actdb.ingest.engines.outputs.logits import Head
from actdb.ingest.engines.precision import InFloat32
from actdb.ingest.models.anatomy import Anatomy
from actdb.ingest.models.checkpoint import Checkpoint
from actdb.ingest.models.hooks import body_of, device_of
from actdb.ingest.models.in_memory import InMemory, tokenizer_for
from actdb.ingest.models.loading import Loader
from actdb.ingest.models.model import Model
from actdb.probes.tables import Line, interval_columns
from actdb.query.scan.handles import Handles, array_id
from actdb.query.scan.tiles import gather
from actdb.query.select.rowset import RowSet
from actdb.query.sql.quoting import literal
from actdb.store.format.records import Run

_TILE_ROWS = 256
_LARGE = 1e3  # an input beside which a norm's epsilon is nothing
# How far the shares may be from the logit, over the sum of their sizes: in float32, and with fewer bits anywhere.
_TOLERANCES = (1e-3, 0.02)
Place = tuple[str, int | None, int | None]  # a site, a layer and a head
Read = Callable[[str, int], Tensor]  # a tile's rows at a site and layer


def direct(rows: RowSet, options: DirectOptions) -> list[Line]:
    last = rows.where("pos_from_end = 0")
    if not last.n_rows:
        raise Error(
            f"An answer follows a prompt's last token, and no such row matches {rows.description!r}. Select them."
        )
    lines = []
    for run in {run.id: run for run, _ in last.arrays.values()}.values():
        checkpoint = checkpoint_of(run, options.model)
        anatomy = Anatomy(checkpoint.skeleton(), checkpoint.text_config)
        layers = _stored_layers(run, anatomy)
        tokenizer = tokenizer_for(checkpoint, options.tokenizer).load()
        answers = Answers.of(last, run, list(options.score), tokenizer, checkpoint.text_config.vocab_size)
        with _opened(checkpoint, choose_device(options.device)) as model:
            lines += _of_run(last, run, _Shares(model, anatomy, run, layers), answers, list(options.by))
    return lines


def as_written(run: Run, site: str, layer: int, direction: NDArray, model: Any) -> NDArray:
    """What a direction among a layer's neurons (`mlp_hidden`) or heads adds to the stream, up to its length."""
    checkpoint = checkpoint_of(run, model)
    anatomy = Anatomy(checkpoint.skeleton(), checkpoint.text_config)
    tap, end = anatomy.tap(site, layer), anatomy.tap("mlp_out" if site == "mlp_hidden" else "attn_out", layer)
    if len(direction) != tap.width:
        raise Error(f"The vector is {len(direction):,} wide, and {site} is {tap.width}. Choose another site.")
    with _opened(checkpoint, torch.device("cpu")) as opened:
        modules = [body_of(opened).get_submodule(one.module) for one in (tap, end)]
        given = send(np.outer([1, 0], direction).astype(np.float32), device_of(opened))
        with_it, without = _in_float32(modules[0], given)
        written = with_it - without
        if end.module != tap.module:  # a norm follows the branch, as in Gemma 2
            with_it, without = _in_float32(modules[1], torch.stack([_LARGE * written, 0 * written]))
            written = with_it - without
    return np.asarray(written.cpu().numpy())


def _stored_layers(run: Run, anatomy: Anatomy) -> list[int]:
    """The last layers, as far down as the run kept all that they add."""
    kept, layers = {(spec.site, spec.layer) for spec in run.arrays}, list[int]()
    for layer in reversed(range(anatomy.n_layers)):
        if not all((site, layer) in kept for site in ("resid_post", "attn_heads", "mlp_out")):
            break
        layers.insert(0, layer)
    if not layers:
        raise Error(
            f"Run {run.name!r} lacks the rows for direct effects. Ingest one up to the last layer, with "
            f"{option('sites', 'resid_post,attn_heads,mlp_out')} and {option('tokens', 'last')}."
        )
    if has_late_edit(run):
        raise Error(
            f"Run {run.name!r} may be edited after its last block, so its rows do not give its logits. Use another."
        )
    # No head or MLP wrote what such an edit adds. An edit of the first layer's input counts as that input.
    for edit in run.recipe.get("edits", []):
        place = edit["layer"], edit["site"] != "resid_pre"
        if edit["site"] in ("resid_pre", "resid_mid", "resid_post", "attn_out") and place > (layers[0], False):
            raise Error(
                f"Run {run.name!r} is edited at {edit['site']} {edit['layer']}, so its heads and MLPs do not add up to "
                "its logits. Use a run whose edits are of heads or neurons, or a sweep."
            )
    return layers


@contextmanager
def _opened(checkpoint: Model, device: torch.device) -> Iterator[Any]:
    """In the type that it was saved in, so that on a CPU its weights stay mapped. They are widened as they are used."""
    with torch.inference_mode(False), torch.no_grad():
        if isinstance(checkpoint, InMemory):
            with checkpoint.borrowed():
                yield checkpoint.module
        else:
            assert isinstance(checkpoint, Checkpoint)
            yield Loader().load(
                checkpoint, getattr(torch, checkpoint.default_dtype(on_gpu=True)), device, None, head=True
            )


@dataclass
class _Shares:
    model: Any
    anatomy: Anatomy
    run: Run
    layers: list[int]

    def __post_init__(self) -> None:
        if self.model.get_output_embeddings() is None or not norm_feeds_head(self.model, self.anatomy, self.device):
            raise Error(f"{self.run.checkpoint} has no LM head right after its final norm. Use a sweep instead.")
        self._head = Head(self.model, self.anatomy.output)

    @property
    def device(self) -> torch.device:
        return device_of(self.model)

    @property
    def places(self) -> list[Place]:
        """Those of the columns of `of_tile`. What enters the first layer is the embedding, if that is layer 0."""
        places: list[Place] = [("resid_pre", self.layers[0], None)]
        for layer in self.layers:
            places += [*(("attn_heads", layer, head) for head in range(self.anatomy.n_heads)), ("mlp_out", layer, None)]
        return [*places, ("bias", None, None)]

    def of_tile(self, read: Read, answers: Tensor) -> tuple[Tensor, Tensor]:
        """The shares, [rows, places], and the real logit or difference of two."""
        final, norm = read("resid_post", self.layers[-1]), self._module("final_norm", 0)
        real, direction, bias = self._through_head(norm(final), answers)
        direction, more = _through_norm(norm, final, direction)
        shares, bias = [], bias + more
        for layer in self.layers:
            heads, more = self._of_heads(layer, read("attn_heads", layer), direction)
            mlp = vecdot(read("mlp_out", layer), direction)
            if layer == self.layers[0]:
                # Taken from the first layer's output, it would make up for any fault in that layer.
                if any((spec.site, spec.layer) == ("resid_pre", layer) for spec in self.run.arrays):
                    shares.append(vecdot(read("resid_pre", layer), direction)[:, None])
                else:
                    shares.append((vecdot(read("resid_post", layer), direction) - heads.sum(1) - more - mlp)[:, None])
            shares += [heads, mlp[:, None]]
            bias = bias + more
        return torch.cat([*shares, bias[:, None]], 1), real

    def _through_head(self, states: Tensor, answers: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The logit, its direction among the states, and the head's bias. A soft cap is frozen as a norm's scale is."""
        signs = send(np.array([1, -1], np.float32)[: answers.shape[1]], states.device)
        real = self._head.differentiable_logits(states).gather(1, answers)

        def uncapped(given: Tensor) -> Tensor:
            return self._head.differentiable_logits(given, capped=False).gather(1, answers)

        plain = uncapped(states)
        direction = _pulled_back(uncapped, states, signs * torch.where(plain == 0, 1, real / plain))
        return real @ signs, direction, real @ signs - vecdot(states, direction)

    def _of_heads(self, layer: int, outputs: Tensor, direction: Tensor) -> tuple[Tensor, Tensor]:
        """Each head's share, and that of the biases on the way from the heads to the stream."""
        project, bias = self._module("attn_heads", layer), outputs.new_zeros(1)
        if self.anatomy.tap("attn_out", layer).module != self.anatomy.tap("attn_heads", layer).module:
            direction, bias = _through_norm(self._module("attn_out", layer), project(outputs), direction)
        by_head = (outputs * _pulled_back(project, outputs, direction)).view(len(outputs), self.anatomy.n_heads, -1)
        return by_head.sum(2), bias + direction @ project(torch.zeros_like(outputs[:1]))[0]

    def _module(self, site: str, layer: int) -> Callable[[Tensor], Tensor]:
        return partial(_in_float32, body_of(self.model).get_submodule(self.anatomy.tap(site, layer).module))


def _in_float32(module: Any, rows: Tensor) -> Tensor:
    with InFloat32():
        output: Tensor = module(rows)
    return output.float()


def _pulled_back(linear: Callable[[Tensor], Tensor], rows: Tensor, direction: Tensor) -> Tensor:
    """A direction among a linear map's outputs, as one among its inputs. By autograd, so that an adapter counts."""
    with torch.enable_grad():
        given = rows.clone().requires_grad_()
        return torch.autograd.grad(linear(given), given, direction)[0]


def _through_norm(norm: Callable[[Tensor], Tensor], rows: Tensor, direction: Tensor) -> tuple[Tensor, Tensor]:
    """The same through a norm with each row's scale frozen, and the share of its bias.

    Each family has a class of its own, so its gain, its bias and whether it centres are found by trying it.
    """
    signs = send(np.resize(np.array([1, -1], np.float32), rows.shape[1]), rows.device)
    bias, alternating, shifted = norm(torch.stack([0 * signs, _LARGE * signs, _LARGE * (signs + 1)]))
    gain = (alternating - bias) * signs
    centres = bool((shifted - alternating).norm() < 0.01 * gain.norm())
    unscaled = gain * (rows - rows.mean(1, keepdim=True) if centres else rows)
    scales = (vecdot(norm(rows) - bias, unscaled) / unscaled.square().sum(1)).nan_to_num(0)
    pulled = direction * gain * scales[:, None]
    return pulled - pulled.mean(1, keepdim=True) if centres else pulled, direction @ bias


def _of_run(rows: RowSet, run: Run, shares: _Shares, answers: Answers, by: list[str]) -> list[Line]:
    """A line for each group and place. A token counts once, however many of its rows are selected."""
    names = "".join(f", c{i}" for i in range(1, 1 + len(by)))
    selected = rows.where(f"run = {literal(run.name)}").select(["prompt_id", *by])
    number = f"dense_rank() OVER (ORDER BY 0{names}) - 1"
    tokens = rows.session.fetch(
        f"SELECT {number}, * FROM (SELECT DISTINCT _row, c0{names} FROM ({selected})) ORDER BY _row"
    )
    tokens = tokens.filter((answers.for_rows(tokens["c0"].to_numpy()) >= 0).all(1))
    if not len(tokens):
        raise Error(f"No selected prompt of run {run.name!r} has both answers. Fill them in, or name other columns.")
    numbers, firsts, groups = np.unique(tokens.column(0).to_numpy(), return_index=True, return_inverse=True)
    sums = np.zeros((2, len(numbers), len(shares.places) + 1))  # of the values and their squares; the logit is last
    for start in range(0, len(tokens), _TILE_ROWS):
        tile = tokens[start : start + _TILE_ROWS]
        prompts, read = tile["c0"].to_numpy(), partial(_read, rows, run, tile["_row"].to_numpy(), shares.device)
        parts, real = (
            one.cpu().numpy() for one in shares.of_tile(read, send(answers.for_rows(prompts), shares.device))
        )
        _check_sums(run, prompts, parts, real)
        values = np.column_stack([parts, real]).astype(np.float64)
        for total, more in zip(sums, (values, values**2), strict=True):
            np.add.at(total, groups[start : start + _TILE_ROWS], more)
    keys = tokens.take(firsts).columns[3:]
    lines = []
    for i, n in enumerate(np.bincount(groups).tolist()):
        means, key = sums[0, i] / n, {name: column[i].as_py() for name, column in zip(by, keys, strict=True)}
        margins = stdtrit(max(n - 1, 1), 0.975) * np.sqrt((sums[1, i] / n - means**2).clip(0) / max(n - 1, 1))
        for (site, layer, head), mean, margin in zip(shares.places, means, margins, strict=False):
            value = interval_columns("value", (mean, mean - margin, mean + margin) if n > 1 else None)
            place = {"run": run.name, "site": site, "layer": layer, "head": head}
            lines.append(place | key | {"n_rows": n} | value | {"value": float(mean), "logit": float(means[-1])})
    return lines


def _read(rows: RowSet, run: Run, numbers: NDArray, device: torch.device, site: str, layer: int) -> Tensor:
    spec = next(spec for spec in run.arrays if (spec.site, spec.layer) == (site, layer))
    handles = Handles(rows.session.scope.stored_arrays, np.full(len(numbers), array_id(run, spec)), numbers)
    return send(gather(handles, spec.width), device)


def _check_sums(run: Run, prompts: NDArray, shares: NDArray, real: NDArray) -> None:
    is_rounded = {run.recipe.get("dtype"), *(spec.encoding for spec in run.arrays)} != {"float32"}
    is_wrong = ~(np.abs(shares.sum(1) - real) <= _TOLERANCES[is_rounded] * np.abs(shares).sum(1))
    if is_wrong.any():
        i = is_wrong.argmax()
        raise Error(
            f"In prompt {prompts[i]} of run {run.name!r}, the shares add up to {shares[i].sum():.4g}, and the logit is "
            f"{real[i]:.4g}. This model adds to its stream in a way that actdb does not know, or too few bits were "
            "kept. Use float32, or a sweep."
        )
