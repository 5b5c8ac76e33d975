"""Puts nodes in an order in which they can run. ONNX demands one, but converters forget."""

from collections.abc import Callable, Iterator, Sequence

from onnx import AttributeProto, GraphProto, NodeProto

from engine.errors import InvalidModel

MOST_NAMED = 8  # of the nodes in a cycle


def in_order(nodes: Sequence[NodeProto], exists: Callable[[str], bool]) -> list[NodeProto]:
    """The given order, but with each node's makers moved before it where they came after.

    `exists` tells the names that are defined before any of the nodes.
    """
    makers = {name: at for at, node in enumerate(nodes) for name in node.output if name}

    def needs(at: int) -> Iterator[str]:
        # A subgraph may read an outer tensor, and then make one of its own by the same name.
        made = (name for name in names_read(nodes[at]) if name in makers)
        return (name for name in made if makers[name] < at or not exists(name))

    placed: dict[int, NodeProto] = {}
    for first in range(len(nodes)):
        # Each node on the path waits for the next. A chain can be too long for recursion.
        path = {} if first in placed else {first: needs(first)}
        awaited: dict[int, str] = {}
        while path:
            at = next(reversed(path))
            name = next((name for name in path[at] if makers[name] not in placed), None)
            if name is None:
                placed[at] = nodes[at]
                path.popitem()
                continue
            awaited[at], maker = name, makers[name]
            if maker in path:
                cycle = list(path)[list(path).index(maker) :]
                raise _cycle([(nodes[step], awaited[step]) for step in cycle])
            path[maker] = needs(maker)
    return list(placed.values())


def names_read(node: NodeProto) -> Iterator[str]:
    """Its inputs, and what its subgraphs capture."""
    yield from node.input
    for attribute in node.attribute:
        if attribute.type == AttributeProto.GRAPH:
            yield from _captures(attribute.g)


def _captures(graph: GraphProto) -> list[str]:
    own = {it.name for it in graph.input} | {it.name for it in graph.initializer}
    own.update(sparse.values.name for sparse in graph.sparse_initializer)
    own.update(name for node in graph.node for name in node.output)
    read = [name for node in graph.node for name in names_read(node)]
    return [name for name in read + [it.name for it in graph.output] if name not in own]


def _cycle(steps: Sequence[tuple[NodeProto, str]]) -> InvalidModel:
    listed = [
        f"node {node.name or node.output[0]!r} ({node.op_type}) reads {name!r}"
        for node, name in steps[:MOST_NAMED]
    ]
    return InvalidModel(
        f"the graph has a cycle of length {len(steps)}, in which each node waits for the next: "
        f"{', '.join(listed)}; only a Loop or a Scan can feed a result back"
    )
