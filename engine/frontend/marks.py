"""PopART's recomputation annotators, with the graph's outputs in the place of the loss."""

from collections.abc import Callable, Iterator, Mapping
from itertools import accumulate, pairwise
from math import isqrt
from operator import attrgetter

from engine.errors import InvalidOption
from engine.frontend.model import Graph, Model, OnnxNode, Symbol
from engine.frontend.segment import Form, tensor_types
from simulator.ir.program import Mark

MarkOf = Callable[[OnnxNode], Mark]
Marks = dict[OnnxNode, Mark]
Forms = Mapping[Symbol, Form]

NORMS = {"BatchNormalization", "GroupNormalization", "InstanceNormalization"}
RANDOM = {
    "Bernoulli",
    "Multinomial",
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
}


def marks_for(model: Model, mode: str) -> Callable[[Forms | None], MarkOf]:
    """The marks that a `recompute` option asks for, given the inputs' forms if they are known."""
    graph = model.graph
    if mode == "auto":
        return lambda _: attrgetter("mark")
    if mode == "none":
        return lambda _: Marks().get
    if marked := next((node for node in graph.nodes if node.mark == "recompute"), None):
        raise InvalidOption(
            f"{marked.origin} is marked for recomputation, so the annotator {mode!r} cannot be "
            "used; remove the mark, or use 'auto', which honours it"
        )
    if mode == "standard":
        return lambda forms: ({} if forms is None else _standard(model, forms)).get
    marks = _all(graph) if mode == "all" else _norm_only(graph)
    return lambda _: marks.get


def _all(graph: Graph) -> Marks:
    """Everything is recomputed but the last segment: from the outputs back to a checkpoint."""
    marks: Marks = {}
    outputs = set(graph.outputs)
    last_segment = set(graph.outputs)
    for node in reversed(graph.nodes):
        is_free = node.mark is None and _is_repeatable(node)
        is_last = not last_segment.isdisjoint(node.writes)
        marks[node] = "recompute" if is_free and not is_last else "checkpoint"
        if (is_free and is_last) or not outputs.isdisjoint(node.writes):
            last_segment.update(node.reads)
    return marks


def _norm_only(graph: Graph) -> Marks:
    return {
        node: "recompute" if node.origin.operator in NORMS else "checkpoint" for node in graph.nodes
    }


def _standard(model: Model, forms: Forms) -> Marks:
    """In each interval of the schedule, the nodes that are live where least is live are kept."""
    nodes = model.graph.nodes
    types = tensor_types(model.graph, forms, model.limits)
    last_read = {symbol: at for at, node in enumerate(nodes) for symbol in node.reads}
    # A node is live just after its own step, and until its last reader has run.
    ends = [
        max([at + 1, *(last_read.get(symbol, 0) for symbol in node.writes)])
        for at, node in enumerate(nodes)
    ]
    changes = [0] * (len(nodes) + 1)
    for at, node in enumerate(nodes):
        nbytes = sum(types[symbol].nbytes for symbol in node.writes if symbol in types)
        changes[at] += nbytes
        changes[ends[at]] -= nbytes
    live_bytes = list(accumulate(changes))
    cheapest = {min(steps, key=live_bytes.__getitem__) for steps in _intervals(len(nodes))}
    chosen_before = list(accumulate((at in cheapest for at in range(len(nodes))), initial=0))
    return {
        node: "checkpoint"
        if chosen_before[ends[at]] > chosen_before[at] or not _is_repeatable(node)
        else "recompute"
        for at, node in enumerate(nodes)
    }


def _intervals(count: int) -> Iterator[range]:
    """Of lengths K, K - 1, ... 1, and then single steps: for 25 steps, 4, 3, 2 and 16 ones."""
    longest = 3 * (isqrt(2 * count) - 1) // 4
    bounds = list(accumulate(range(longest, 0, -1), initial=0))
    bounds += range(bounds[-1] + 1, count + 1)
    return (range(start, stop) for start, stop in pairwise(bounds))


def _is_repeatable(node: OnnxNode) -> bool:
    operator = node.origin.operator
    if operator in RANDOM or (operator == "Dropout" and len(node.inputs) > 2):
        return False
    return all(_is_repeatable(inner) for body in node.bodies for inner in body.nodes)
