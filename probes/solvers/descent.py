"""Training what has no exact solver: an MLP, or a probe behind a pool that is not linear.

There is a network for each training set, penalty and seed, and all take the same steps of Adam over the same batches,
each learning only from the examples of its own training set. Some units are kept out of every batch. Each network
stops when its loss on its share of those no longer falls, and of a training set's networks the best there is kept.
"""

import math
from collections.abc import Callable, Iterator
from itertools import pairwise, product

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import softplus

from actdb._util.arrays import NDArray
from actdb._util.devices import send
from actdb.probes.solvers.network import Layers, NetworkPredictor, Networks, bags_of
from actdb.probes.solvers.problem import CellSet, Problem, TooFewRows, usable_variances
from actdb.readouts.readout import Readout

_INNER_STRIDE = 6  # one unit in this many decides when to stop, or fewer where that would give over `_MOST_INNER`
_MOST_INNER = 8192  # examples
_BATCH_EXAMPLES = (16, 256)
_ROUND_STEPS = (16, 128)  # between two looks at the inner loss: one pass over the examples, within these limits
_PATIENCE = 4  # rounds
_HALVING_ROUNDS = 2  # after each so many, the worse half of the seeds stop: a bad start shows early
_LEAST_GAIN = 0.002  # in loss, for a round to count as progress
_SOFT_ROUNDS = 5  # at first a hard pool is trained as a softmax, or only the rows that chance ranks first would teach
_RATE = 0.1  # of Adam, for a layer with one input. It falls with the root of their number
_QUERY_RATE = 0.3  # of that
_FIRST_SCALE = 0.1  # the spread of the outputs before training
_MOMENTUM, _SQUARE_MOMENTUM, _TINY = 0.9, 0.99, 1e-8


class Descent:
    def __init__(self, problem: Problem, trainings: list[CellSet]) -> None:
        self._problem, self._options, self._device = problem, problem.options, problem.examples.device
        options, whole = problem.options, problem.whole()
        self._bags, self._pool = bags_of(whole), options.pooling
        self._cells, self._targets = whole.cells, whole.targets.astype(np.int64)
        self._random = np.random.default_rng([options.seed, 3])  # a stream apart from those of folds and controls
        self._is_inner = self._choose_inner(whole.stretches.for_each_row(whole.stretches["unit"]))
        n_classes, n_heads = problem.examples.n_classes, self._pool.n_heads if self._pool else 0
        self._n_heads = n_heads
        n_scores = n_classes if n_classes > 2 else 1
        self._sizes = [problem.examples.width, *options.hidden_sizes, n_scores * max(n_heads, 1) + n_heads]

        # From here on, each array has a line for each network.
        grid = np.array(list(product(range(len(trainings)), range(len(options.penalties)), range(options.seeds))))
        self._trainings, self._penalties, self._seeds = grid.T
        self._leanings = self._tensor(self._head_leanings(n_scores))
        members = np.array([np.isin(range(problem.n_cells), list(training)) for training in trainings])
        # What an example of each cell and class weighs, [networks, cells, classes].
        weights = members[:, :, None] * np.array([problem.class_weights(one) for one in trainings])[:, None]
        self._weights = weights[self._trainings]
        self._n_fitted, self._n_inner = (self._total_weights(is_own) for is_own in (~self._is_inner, self._is_inner))
        if not self._n_inner.all():
            raise TooFewRows(
                "A training fold has too few groups (distinct prompts, by default) to spare some that say when to "
                "stop. Add examples, or use a linear probe with the pool mean or last."
            )
        self._means, self._scales = (self._tensor(values[self._trainings]) for values in self._moments(members))

    def _choose_inner(self, units: NDArray) -> NDArray:
        """Whether each example is one of those that decide when to stop. Every cell and class has its share."""
        _, firsts, owners = np.unique(units, return_index=True, return_inverse=True)
        classes = self._targets[firsts]
        order = np.lexsort((self._random.random(len(firsts)), self._cells[firsts], classes))
        rank_in_class = np.arange(len(order)) - classes[order].searchsorted(classes[order])
        stride = max(_INNER_STRIDE, min(len(units) // _MOST_INNER, len(firsts) // (4 * self._problem.n_cells)))
        is_inner = np.zeros(len(firsts), bool)
        is_inner[order] = rank_in_class % stride == _INNER_STRIDE // 2  # a rare class keeps all that it has
        return np.asarray(is_inner[owners])

    def _total_weights(self, is_counted: NDArray) -> NDArray:
        counts = np.zeros(self._weights.shape[1:])
        np.add.at(counts, (self._cells[is_counted], self._targets[is_counted]), 1)
        return np.asarray((self._weights * counts).sum((1, 2)))

    def _moments(self, members: NDArray) -> tuple[NDArray, NDArray]:
        """The mean and the spread of each training set's rows."""
        bags, n_cells = self._bags, self._problem.n_cells
        totals = torch.zeros(2, n_cells, len(bags.shift), dtype=torch.float64, device=self._device)
        for places, owners in bags.tiles(bags.tile_rows()):
            rows, is_member = bags.read(places), self._tensor(self._cells[owners] == np.arange(n_cells)[:, None])
            totals[0] += is_member @ rows
            totals[1] += is_member @ rows.square_()
        shares = members / (members @ np.bincount(self._cells, bags.lengths, n_cells))[:, None]
        means, squares = torch.from_numpy(shares) @ totals.cpu()
        scales = usable_variances(squares - means**2, squares).sqrt()
        if not self._options.standardize:  # one scale for all dimensions, since Adam's steps have a fixed size
            scales = scales.square().mean(1, keepdim=True).sqrt().expand_as(scales)
        return means.numpy(), scales.numpy()

    def _tensor(self, values: NDArray) -> Tensor:
        return send(np.asarray(values, np.float32), self._device)

    @torch.enable_grad()
    def fit(self) -> list[tuple[NetworkPredictor, float]]:
        """For each training set, its best network and that one's penalty."""
        adam = _Adam(self._first_values(), self._tensor(self._rates()))
        best_values, running = adam.values.clone(), np.arange(len(self._seeds))
        best_losses, n_idle = np.full(len(running), np.inf), np.zeros(len(running), int)
        is_hard = self._pool is not None and self._pool.kind in ("max", "top", "rolling")
        is_weight = self._tensor(self._for_each_value(lambda n: 1, 0))
        decays = self._tensor(1 / (np.array(self._options.penalties)[self._penalties] * self._n_fitted))
        for number, batches in enumerate(self._rounds()):
            soft = is_hard and number < _SOFT_ROUNDS
            penalty = decays[send(running, self._device), None] * is_weight
            for batch in batches:
                adam.step(self._gradient(adam.values, running, batch, soft).addcmul_(adam.values, penalty))
            losses = self._inner_losses(adam.values, running)
            n_idle[running] = np.where(soft | (losses < best_losses[running] - _LEAST_GAIN), 0, n_idle[running] + 1)
            better = np.flatnonzero(losses < best_losses[running])
            best_losses[running[better]] = losses[better]
            best_values[send(running[better], self._device)] = adam.values[send(better, self._device)]
            going_on = np.flatnonzero((n_idle[running] < _PATIENCE) & self._leading(best_losses, number)[running])
            running = running[going_on]
            adam.keep(send(going_on, self._device))
            if not len(running):
                break
        by_training = best_losses.reshape(self._trainings[-1] + 1, -1)
        chosen = by_training.argmin(1) + np.arange(len(by_training)) * by_training.shape[1]
        return [
            (
                NetworkPredictor(self._readout(best_values, i), i not in running),
                self._options.penalties[self._penalties[i]],
            )
            for i in chosen.tolist()
        ]

    def _leading(self, losses: NDArray, number: int) -> NDArray:
        """Whether each network is among the seeds of its training set and penalty that may go on after this round."""
        n_seeds = self._options.seeds
        ranks = losses.reshape(-1, n_seeds).argsort(kind="stable").argsort().ravel()
        return np.asarray(ranks < max(1, n_seeds >> (number + 1) // _HALVING_ROUNDS))

    def _rounds(self) -> Iterator[list[NDArray]]:
        """Each round's batches of examples, until `max_passes` over them are made."""
        examples = np.flatnonzero(~self._is_inner)
        size = int(np.clip(len(examples) // _ROUND_STEPS[0], *_BATCH_EXAMPLES))
        n_batches = max(1, len(examples) // size)
        batches: list[NDArray] = []
        for _ in range(self._options.max_passes):
            for batch in np.array_split(self._random.permutation(examples), n_batches):
                batches.append(batch)
                if len(batches) == np.clip(n_batches, *_ROUND_STEPS):
                    yield batches
                    batches = []
        if batches:
            yield batches

    def _gradient(self, values: Tensor, running: NDArray, batch: NDArray, soft: bool) -> Tensor:
        """Of each network's mean loss, as far as this batch tells."""
        values = values.detach().requires_grad_()
        layers = self._layers(values, running)
        # The tiles' gradients are added up first, and then go through the scaling once.
        leaves = [(weights.detach().requires_grad_(), bias.detach().requires_grad_()) for weights, bias in layers]
        n_examples = len(self._is_inner) - np.count_nonzero(self._is_inner)
        scale = self._tensor(n_examples / len(batch) / self._n_fitted[running])
        for tile, shares in Networks(leaves, self._pool).shares(self._bags.only(batch), soft=soft):
            self._losses(shares.sum(-1), batch[tile], running).backward(scale)
        gradients = [leaf.grad for layer in leaves for leaf in layer]
        (gradient,) = torch.autograd.grad([one for layer in layers for one in layer], values, gradients)
        return gradient

    def _inner_losses(self, values: Tensor, running: NDArray) -> NDArray:
        inner = np.flatnonzero(self._is_inner)
        scores = Networks(self._layers(values, running), self._pool).scores(self._bags.only(inner))
        return np.asarray(self._losses(scores, inner, running).cpu().numpy() / self._n_inner[running])

    def _losses(self, scores: Tensor, examples: NDArray, running: NDArray) -> Tensor:
        """Each network's weighted sum of cross-entropies, from scores [examples, networks, scores]."""
        targets = self._targets[examples]
        if scores.shape[-1] == 1:
            losses = softplus(scores[..., 0] * self._tensor(1 - 2 * targets)[:, None])
        else:
            losses = -scores.log_softmax(-1).take_along_dim(send(targets, self._device)[:, None, None], -1)[..., 0]
        return (losses * self._tensor(self._weights[running][:, self._cells[examples], targets].T)).sum(0)

    def _layers(self, values: Tensor, networks: NDArray) -> Layers:
        """`values` has a line for each network, which learns on standardised rows. These layers take shifted ones."""
        shapes = list(pairwise(self._sizes))
        parts = values.split([size for n_in, n_out in shapes for size in (n_in * n_out, n_out)], 1)
        layers = [(w.unflatten(1, (b.shape[1], -1)), b) for w, b in zip(parts[::2], parts[1::2], strict=True)]
        own = send(networks, self._device)
        if self._n_heads:
            layers[-1] = self._with_leaning_queries(layers[-1][0], own), layers[-1][1]
        weights = layers[0][0] / self._scales[own, None]
        return [(weights, layers[0][1] - (weights * self._means[own, None]).sum(-1)), *layers[1:]]

    def _with_leaning_queries(self, weights: Tensor, networks: Tensor) -> Tensor:
        """A head's query is its own weights, or their negative, plus what it learns more slowly.

        So it looks at the rows that it scores highest or lowest. A query that is free from the start tends to settle
        on rows by which the training examples can be memorised.
        """
        n_heads = self._n_heads
        values, queries = weights.split([weights.shape[1] - n_heads, n_heads], 1)
        return torch.cat([values, queries + self._leanings[networks] @ values], 1)

    def _head_leanings(self, n_scores: int) -> NDArray:
        """[networks, heads, heads x scores]. Heads take the scores in turn, or with one score, its two signs."""
        heads = np.arange(self._n_heads)
        turns = self._seeds[:, None] + heads
        is_own = (heads * n_scores + turns % n_scores)[..., None] == np.arange(self._n_heads * n_scores)
        return np.asarray(is_own * (1 if n_scores > 1 else (-1) ** turns[..., None]))

    def _rates(self) -> NDArray:
        rates = self._for_each_value(lambda n: _RATE / math.sqrt(n), _RATE / 4)
        stop = len(rates) - self._sizes[-1]  # of the last layer's weights, which end with the queries
        rates[stop - self._n_heads * self._sizes[-2] : stop] *= _QUERY_RATE
        return rates

    def _for_each_value(self, of_weight: Callable[[int], float], of_bias: float) -> NDArray:
        """A number for each of a network's values. A weight's depends on its layer's number of inputs."""
        parts = [
            (np.full(n_in * n_out, of_weight(n_in)), np.full(n_out, of_bias)) for n_in, n_out in pairwise(self._sizes)
        ]
        return np.concatenate([part for layer in parts for part in layer])

    def _first_values(self) -> Tensor:
        spreads = self._for_each_value(lambda n: 1 / math.sqrt(n), 0)
        spreads[-(self._sizes[-2] + 1) * self._sizes[-1] :] *= _FIRST_SCALE
        seeds = range(self._options.seeds)
        starts = [np.random.default_rng([self._options.seed, 4, seed]).normal(0, spreads) for seed in seeds]
        return self._tensor(np.array(starts, np.float32)[self._seeds])

    def _readout(self, values: Tensor, network: int) -> Readout:
        found = self._layers(values[network : network + 1], np.array([network]))
        (weights, bias), *later = ((w[0].double().cpu().numpy(), b[0].double().cpu().numpy()) for w, b in found)
        return Readout(((weights, bias - weights @ self._bags.shift.double().cpu().numpy()), *later), self._pool)


class _Adam:
    """Torch's own cannot let some lines of a tensor go, as networks that have stopped must."""

    def __init__(self, values: Tensor, rates: Tensor) -> None:
        self.values, self._rates, self._n_steps = values, rates, 0
        self._mean, self._square = torch.zeros_like(values), torch.zeros_like(values)

    def step(self, gradient: Tensor) -> None:
        self._n_steps += 1
        self._mean.lerp_(gradient, 1 - _MOMENTUM)
        self._square.lerp_(gradient.square_(), 1 - _SQUARE_MOMENTUM)
        correction = math.sqrt(1 - _SQUARE_MOMENTUM**self._n_steps) / (1 - _MOMENTUM**self._n_steps)
        self.values.addcdiv_(self._mean, self._square.sqrt().add_(_TINY).div_(self._rates), value=-correction)

    def keep(self, lines: Tensor) -> None:
        self.values, self._mean, self._square = self.values[lines], self._mean[lines], self._square[lines]
