"""A job's training step, as an ordinary function of the whole batch that pins what its framework does."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeAlias

import numpy as np

from spmd.ir.annotations import block, kept, repeated
from spmd.ir.gradients import value_and_grad, with_gradient
from spmd.mesh.spec import TensorSpec
from spmd.tensor.dispatch import ops

from .architecture import Layer
from .autograd import Forward, Tensor, cast, holding
from .buckets import Bucket, buckets_of
from .job import MATERIALIZED, Job
from .model import Tables, decoder_layer, embedding, head
from .modules import Modules
from .optimizer import Update, adam
from .precision import FORWARD_FLOAT8, Precision
from .ranks import Ranks
from .weights import embedding_weights, head_weights, layer_weights

Tensors: TypeAlias = dict[str, Tensor]
State: TypeAlias = list[Tensors]
"""For each block, a tensor by the name of each bucket or of each weight."""

DONATE = {0: 1, 1: 2, 2: 3}
BATCH = 3
"""The step's state, and the position of its batch, as the planners' keywords."""


class Training:
    """The step of a job whose model has these `layers`. Its blocks are those, the embedding and the head."""

    def __init__(self, job: Job, layers: Sequence[Layer], ranks: Ranks, precision: Precision) -> None:
        self.job, self.layers, self.ranks, self.precision = job, layers, ranks, precision
        model = job.architecture
        self.model = model = replace(
            model,
            vocabulary=-(-model.vocabulary // job.tp) * job.tp,
            learned_positions=model.learned_positions and max(model.learned_positions, job.sequence),
        )
        self.nn = Modules(job, ranks, precision)
        framework = self.nn.framework
        stays = job.pp > 1 and framework.pipelines_stay_gathered
        self.regathers, self.scatters = job.zero == 3 and not stays, job.zero >= 2 and not stays
        """Whether each micro-batch gathers the weights, and whether it scatters its gradients."""
        self._root = job.pp == 1 and (model.tied_embeddings or (framework.root_unit and self.regathers))
        """Whether the first block has the head's weights too."""
        self._twinned = model.tied_embeddings and job.pp > 1
        """Whether the first and the last stage each train a copy of the embedding."""
        first, last = list(embedding_weights(model)), list(head_weights(model))
        if self._root:
            first, last = list(dict.fromkeys(first + last)), []
        bucket = partial(buckets_of, ranks=ranks, precision=precision, zero=job.zero)
        ends = [bucket(own, apart="embedding" if self._twinned else "") for own in (first, last)]
        middle = {layer: bucket(layer_weights(model, layer)) for layer in set(layers)}
        self.blocks = [ends[0], *map(middle.__getitem__, layers), ends[1]]

    def arguments(self) -> tuple[object, ...]:
        """Specs for `step`."""
        job, ranks, dtype = self.job, self.ranks, self.precision.master
        state = [{name: bucket.spec(dtype) for name, bucket in own.items()} for own in self.blocks]
        rows = job.global_batch, job.sequence
        batch = {"tokens": ranks.spec(rows, "int64", ranks.dp, ranks.cp)}
        if self.model.learned_positions:
            batch["positions"] = batch["tokens"]
        batch["labels"] = ranks.spec((*rows, 1), "int64", ranks.dp, ranks.cp)
        return state, state, state, batch, dict(self.table_specs()), ranks.spec((), dtype)

    def step(
        self, weights: State, means: State, squares: State, batch: Tensors, tables: Tensors, rate: Tensor
    ) -> tuple[object, ...]:
        """The loss, and the state after a step of Adam.

        If that is not fused, all that it holds until its end follows: the gradients and its denominators.
        """
        ready = [
            {} if self.regathers else self._gather(own, w)
            for own, w in zip(self.blocks, weights, strict=True)
        ]
        primals = weights if self.scatters else ready
        loss, gradients = value_and_grad(self.loss)(primals, ready, batch, tables)
        gradients = [self._reduce(number, own) for number, own in enumerate(gradients)]
        if self._twinned:
            pair = gradients[0]["embedding"], gradients[-1]["embedding"]
            for number in (0, len(self.blocks) - 1):
                with block(number):
                    gradients[number]["embedding"] = pair[0] + pair[1]
        blocks = enumerate(zip(gradients, weights, means, squares, strict=True))
        updates = [self._update(number, *own, rate=rate) for number, own in blocks]
        state = [list(part) for part in zip(*updates, strict=True)]
        held = [] if self.nn.framework.fused_optimizer else [gradients, self._roots(state[2])]
        return loss, *state, *held

    def loss(self, primals: State, ready: State, batch: Tensors, tables: Tensors) -> Tensor:
        logits = self.logits(primals, ready, batch, tables)
        with block(len(self.blocks) - 1):
            return self.nn.cross_entropy(logits, batch["labels"])

    def logits(self, primals: State, ready: State, batch: Tensors, tables: Tensors) -> Tensor:
        """`ready` has the weights that were gathered before the loop."""
        nn, model = self.nn, self.model
        copies = [self._transposed(own) for own in ready]

        def fetch(number: int) -> Tensors:
            return self._fetch(self.blocks[number], primals[number], ready[number]) | copies[number]

        with block(0):
            w = fetch(0)
            x = embedding(nn, model, w, batch["tokens"], batch.get("positions"))
            if self._root:
                root = {weight.name: self._handed_on(weight.name, w) for weight in head_weights(model)}
            if self._root and self.regathers:
                x = holding(x, [w[name] for name in ("embedding", "head") if name in w], nn.between_layers)
        for number, layer in enumerate(self.layers, 1):
            with block(number):
                x = self._layer(layer, partial(fetch, number), x, self._tables(layer, tables))
        with block(len(self.blocks) - 1):
            return head(nn, model, root if self._root else fetch(len(self.blocks) - 1), x)

    def _layer(self, layer: Layer, fetch: Callable[[], Tensors], x: Tensor, tables: Tables) -> Tensor:
        nn, recompute = self.nn, self.job.recompute
        nn.start_layer()
        run = partial(decoder_layer, nn, self.model, layer)
        if recompute == "full" or (recompute == "selective" and nn.framework.selective != "attention"):
            with repeated("recompute"):
                x = run(fetch(), x, tables)
                replays = recompute == "full" and nn.framework.replays_whole_layers
                return holding(x, [x], nn.between_layers) if replays else x
        if not self.regathers:
            return run(fetch(), x, tables)
        with repeated("backward"):
            w = fetch()
            with kept():
                return run(w, x, tables)

    def _gather(self, buckets: dict[str, Bucket], masters: Tensors) -> Tensors:
        weights: Tensors = {}
        for name, bucket in buckets.items():
            weights.update(zip(bucket.names, bucket.gather(masters[name], copying=False), strict=True))
        return weights

    def _fetch(self, buckets: dict[str, Bucket], primals: Tensors, ready: Tensors) -> Tensors:
        """A block's weights for one micro-batch, whose gradients go where they are accumulated."""
        dtype = self.precision.gradient

        def accumulating(*tensors: Tensor) -> Forward:
            return tensors, lambda *gradients: [cast(gradient, dtype) for gradient in gradients]

        def scattering(bucket: Bucket, master: Tensor) -> Forward:
            tensors = [ready[name] for name in bucket.names] if ready else bucket.gather(master, copying=True)
            return tensors, lambda *gradients: [bucket.scatter(gradients, dtype)]

        if not self.scatters:
            return dict(zip(primals, with_gradient(accumulating, *primals.values()), strict=True))
        weights: Tensors = {}
        for name, bucket in buckets.items():
            tensors = with_gradient(partial(scattering, bucket), primals[name])
            weights.update(zip(bucket.names, tensors, strict=True))
        return weights

    def _handed_on(self, name: str, w: Tensors) -> Tensor:
        """A weight of the first block, as a value that the head takes from there."""
        return self.ranks.pin(w[name], self.ranks.tp if w[name].ndim > 1 else ())

    def _transposed(self, ready: Tensors) -> Tensors:
        narrow = {name: w for name, w in ready.items() if w.dtype.name == FORWARD_FLOAT8}
        if not self.nn.framework.transposed_float8:
            return {}
        return {f"{name}_transposed": ops.assign(w) for name, w in narrow.items()}

    def _reduce(self, number: int, gradients: Tensors) -> Tensors:
        """A block's gradients by bucket, summed over all ranks and laid out as the master weights are."""
        reduced = {}
        with block(number):
            for name, bucket in self.blocks[number].items():
                if self.scatters:
                    flat = gradients[name]
                else:
                    flat = bucket.pack([gradients[each] for each in bucket.names], self.precision.gradient)
                reduced[name] = bucket.reduce(flat)
        return reduced

    def _update(self, number: int, gradients: Tensors, *state: Tensors, rate: Tensor) -> list[Tensors]:
        """A block's new weights, means and squares."""
        new: list[Tensors] = [{} for _ in state]
        with block(number):
            for name, gradient in gradients.items():
                updated = adam(gradient, Update(*[own[name] for own in state]), rate)
                for own, tensor in zip(new, updated, strict=True):
                    own[name] = tensor
        return new

    def _roots(self, squares: State) -> State:
        """The denominators that an unfused Adam makes."""
        roots = []
        for number, own in enumerate(squares):
            with block(number):
                roots.append({name: np.sqrt(abs(square)) for name, square in own.items()})
        return roots

    def table_specs(self) -> Iterator[tuple[str, TensorSpec]]:
        ranks, length, dtype = self.ranks, self.job.sequence, self.precision.compute
        for layer in self.layers:
            if layer.rope_theta is not None:
                table = ranks.spec((1, length, 1, self.model.rotary_size), dtype, (), ranks.cp)
                yield from ((f"{name} {layer.rope_theta:g}", table) for name in ("cos", "sin"))
            if self.job.attention in MATERIALIZED:
                yield f"mask {layer.window}", ranks.spec((length, length), dtype)

    def _tables(self, layer: Layer, tables: Tensors) -> Tables:
        cos, sin = (tables.get(f"{name} {layer.rope_theta or 0:g}") for name in ("cos", "sin"))
        return Tables(cos, sin, tables.get(f"mask {layer.window}"))
