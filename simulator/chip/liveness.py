"""When each activation takes up memory.

A view shares its source's buffer. A codelet writes over an operand that nothing reads later, so a
softmax or a normalisation works in place. What a codelet makes only for the reduction after it,
such as the squares of a variance, is added up as it is made and never stored.
"""

from dataclasses import dataclass

from simulator.ir.program import Node, Program, Value
from simulator.primitives.epilogue import WithEpilogue
from simulator.primitives.map import Map
from simulator.primitives.reduce import Reduce
from simulator.primitives.view import View


@dataclass(eq=False, slots=True)
class Buffer:
    value: Value
    uses: list[int]  # the step that makes it, if one does, and then those that read it
    is_input: bool = False
    is_output: bool = False
    is_stored: bool = True
    is_overwritten: bool = False  # by the result of its last reader
    is_in_place: bool = False  # it is written over an operand


def find_buffers(program: Program) -> dict[Value, Buffer]:
    """The buffer of each value that is not a constant, or a view of one."""
    buffers = {value: Buffer(value, [], is_input=True) for value in program.inputs}
    for at, node in enumerate(program.nodes):
        if isinstance(node.primitive, View):
            if source := buffers.get(node.inputs[0]):
                buffers[node.outputs[0]] = source
            continue
        for value in node.inputs:
            if (read := buffers.get(value)) and read.uses[-1:] != [at]:
                read.uses.append(at)
        for value in node.outputs:
            buffers[value] = Buffer(value, [at])
    for value in program.outputs:
        if value in buffers:
            buffers[value].is_output = True
    for at, node in enumerate(program.nodes):
        if isinstance(node.primitive, Map | WithEpilogue):
            _save_memory(program, at, buffers)
    return buffers


def _save_memory(program: Program, at: int, buffers: dict[Value, Buffer]) -> None:
    node = program.nodes[at]
    spare = _dying_operands(node, at, buffers)
    following = program.nodes[at + 1].primitive if at + 1 < len(program.nodes) else None
    for value in node.outputs:
        result = buffers[value]
        if isinstance(following, Reduce) and result.uses == [at, at + 1] and not result.is_output:
            result.is_stored = False
            continue
        for operand in spare:
            if operand.value.dtype.itemsize == value.dtype.itemsize and not operand.is_overwritten:
                operand.is_overwritten = result.is_in_place = True
                break


def _dying_operands(node: Node, at: int, buffers: dict[Value, Buffer]) -> list[Buffer]:
    """The buffers that end here, and that the node reads only element by element."""
    first = 2 if isinstance(node.primitive, WithEpilogue) else 0
    read = [buffers.get(value) for value in node.inputs]
    return [
        buffer
        for value, buffer in zip(node.inputs[first:], read[first:], strict=True)
        if buffer
        and buffer.uses[-1] == at
        and not (buffer.is_input or buffer.is_output)
        and value.shape == node.outputs[0].shape
        and value.size == buffer.value.size
        and read.count(buffer) == 1
    ]
