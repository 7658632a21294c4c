"""Linear layers and experts, with the collectives that tensor and expert parallelism put around them."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial, reduce
from itertools import cycle
from operator import add

from spmd.ir.annotations import kept
from spmd.ir.gradients import with_gradient
from spmd.mesh.layout import Axes
from spmd.tensor.dispatch import ops

from .autograd import Forward, Tensor, both_ways, cast
from .frameworks import framework_of
from .job import Job
from .linear_ops import linear, linear_input_grad, linear_weight_grad
from .precision import BACKWARD_FLOAT8, FORWARD_FLOAT8, Precision
from .ranks import Ranks, without

Weights = Mapping[str, Tensor]
Pin = Callable[[Tensor], Tensor]


class Linears:
    """Data is [batch, sequence, ...]. The residual stream lies as `between_layers` pins it."""

    def __init__(self, job: Job, ranks: Ranks, precision: Precision) -> None:
        self.job, self.ranks, self.precision, self.framework = job, ranks, precision, framework_of(job)
        direct = self.framework.gradient_buffer and job.zero < 2
        self._weight_gradients = precision.gradient if direct else precision.compute
        self._saving = job.recompute == "selective" and self.framework.selective == "alternate_matmuls"
        self.start_layer()

    def start_layer(self) -> None:
        self._alternating = cycle([True, False])

    def saved(self, chosen: bool = True) -> AbstractContextManager[None]:
        """Marks what selective recomputation keeps, where it goes op by op."""
        return kept() if self._saving and chosen else nullcontext()

    def between_layers(self, x: Tensor) -> Tensor:
        return self.ranks.pin(x, self.ranks.dp, self.ranks.residual)

    def across_tp(self, x: Tensor) -> Tensor:
        """Whole on every tensor-parallel rank."""
        return self.ranks.pin(x, self.ranks.dp, self.ranks.cp)

    def column(self, x: Tensor, w: Weights, *names: str) -> list[Tensor]:
        """Products whose outputs tp cuts. The gradient of x is reduced."""
        return self._products(x, w, names, self.across_tp, self.between_layers, _unchanged, _unchanged)

    def row(self, x: Tensor, w: Weights, name: str) -> Tensor:
        """A product whose inputs tp cuts. Its result is reduced."""
        return self._products(x, w, [name], _unchanged, _unchanged, self._reduced, self.across_tp)[0]

    def replicated(self, x: Tensor, w: Weights, *names: str) -> list[Tensor]:
        """Products of whole weights with each rank's part of the residual stream."""
        return self._products(x, w, names, _unchanged, _unchanged, _unchanged, _unchanged)

    def embed(self, ids: Tensor, table: Tensor, cut: bool) -> Tensor:
        """Rows of a table, which tp may `cut`."""
        ranks = self.ranks

        def forward(table: Tensor) -> Forward:
            def backward(g: Tensor) -> list[Tensor]:
                rows = ops.embedding_grad(
                    ids, table, cast(self.across_tp(g) if cut else g, self._weight_gradients)
                )
                return [ranks.pin(rows, ranks.tp, partial=ranks.data) if cut else rows]

            return [self.between_layers(ops.embedding(ids, table))], backward

        return with_gradient(forward, table)[0]

    def experts(
        self, x: Tensor, chosen: Tensor, shares: Tensor, w: Weights, activate: Callable[..., Tensor]
    ) -> Tensor:
        """The sum of the `chosen` experts' MLPs. As in Megatron-LM, `shares` weigh their activations."""
        ranks, count = self.ranks, w["experts_up"].shape[0]
        sequence = ranks.cp + ranks.tp if ranks.ep else ranks.cp
        by_token = partial(_pinned, ranks, (ranks.dp, sequence))
        groups = without(ranks.dp, ranks.ep), without(sequence, ranks.ep)
        by_expert = partial(_pinned, ranks, (*groups, ranks.ep)) if ranks.ep else _unchanged
        back = by_token if ranks.ep else _unchanged

        def grouped(value: Tensor) -> Tensor:
            """Each rank sorts its own tokens."""
            return value.reshape(x.shape[0], ranks.mesh.count(sequence), -1, *value.shape[2:])

        def dispatch(value: Tensor) -> tuple[Tensor, Tensor]:
            value = grouped(both_ways(value, by_token, self.between_layers))
            rows, counts = ops.dispatch_tokens(value, chosen, num_experts=count)
            with self.saved():
                return both_ways(rows, by_expert, back), counts

        chosen = grouped(by_token(chosen))
        (rows, counts), (shares, _) = dispatch(x), dispatch(shares[..., None])
        products = partial(self._grouped_products, counts=ranks.pin(counts, *groups))
        hidden = activate(*products(rows, w, "experts_gate", "experts_up"), shares)
        (rows,) = products(hidden, w, "experts_down")
        with self.saved():
            rows = both_ways(rows, back, by_expert)
        total = ops.combine_tokens(rows, chosen, num_experts=count)
        return both_ways(
            both_ways(total, _unchanged, by_token).sum(3).reshape(x.shape), self._reduced, by_token
        )

    def _grouped_products(self, rows: Tensor, w: Weights, *names: str, counts: Tensor) -> list[Tensor]:
        dtype, copies = self.precision.compute, [w.get(f"{name}_transposed") for name in names]

        def forward(rows: Tensor, *weights: Tensor) -> Forward:
            narrow = _is_narrow(weights[0])
            rows = cast(rows, FORWARD_FLOAT8) if narrow else rows

            def backward(*incoming: Tensor) -> list[Tensor]:
                gs = [cast(g, BACKWARD_FLOAT8) if narrow else g for g in incoming]
                pairs = zip(gs, _for_backward(weights, copies), strict=True)
                for_rows = reduce(add, [ops.grouped_matmul(*pair, counts, out_dtype=dtype) for pair in pairs])
                wide = self._weight_gradients
                return [for_rows, *[ops.grouped_matmul_grad(g, rows, counts, out_dtype=wide) for g in gs]]

            product = partial(ops.grouped_matmul, transpose_y=True, out_dtype=dtype)
            return [product(rows, weight, counts) for weight in weights], backward

        return with_gradient(forward, rows, *[w[name] for name in names])

    def _reduced(self, x: Tensor) -> Tensor:
        with self.saved(self.job.sequence_parallel):
            return self.between_layers(x)

    def _products(
        self,
        x: Tensor,
        w: Weights,
        names: Sequence[str],
        take: Pin,
        give_back: Pin,
        give: Pin,
        take_back: Pin,
    ) -> list[Tensor]:
        """`take` pins x and `give` the products. `take_back` and `give_back` pin their gradients."""
        weights = [w[name] for name in names]
        biases = [w[f"{name}_bias"] for name in names if f"{name}_bias" in w]
        transposed = [w.get(f"{name}_transposed") for name in names]
        narrow, dtype, count = _is_narrow(weights[0]), self.precision.compute, len(names)
        joint = self.framework.joint_products
        kernels = [slice(0, count)] if joint else [slice(at, at + 1) for at in range(count)]

        def forward(x: Tensor, *parameters: Tensor) -> Forward:
            weights, biases = parameters[:count], parameters[count:]
            own = cast(x, FORWARD_FLOAT8) if narrow else x
            whole, products = take(own), []
            for at in kernels:
                with self.saved(names[0] != "router" and next(self._alternating)):
                    products += linear(whole, *weights[at], *biases[at], biased=bool(biases), dtype=dtype)

            def backward(*incoming: Tensor) -> list[Tensor]:
                gs = [take_back(cast(g, BACKWARD_FLOAT8) if narrow else g) for g in incoming]
                again = take(own) if self.framework.regathers_sequence else whole
                factors = _for_backward(weights, transposed)
                pairs = [
                    [t for pair in zip(gs[at], factors[at], strict=True) for t in pair] for at in kernels
                ]
                for_x = give_back(reduce(add, [linear_input_grad(*pair, dtype=dtype) for pair in pairs]))
                for_weights = [
                    linear_weight_grad(again, *gs[at], dtype=self._weight_gradients) for at in kernels
                ]
                for_biases = [g.sum((0, 1)) for g in incoming if biases]
                return [for_x, *[g for own in for_weights for g in own], *for_biases]

            return list(map(give, products)), backward

        return with_gradient(forward, x, *weights, *biases)


def _is_narrow(weight: Tensor) -> bool:
    return bool(weight.dtype.name == FORWARD_FLOAT8)


def _for_backward(weights: Sequence[Tensor], copies: Sequence[Tensor | None]) -> list[Tensor]:
    return [weight if copy is None else copy for weight, copy in zip(weights, copies, strict=True)]


def _unchanged(x: Tensor) -> Tensor:
    return x


def _pinned(ranks: Ranks, axes: Sequence[Axes], x: Tensor) -> Tensor:
    return ranks.pin(x, *axes)
