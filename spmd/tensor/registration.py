"""`register_op`: a user's function becomes an op like any other."""

from collections.abc import Callable, Sequence
from typing import Any

from spmd.mesh.errors import SpmdError
from spmd.rules.custom import Traits, declare, is_op_name
from spmd.rules.declaration import Function, PricedAs

from .dispatch import forget_ops, op_function, users_ops


def register_op(
    name: str,
    signature: str | Function,
    *,
    grad: Function | None = None,
    valid: Function | None = None,
    samples: Any = None,
    distributed: Function | None = None,
    decomposition: Function | None = None,
    framework: str | None = None,
    aliases: str | Sequence[str] = (),
    promotes: bool = False,
    random: bool | Function = False,
    shaping: bool = False,
    listed: bool = False,
    true_grad: bool = True,
    takes_complex: bool = False,
    position_free: bool = False,
    priced_as: PricedAs = "kernel",
    **options: Any,
) -> Callable[[Function], Any]:
    """Declare the decorated function as an op. It then takes arrays, DistTensors and traced values.

    A parameter annotated `BlockContext` is told where the blocks lie. A function that yields `AllReduce`,
    `AllGather` or `Exchange` is a distributed kernel, and needs `spread` and `collectives`.

    signature: such as `"... m k, ... k n -> ... m n"`. A factor missing from an output is summed.
        Or a function of the inputs' specs and the attributes that returns one, or a dict of it
        as `"signature"` with any of the options.
    grad: `(ops, g, out, *inputs, **attrs) -> one gradient per input`.
    true_grad: False if `grad` differs from the derivative on purpose, so that `verify` lets it.
    valid: `(rng, *arrays, **attrs) -> arrays`, which turns random data into legal data.
    samples: the calls that `verify` tries, such as `[("f32[4,6]", {"k": 2})]`; by default they are guessed.
    distributed: the distributed kernel, if the decorated function is only the plain one.
    decomposition: `(ops, *inputs, **attrs) -> outputs`, written with `ops`. Across micro-batches, it
        stands in for the distributed kernel.
    framework: `"torch"` if the kernels take and give torch's tensors.
    aliases: other names for the op.
    promotes: a Python number as an input takes the other inputs' dtype.
    random: the kernel's `seed` is filled in for each call; `uniform` draws from it alike in every layout.
        Or a function of the attributes that says whether a call draws.
    shaping: the attributes spell out the output's shape, so `judge` tells each block its own.
    listed: the outputs come as a tuple even if there is just one.
    takes_complex: the kernel and `grad` are right for complex values, also where the op is not linear.
    position_free: its values do not depend on where its `BlockContext` says that the elements lie, so
        a plan may call it on reshaped tensors.
    priced_as: `"alias"` or `"view"` if a GPU would only change its shape or its strides, `"lookup"` if it
        reads no more than it returns, or `"attention"`.

    The options:
    whole: the factors that the kernel must see entire, with spaces between.
    nonempty: the factors of which the kernel takes no empty block, or True for all.
    gathered: factors that it can take sharded, but that the merge policy gathers.
    spread: the factors that the distributed kernel can take sharded.
    collectives: a `Collective` for each of its yields, in order.
    follows: factors that are cut along with a spread one, as `{"s": "t"}`.
    work: of the cuts, as `{"s": (4,)}`, the fraction of its FLOPs that the busiest rank does not skip.
    halos: a `Halo` for each input and factor along which a block reads its neighbours.
    reduce: what combines the blocks of a missing factor, if not `"sum"`; or one for each output.
    linear: the inputs that may be partial sums: `["x", "y"]` for a product, `[["x", "y"]]` for a sum.
    shape_only: the inputs whose values are never read.
    constant: the positions of outputs that are never partial.
    sizes: of factors in a group such as `(h d)`.
    flops: a number, or a function of the specs; by default those of the signature's matrix products.
    shapes, dtypes: of the outputs; by default they are found by running the kernel on small arrays.
    """
    if not is_op_name(name):
        raise SpmdError(f"register_op: an op's name must be a word such as 'running_max', not {name!r:.60}")
    flags = promotes, random, shaping, listed, true_grad, takes_complex, position_free
    traits = Traits(grad, valid, samples, distributed, decomposition, framework, aliases, *flags, priced_as)

    def decorate(kernel: Function) -> Any:
        try:
            declared = declare(name, signature, kernel, traits, options, users_ops)
        except SpmdError as error:
            raise SpmdError(f"register_op({name!r}): {error}") from None
        forget_ops()
        return op_function(declared)

    return decorate
