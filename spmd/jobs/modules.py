"""The modules of a transformer, each spelled as the kernels that a job's software launches for it."""

from functools import partial
from math import pi, sqrt

import numpy as np

from spmd.ir.annotations import checkpoint
from spmd.ir.gradients import with_gradient
from spmd.tensor.dispatch import ops

from .architecture import Activation
from .autograd import Forward, Tensor, both_ways, cast, holding, one_kernel
from .linears import Linears, Weights


class Modules(Linears):
    def norm(self, x: Tensor, w: Weights, name: str, epsilon: float | None = None) -> Tensor:
        """Over the last dim. PyTorch's own layer norm is one kernel in any case."""
        model = self.job.architecture
        epsilon = model.norm_epsilon if epsilon is None else epsilon
        scale = w[name] + 1 if model.norm == "rms_plus_one" else w[name]
        if model.norm == "layer":
            return with_gradient(partial(fused_norm, epsilon), x, scale, w[f"{name}_bias"])[0]
        if self.job.fused_norms or self.job.compile:
            return with_gradient(partial(fused_norm, epsilon), x, scale)[0]
        wide = cast(x, self.precision.master)
        normed = wide * ops.rsqrt(np.mean(np.square(wide), axis=-1, keepdims=True) + epsilon)
        return cast(normed, x.dtype) * scale

    def activation(self, x: Tensor, *factors: Tensor) -> Tensor:
        """The activation of x, times the factors."""
        kind = self.job.architecture.activation
        if self.framework.fused_kernels:
            return one_kernel(partial(activate, kind), x, *factors)
        if self.framework.spelled_gelu and kind == "gelu_tanh" and not factors:
            return 0.5 * x * (1 + np.tanh(sqrt(2 / pi) * (x + 0.044715 * x**3)))
        return activate(kind, x, *factors)

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """Turns the two halves of each head against each other."""
        if self.framework.fused_kernels:
            return ops.fused_rotary_position_embedding(x, None, None, sin, cos, use_neox_rotary_style=False)[
                0
            ]
        first, second = np.split(x, 2, axis=-1)
        return x * cos + np.concatenate([-second, first], axis=-1) * sin

    def for_each_head(self, x: Tensor, heads: int) -> Tensor:
        """[batch, sequence, 1, size] of the residual stream, for each of the heads."""
        ranks = self.ranks
        x = both_ways(x, self.across_tp, self.between_layers)
        return ranks.pin(ops.expand(x, shape=[-1, -1, heads, -1]), ranks.dp, ranks.cp, ranks.tp)

    def add(self, x: Tensor, branch: Tensor) -> Tensor:
        """The residual stream, and a branch after dropout."""
        chance = self.job.architecture.dropout.residual
        if chance and self.framework.fused_kernels:
            return ops.fused_dropout_add(branch, x, p=chance)[0]
        return x + dropout(branch, chance)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, window: int | None, mask: Tensor | None) -> Tensor:
        """Causal attention on [batch, sequence, heads, size]. Only a materialized one needs its `mask`."""
        job, ranks = self.job, self.ranks
        core = partial(self._materialized, mask) if mask is not None else partial(self._flash, window)
        if job.recompute == "selective" and self.framework.selective == "attention":
            core = checkpoint(core)  # type: ignore[assignment]
        if job.cp == 1 or job.context == "ring":
            return core(q, k, v)

        def by_head(x: Tensor) -> Tensor:
            return ranks.pin(x, ranks.dp, (), ranks.tp + ranks.cp)

        def by_position(x: Tensor) -> Tensor:
            return ranks.pin(x, ranks.dp, ranks.cp, ranks.tp)

        return both_ways(core(*[both_ways(x, by_head, by_position) for x in (q, k, v)]), by_position, by_head)

    def cross_entropy(self, logits: Tensor, labels: Tensor) -> Tensor:
        """The mean over all tokens. Unless the logits are gathered, the vocabulary stays cut."""
        ranks, master = self.ranks, self.precision.master

        def by_word(x: Tensor) -> Tensor:
            return ranks.pin(x, ranks.dp, ranks.cp, ranks.tp)

        scored = self.across_tp if self.framework.gathers_logits else by_word
        if self.framework.gathers_logits:
            logits = both_ways(logits, scored, by_word)
            logits = holding(logits, [logits], scored)
        if self.framework.fused_loss:
            losses = cast(ops.cross_entropy_with_softmax(logits, labels)[1], master)
        else:
            logs = both_ways(ops.log_softmax(cast(logits, master)), scored, scored)
            losses = -ops.take_along_axis(logs, labels, axis=2)
        return both_ways(losses, self.across_tp, self.across_tp).sum() * (1 / labels.size)

    def _flash(self, window: int | None, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        job, model = self.job, self.job.architecture
        with self.saved():
            return ops.flash_attention(
                *(q, k, v),
                causal=True,
                window=window,
                scale=model.attention_scale,
                softcap=model.attention_cap,
                dropout=model.dropout.attention,
                context_parallel="ring" if job.cp > 1 and job.context == "ring" else None,
            )[0]

    def _materialized(self, mask: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        model = self.job.architecture
        if (repeats := q.shape[2] // k.shape[2]) > 1:
            k, v = (np.repeat(x, repeats, axis=2) for x in (k, v))
        plain = self.job.attention == "plain"
        if plain:  # batched matmuls need the heads first, which takes a copy each way
            q, k, v = (both_ways(x, ops.assign, ops.assign) for x in (q, k, v))
        scores = np.einsum("bshd,bthd->bhst", q, k)
        dtype = self.precision.master if plain and self.framework.wide_softmax else scores.dtype
        weights = masked_softmax(scores, mask, model.attention_scale, model.attention_cap, dtype)
        out = np.einsum("bhst,bthd->bshd", dropout(weights, model.dropout.attention), v)
        return both_ways(out, ops.assign, ops.assign) if plain else out


def activate(kind: Activation, x: Tensor, *factors: Tensor) -> Tensor:
    y = ops.silu(x) if kind == "silu" else ops.relu(x) if kind == "relu" else None
    y = ops.gelu(x, approximate=kind == "gelu_tanh") if y is None else y
    for factor in factors:
        y = y * factor
    return y


def dropout(x: Tensor, chance: float) -> Tensor:
    return ops.dropout(x, p=chance)[0] if chance else x


def capped(x: Tensor, cap: float | None) -> Tensor:
    return x if cap is None else np.tanh(x / cap) * cap


def masked_softmax(scores: Tensor, mask: Tensor, scale: float, cap: float | None, dtype: object) -> Tensor:
    """`mask` is added: 0 where a query sees a key, and otherwise far below any score."""
    return cast(ops.softmax(cast(capped(scores * scale, cap) + mask, dtype)), scores.dtype)


def fused_norm(epsilon: float, x: Tensor, scale: Tensor, *bias: Tensor) -> Forward:
    """A layer norm if there is a bias, and otherwise an RMS norm. It keeps x and each row's statistics."""
    if bias:
        out, mean, variance = ops.layer_norm(x, scale, *bias, epsilon=epsilon, begin_norm_axis=-1)
    else:
        out, inverse = ops.rms_norm(x, scale, epsilon=epsilon)

    def backward(g: Tensor) -> list[Tensor]:
        rows, scaled = tuple(range(x.ndim - 1)), g * scale
        factor = cast(ops.rsqrt(variance + epsilon) if bias else inverse, x.dtype)[..., None]
        normed = (x - cast(mean, x.dtype)[..., None] if bias else x) * factor
        slope = scaled - normed * np.mean(scaled * normed, axis=-1, keepdims=True)
        slope = slope - np.mean(scaled, axis=-1, keepdims=True) if bias else slope
        return [slope * factor, (g * normed).sum(rows), *[g.sum(rows) for _ in bias]]

    return [out], backward
