"""Which ops need no kernel, and which share one, so that what passes between them never goes to memory."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from spmd.ir.graph import Graph, Invoke
from spmd.ir.instructions import Compute, Free, Instruction
from spmd.ir.nodes import Accumulate
from spmd.ir.values import Var
from spmd.mesh.spec import block_bytes
from spmd.rules.signature import Signature, factors_of

from .kernels import Kernels, loaded
from .software import Software


class Share(NamedTuple):
    """An op's part of the kernel that it is in."""

    seconds: float
    launches: bool
    """Whether the kernel starts with it."""


def shares(graph: Graph[Instruction], kernels: Kernels, software: Software) -> dict[Compute, Share]:
    """Of the graph's own ops, and not those of its bodies."""
    return _Fusion(graph, kernels, software).shares


class _Fusion:
    def __init__(self, graph: Graph[Instruction], kernels: Kernels, software: Software) -> None:
        self._kernels, self._software = kernels, software
        steps = [step for step in graph.steps if not isinstance(step, Free)]
        self._readers: dict[object, list[object]] = defaultdict(list)
        for step in steps:
            for arg in step.args:
                self._readers[arg].append(step)
        for var in graph.results:
            self._readers[var].append(graph)
        self._stored: dict[Var, Var] = {}
        """The buffer that each view looks at."""
        self._views = {step for step in steps if isinstance(step, Compute) and self._look(step)}
        self.shares = dict.fromkeys(self._views, Share(0.0, False))
        self._summed = self._summed_by_matmuls(steps) if software.accumulates_in_matmul else {}
        self.shares |= dict.fromkeys(self._summed.values(), Share(0.0, False))
        rest = [step for step in steps if step not in self.shares]
        for key, run in groupby(rest, self._kernel_of):
            ops = [step for step in run if isinstance(step, Compute)]
            for chain in _by_rows(ops) if key is True else [ops] if key else [[op] for op in ops]:
                self._price(chain)

    def _look(self, op: Compute) -> bool:
        """Note its results if it only looks at its argument."""
        kind = op.node.call.op.priced_as
        if op.collects or kind not in ("alias", "view"):
            return False
        if kind == "view" and not all(map(self._keeps_strides, op.results)):
            return False
        if source := next((arg for arg in op.args if isinstance(arg, Var)), None):
            stored = self._stored.get(source, source)
            self._stored |= dict.fromkeys(op.results, stored)
            self._readers[stored] += [reader for var in op.results for reader in self._readers[var]]
        return True

    def _keeps_strides(self, var: Var) -> bool:
        """Whether its readers take strides, as kernels do, and reshapes that only split dims."""
        readers = self._readers[var]
        return bool(readers) and all(
            isinstance(step, Compute)
            and (step.node.call.op.priced_as != "alias" or step.results[0].spec.ndim > var.spec.ndim)
            for step in readers
        )

    def _summed_by_matmuls(self, steps: Sequence[Instruction | Invoke[Instruction]]) -> dict[Var, Compute]:
        """For the result of a matmul, the Accumulate that reads it."""
        ops = [step for step in steps if isinstance(step, Compute)]
        products = {var for op in ops if op.node.call.signature.flops for var in op.results}
        return {
            stored: op
            for op in ops
            if isinstance(op.node, Accumulate) and isinstance(arg := op.args[0], Var)
            if (stored := self._stored.get(arg, arg)) in products
        }

    def _kernel_of(self, step: Instruction | Invoke[Instruction]) -> Hashable:
        """Neighbours with the same key share a kernel, unless it is None."""
        if not isinstance(step, Compute) or step.node.call.signature.flops or step.strategy.spread:
            return None
        scope = step.node.scope
        if self._software.fuse:
            return True
        for name in scope.path.split("/") if self._software.fused else ():
            if name in self._software.fused:
                return name, scope.phase
        # A framework has one kernel for the gradient of an op, however many ops spell it here.
        return (step.node.origin,) if scope.phase == "backward" and step.node.origin >= 0 else None

    def _price(self, chain: list[Compute]) -> None:
        """An op pays for what it is the first to read, and for what it writes that other kernels read."""
        kernels, members = self._kernels, set(chain)
        made: set[Var] = set()
        read: set[Var] = set()
        for op in chain:
            fresh = {arg for arg in op.args if isinstance(arg, Var)} - read
            loads = [
                min(block_bytes(arg.spec), block_bytes(stored.spec))
                for arg in fresh
                if (stored := self._stored.get(arg, arg)) not in made
            ]
            returned = sum([block_bytes(var.spec) for var in op.results])
            stores = sum([block_bytes(var.spec) for var in op.results if self._leaves(var, members)])
            if isinstance(op.node, Accumulate):
                loads.append(returned)
            loads += [block_bytes(var.spec) for var in op.results if var in self._summed]
            moved = loaded(op.node.call, loads, returned) + stores
            first = op is chain[0]
            seconds = (
                kernels.seconds(op.node.call, op.strategy, moved)
                if first
                else kernels.moving(op.node.call, moved)
            )
            self.shares[op] = Share(seconds, first)
            made.update(op.results)
            read |= fresh

    def _leaves(self, var: Var, members: set[Compute]) -> bool:
        readers = [step for step in self._readers[var] if step not in self._views]
        return not readers or not members.issuperset(readers)


def _by_rows(ops: Sequence[Compute]) -> Iterator[list[Compute]]:
    """A compiled kernel takes a few rows at a time, so it ends before it would need what spans them all."""
    chain: list[Compute] = []
    spanning: set[object] = set()
    for op in ops:
        if not spanning.isdisjoint(op.args):
            yield chain
            chain, spanning = [], set()
        chain.append(op)
        spanning.update(op.results if _spans_rows(op.node.call.signature) else ())
    yield chain


def _spans_rows(signature: Signature) -> bool:
    """Whether it reduces or scans its first input along more than the last of several dims."""
    dims = signature.inputs[0] or ()
    joined = {*signature.reduced, *signature.whole, *signature.spread}
    return not joined.isdisjoint(factors_of(dims[:-1] or dims))
