"""Cuts a graph into runs of nodes at the modules that are recomputed, and at those that start a stage."""

from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase
from functools import cache
from itertools import accumulate, groupby, pairwise
from typing import NamedTuple, TypeAlias

from spmd.mesh.errors import SpmdError, suggest

from .graph import Graph, Node, Slot

Names: TypeAlias = str | Collection[str]
"""Paths of modules, or globs."""


class Section(NamedTuple):
    nodes: Sequence[Node]
    recomputed: bool
    crossing: Sequence[Slot]
    """If a stage starts here, the activations that enter it."""


def sections(graph: Graph, recompute: Names, stages: Names) -> list[Section]:
    recomputed, starts = _outermost(graph, _patterns(recompute, "recompute")), set[int]()
    for pattern in _patterns(stages, "stages"):
        staged = _outermost(graph, [pattern])
        starts.update(staged.index(path) for path in set(staged) if path)
    cuts = {0, *starts, *accumulate(len(list(run)) for _, run in groupby(recomputed))}
    return [
        Section(
            graph.nodes[start:stop],
            bool(recomputed[start]),
            _crossing(graph, start) if start in starts else (),
        )
        for start, stop in pairwise(sorted(cuts))
    ]


def _patterns(names: Names, keyword: str) -> Collection[str]:
    patterns = [names] if isinstance(names, str) else names
    if not isinstance(patterns, Collection) or not all(isinstance(each, str) for each in patterns):
        raise SpmdError(f"{keyword} takes a module's name or a glob, or a list of them, not {names!r:.60}")
    return patterns


def _outermost(graph: Graph, patterns: Collection[str]) -> list[str | None]:
    """For each node, the outermost module around it that a pattern names. A ModuleList counts too."""
    around = [[path for module in node.modules for path in _with_parents(module)] for node in graph.nodes]
    paths, named = dict.fromkeys(path for own in around for path in own), set()
    for pattern in patterns:
        matches = [path for path in paths if fnmatchcase(path, pattern)]
        if not matches:
            raise SpmdError(f"no module that runs is called {pattern!r}. {suggest(pattern, paths)}")
        named.update(matches)
    return [next((path for path in own if path in named), None) for own in around]


@cache
def _with_parents(path: str) -> list[str]:
    parts = path.split(".")
    return [".".join(parts[:count]) for count in range(1, len(parts) + 1)]


def _crossing(graph: Graph, start: int) -> list[Slot]:
    """What has been computed from weights and inputs before this node, and is still needed."""
    weighted, varying = set(graph.weights.values()), set(graph.inputs.values())
    made: list[Slot] = []
    for node in graph.nodes[:start]:
        for family in (weighted, varying):
            if not family.isdisjoint(node.reads):
                family.update(node.results)
        made += node.results
    needed = {slot for node in graph.nodes[start:] for slot in node.reads} & weighted & varying
    return [slot for slot in made if slot in needed]
