"""Splits a program over IPUs: runs of consecutive steps, whose memory is as even as can be."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate, pairwise

from simulator.chip.liveness import Buffer
from simulator.ir.constant import Constant
from simulator.ir.program import Node, Program, Value

TOLERANCE = 0.01  # of the fullest stage's bytes, at which the search stops


def weights_of(nodes: Iterable[Node], outputs: Iterable[Value] = ()) -> dict[Constant, Value]:
    """The constants that some steps read, bodies included. Tied weights count once."""
    values = list(outputs)
    for node in nodes:
        values += node.inputs
        for body in node.primitive.bodies:
            values += weights_of(body.nodes, body.outputs).values()
    return {value.constant.storage: value for value in values if value.constant}


def split_stages(program: Program, buffers: Iterable[Buffer], ipus: int) -> list[range]:
    """The steps of each IPU. A stage needs its weights, and its highest live activations."""
    count = len(program.nodes)
    if ipus == 1 or not count:
        return [range(count)] + [range(count, count)] * (ipus - 1)
    changes = [0] * (count + 1)
    for buffer in buffers:
        if buffer.uses and buffer.is_stored:
            changes[buffer.uses[0]] += buffer.value.nbytes
            changes[buffer.uses[-1] + (not buffer.is_overwritten)] -= buffer.value.nbytes
    live = list(accumulate(changes[:-1]))
    weights = [{c: v.nbytes for c, v in weights_of([node]).items()} for node in program.nodes]

    # Bisect for the smallest capacity at which filling one IPU after another needs no more.
    alone = [
        sum(own.values()) + activations for own, activations in zip(weights, live, strict=True)
    ]
    low, high = max(alone), sum(alone)
    while high - low > TOLERANCE * high + 1:
        middle = (low + high) // 2
        if len(_fill(weights, live, middle)) <= ipus:
            high = middle
        else:
            low = middle
    starts = _fill(weights, live, high)
    return [range(*ends) for ends in pairwise(starts + [count] * (ipus + 1 - len(starts)))]


def _fill(weights: Sequence[Mapping[Constant, int]], live: list[int], capacity: int) -> list[int]:
    """The first step of each stage, when each takes all the steps that it has room for."""
    starts = [0]
    held: set[Constant] = set()
    held_bytes = highest = 0
    for at, (own, activations) in enumerate(zip(weights, live, strict=True)):
        held_bytes += sum(nbytes for constant, nbytes in own.items() if constant not in held)
        highest = max(highest, activations)
        if held_bytes + highest > capacity:
            starts.append(at)
            held, held_bytes, highest = set(), sum(own.values()), activations
        held.update(own)
    return starts
