"""The rules that every program obeys. Tests check them after each pass."""

from simulator.ir.errors import DeviceError
from simulator.ir.program import Program, Value


def verify(program: Program) -> None:
    for body in program.nested():
        made = set(body.inputs)
        for at, node in enumerate(body.nodes):
            subject = f"step {at} ({node.primitive.name})"
            _check_made(node.inputs, made, subject)
            inferred = node.primitive.infer(node.inputs)
            declared = [value.type for value in node.outputs]
            if inferred != declared:
                raise DeviceError(f"{subject} gives {inferred}, but declares {declared}")
            if not made.isdisjoint(node.outputs):
                raise DeviceError(f"{subject} makes a value for the second time")
            made.update(node.outputs)
        _check_made(body.outputs, made, "the list of outputs")


def _check_made(values: tuple[Value, ...], made: set[Value], subject: str) -> None:
    for value in values:
        if value.constant is None and value not in made:
            raise DeviceError(f"{subject} reads {value.name!r} before it is made")
