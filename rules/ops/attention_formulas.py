"""The derivatives of attention that are written with other ops. This module declares no op."""

from collections.abc import Sequence
from functools import cached_property, partial
from math import inf

from spmd.mesh.dtypes import accumulator, is_float

from ..declaration import Attrs
from ..protocols import Gradients, Ops, OutGrads, TensorLike
from .attention_blocks import scale_of
from .layers import added, inferred, known


class Backward:
    """The lines of attention's backward pass. Pairs are (batch, key heads, heads for each, queries, keys)."""

    def __init__(
        self,
        ops: Ops,
        operands: Sequence[TensorLike],
        lse_grad: TensorLike | None,
        masks: Sequence[TensorLike],
        attrs: Attrs,
    ) -> None:
        """`operands` and `attrs` are those of `flash_attention_grad`."""
        self._ops, self._operands, self._lse_grad, self._masks, self._attrs = (
            ops,
            operands,
            lse_grad,
            masks,
            attrs,
        )
        q, k, v, out, self._lse, out_grad = operands
        heads, self._shared = (known(x.shape[2], "the number of attention heads") for x in (q, k))
        self._repeats = heads // self._shared if self._shared else 1
        self._scale = scale_of(q.shape[3], attrs["scale"])
        self._k, self._v = self._wide(k), self._wide(v)
        self._queries, self._result, self._incoming = map(self._grouped, (q, out, out_grad))

    def for_mask(self, mask: TensorLike) -> TensorLike:
        """The gradient of one of the masks that hold floats."""
        return self._summed(self._weights * self._slopes, mask)

    def second(self, g: OutGrads) -> Gradients:
        """The gradients of `flash_attention_grad`: its kernel, differentiated line by line from its end."""
        ops, (q, _, _, out, lse, _), k, v = self._ops, self._operands, self._k, self._v
        queries, incoming, weights, scale = self._queries, self._incoming, self._weights, self._scale
        for_q, for_k, for_v = (
            self._wide(ops.full_like(x, value=0) if c is None else c)
            for c, x in zip(g, (q, k, v), strict=True)
        )
        for_q, slopes = self._grouped(for_q), self._slopes
        capped = self._through_cap(weights)
        for_slopes = (self._pairs(for_q, k) + self._pairs(queries, for_k)) * scale * capped
        for_scores = for_slopes * slopes + self._pairs(incoming, for_v) * self._dropped(weights)
        for_products = self._through_cap(for_scores)
        if cap := self._attrs["softcap"]:  # the cap's own slope depends on the products too
            for_products = for_products - for_slopes * slopes * self._tanh * (2 / cap)
        for_rows = ops.sum(for_slopes, axis=4)
        per_query = ops.unsqueeze(ops.transpose(for_rows, perm=[0, 3, 1, 2]), axis=4)

        def to_queries(pairs: TensorLike, of_keys: TensorLike) -> TensorLike:
            return ops.einsum(pairs, of_keys, equation="ahgst,athd->ashgd")

        def to_keys(pairs: TensorLike, of_queries: TensorLike) -> TensorLike:
            return ops.einsum(pairs, of_queries, equation="ahgst,ashgd->athd")

        def for_incoming() -> TensorLike:
            through = to_queries(self._dropped(for_slopes), v) + to_queries(self._dropped(weights), for_v)
            return ops.reshape_grad(out, through - per_query * self._result)

        return [
            lambda: ops.reshape_grad(
                q, (to_queries(for_products, k) + to_queries(capped * slopes, for_k)) * scale
            ),
            lambda: (to_keys(for_products, queries) + to_keys(capped * slopes, for_q)) * scale,
            lambda: to_keys(self._dropped(for_slopes), incoming),
            lambda: ops.reshape_grad(out, -per_query * incoming),
            lambda: ops.reshape_grad(lse, -ops.sum(for_scores, axis=4)),
            for_incoming,
            lambda: ops.reshape_grad(lse, for_rows),
            *[partial(self._summed, for_scores, mask) for mask in self._masks],
        ]

    @cached_property
    def _products(self) -> TensorLike:
        """The scores before the softcap and the masks."""
        return self._pairs(self._queries, self._k) * self._scale

    @cached_property
    def _tanh(self) -> TensorLike:
        return self._ops.tanh(self._products / self._attrs["softcap"])

    def _through_cap(self, pairs: TensorLike) -> TensorLike:
        """Times the derivative of the softcap, if there is one."""
        return pairs - pairs * self._tanh * self._tanh if self._attrs["softcap"] else pairs

    @cached_property
    def _weights(self) -> TensorLike:
        ops, causal, window = self._ops, self._attrs["causal"], self._attrs["window"]
        scores = self._tanh * cap if (cap := self._attrs["softcap"]) else self._products
        for mask in self._masks:
            if is_float(mask.dtype):
                scores = scores + self._as_pairs(mask)
        lse = ops.where(ops.equal(self._lse, -inf), 0.0, self._lse) if self._masks else self._lse
        scores = scores - self._column(lse)
        for mask in self._masks:
            if not is_float(mask.dtype):
                scores = ops.where(self._as_pairs(mask), scores, -inf)
        weights, own = ops.exp(scores), (self._k.shape[1] or 0) - (self._queries.shape[1] or 0)
        if causal or window:
            weights = ops.tril(weights, diagonal=own if causal else own + window - 1)
        return ops.triu(weights, diagonal=own - window + 1) if window else weights

    @cached_property
    def _slopes(self) -> TensorLike:
        pull = self._ops.einsum(self._incoming, self._result, equation="ashgd,ashgd->ahgs")
        slopes = self._dropped(self._pairs(self._incoming, self._v)) - self._ops.unsqueeze(pull, axis=4)
        return added(slopes, None if self._lse_grad is None else self._column(self._lse_grad))

    def _dropped(self, pairs: TensorLike) -> TensorLike:
        chance = self._attrs["dropout"]
        return self._ops.dropout(pairs, p=chance, seed=self._attrs["seed"])[0] if chance else pairs

    def _pairs(self, of_queries: TensorLike, of_keys: TensorLike) -> TensorLike:
        return self._ops.einsum(of_queries, of_keys, equation="ashgd,athd->ahgst")

    def _wide(self, x: TensorLike) -> TensorLike:
        return x if accumulator(x.dtype) == x.dtype else self._ops.cast(x, dtype=accumulator(x.dtype))

    def _grouped(self, x: TensorLike) -> TensorLike:
        shape = [0, 0, self._shared, self._repeats, known(x.shape[3], "the head size")]
        return self._ops.reshape(self._wide(x), shape=shape)

    def _column(self, rows: TensorLike) -> TensorLike:
        grouped = self._ops.reshape(rows, shape=[0, self._shared, self._repeats, -1])
        return self._ops.unsqueeze(grouped, axis=4)

    def _as_pairs(self, mask: TensorLike) -> TensorLike:
        batch, heads, *pairs = (1,) * (4 - mask.ndim) + mask.shape
        grouped = (1, 1) if heads == 1 else (self._shared, self._repeats)
        return self._ops.reshape(mask, shape=inferred((batch, *grouped, *pairs)))

    def _summed(self, pairs: TensorLike, mask: TensorLike) -> TensorLike:
        return self._ops.reshape_grad(mask, self._ops.reduce_as(pairs, self._as_pairs(mask)))
