"""Fuses connected maps into one codelet each.

A group of maps stays open until a node outside it reads one of its results. Until then it can be
put off, so a later map may join it, or join two of them, without making a cycle. The group runs
where its last member stood, and gives every result that is read elsewhere.
"""

from dataclasses import dataclass
from functools import lru_cache

from engine.passes.rewrite import merged_origins
from simulator.dtypes import Shape
from simulator.expr.tree import Cast, Const, Expr, Placeholder, substitute
from simulator.expr.types import Trees, reduces_rows
from simulator.primitives.map import Map, broadcast_shape
from simulator.program import Node, Program, Value


@dataclass(eq=False)
class _Group:
    members: list[int]  # positions in the program
    shape: Shape
    by_rows: bool
    is_open: bool = True

    def admits(self, shape: Shape) -> bool:
        """A smaller map would be computed once for every element that it is broadcast to."""
        return shape == self.shape or (self.by_rows and shape == (*self.shape[:-1], 1))


def fuse_maps(program: Program) -> Program:
    groups = _find_groups(program)
    outside_reads = set(program.outputs)
    for node, group in zip(program.nodes, groups.of_node, strict=True):
        outside_reads.update(v for v in node.inputs if groups.of_value.get(v) is not group)
    nodes = []
    for at, (node, group) in enumerate(zip(program.nodes, groups.of_node, strict=True)):
        if group is None:
            nodes.append(node)
        elif at == group.members[-1]:
            members = [program.nodes[member] for member in sorted(group.members)]
            nodes += _fused(members, group.shape, outside_reads)
    return Program(program.inputs, tuple(nodes), program.outputs)


@dataclass
class _Groups:
    of_node: list[_Group | None]
    of_value: dict[Value, _Group]


def _find_groups(program: Program) -> _Groups:
    groups = _Groups([None] * len(program.nodes), {})
    for at, node in enumerate(program.nodes):
        sources = dict.fromkeys(groups.of_value[v] for v in node.inputs if v in groups.of_value)
        group = None
        if isinstance(node.primitive, Map):
            shape = broadcast_shape(*[value.shape for value in node.inputs])
            by_rows = reduces_rows(node.primitive.trees)
            joined = [
                source
                for source in sources
                if source.is_open
                and source.admits(shape)
                and program.nodes[source.members[0]].mark == node.mark
            ]
            # The largest absorbs the others, which keeps a long chain linear.
            group = max(joined, key=lambda g: len(g.members), default=_Group([], shape, by_rows))
            others = [g for g in joined if g is not group and g.shape == group.shape]
            group.by_rows |= by_rows or any(other.by_rows for other in others)
            for member in [*(member for other in others for member in other.members), at]:
                group.members.append(member)
                groups.of_node[member] = group
                groups.of_value.update(dict.fromkeys(program.nodes[member].outputs, group))
        for source in sources:
            source.is_open &= source is group
    return groups


def _fused(members: list[Node], shape: Shape, outside_reads: set[Value]) -> list[Node]:
    made = [value for node in members for value in node.outputs]
    outputs = tuple([value for value in made if value in outside_reads])
    operands: dict[Value, int | Expr] = {value: at for at, value in enumerate(made)}
    sources = [v for node in members for v in node.inputs if v not in operands]
    inputs = [value for value in dict.fromkeys(sources) if not _is_scalar(value)]
    if not inputs or broadcast_shape(*[value.shape for value in inputs]) != shape:
        inputs = list(dict.fromkeys(sources))  # a scalar of higher rank shapes the result
    operands.update((value, Placeholder(at + 1)) for at, value in enumerate(inputs))
    for value in sources:
        if value not in operands and value.constant:
            operands[value] = Cast(Const(value.constant.array.reshape(-1)[0]), value.dtype)
    steps = tuple(
        (node.primitive, tuple([operands[value] for value in node.inputs])) for node in members
    )
    fused = _compose(steps, tuple([made.index(value) for value in outputs]))
    node = Node(fused, tuple(inputs), outputs, merged_origins(members), members[0].mark)
    return [node] if outputs else []


def _is_scalar(value: Value) -> bool:
    return value.constant is not None and value.size == 1 and value.dtype.kind not in "Oc"


@lru_cache(maxsize=2048)
def _compose(steps: tuple[tuple[Map, tuple[int | Expr, ...]], ...], wanted: tuple[int, ...]) -> Map:
    """Each step's operands are leaves, or positions among the results of the steps before it."""
    results: list[Expr] = []
    for step, operands in steps:
        results += substitute(
            step.trees, [results[o] if isinstance(o, int) else o for o in operands]
        )
    trees: Trees = tuple(results[at] for at in wanted)
    return Map(trees)
