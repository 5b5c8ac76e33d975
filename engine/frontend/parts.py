"""Cuts the nodes that wait for a data-dependent shape into parts that are compiled separately.

A part is cached under the shapes of what it reads, so a new shape recompiles only the parts that
it reaches: a large network after `ReduceSum(Compress(x))` is compiled once. Nothing says where a
varying shape ends, so the parts start short and double: 8 nodes, 16, 32 and so on.
"""

from collections.abc import Collection, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from engine.frontend.model import Graph, OnnxNode, Symbol

FIRST_NODES = 8
MOST_NODES = 128


class Part(NamedTuple):
    nodes: tuple[OnnxNode, ...]
    reads: tuple[Symbol, ...]  # from before it
    results: tuple[Symbol, ...]
    pinned: tuple[Symbol, ...] = ()  # it is traced for their values, not just their shapes
    spent: tuple[Symbol, ...] = ()  # nothing after it reads them

    @classmethod
    def whole(cls, graph: Graph) -> "Part":
        return cls(graph.nodes, graph.inputs + graph.captures, graph.outputs)


def split(
    nodes: Sequence[OnnxNode],
    given: Collection[Symbol],
    results: Collection[Symbol],
    pinned: Collection[Symbol],
) -> Iterator[Part]:
    """`given` is what exists before the nodes run, apart from weights."""
    made_at = dict.fromkeys(given, -1) | {
        s: at for at, node in enumerate(nodes) for s in node.writes
    }
    last_read = {s: at for at, node in enumerate(nodes) for s in node.reads if s in made_at}
    last_read |= dict.fromkeys(results, len(nodes))
    for start, stop in pairwise(_cuts(len(nodes), made_at, last_read)):
        own = tuple(nodes[start:stop])
        reads = dict.fromkeys(s for node in own for s in node.reads if made_at.get(s, stop) < start)
        yield Part(
            own,
            reads=tuple(reads),
            results=tuple(s for node in own for s in node.writes if last_read.get(s, 0) >= stop),
            pinned=tuple(s for s in reads if s in pinned),
            spent=tuple(s for s in reads if last_read[s] < stop),
        )


def _cuts(count: int, made_at: dict[Symbol, int], last_read: dict[Symbol, int]) -> Iterator[int]:
    """Each cut is put where fewest values cross it, which spares what would have been fused."""
    changes = [0] * (count + 2)
    for symbol, at in made_at.items():
        changes[at + 1] += 1
        changes[last_read.get(symbol, at) + 1] -= 1
    crossing = list(accumulate(changes))
    at, length = 0, FIRST_NODES
    while at < count:
        yield at
        if at + length >= count:
            break
        at = min(range(at + length, at + length // 2, -1), key=crossing.__getitem__)
        length = min(2 * length, MOST_NODES)
    yield count
