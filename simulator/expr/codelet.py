"""Turns trees into a Python function that computes one block, in place, by numpy calls.

    (_1 + _2) * 2.0   becomes   def codelet(x0, x1, y0, t0):
                                    add(x0, x1, t0)
                                    multiply(t0, c0, y0)

The source holds only names made here. Half and narrower floats are computed in float32, and
rounded at each Cast and each output.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from simulator.expr.names import name_of
from simulator.expr.operations import OPERATIONS
from simulator.expr.tree import Apply, Cast, Const, Expr, Placeholder, rebuild
from simulator.expr.types import Trees, infer_types, operand_type, per_row
from simulator.ir.dtypes import BOOL, Array, DType, is_integer, working_type
from simulator.ir.errors import DeviceError

# numpy vectorises these only between two whole arrays, so a constant is spread over a block.
WANT_WHOLE_OPERANDS = frozenset({"fmax", "maximum", "minimum"})


class Register(NamedTuple):
    """A temporary array that the caller provides."""

    dtype: DType
    narrow: bool  # one element a row
    fill: Array | None = None  # a constant to fill it with beforehand


@dataclass(frozen=True)
class Codelet:
    function: Callable[..., None]  # takes blocks of the inputs, the outputs and the registers
    registers: tuple[Register, ...]
    overwrites: tuple[tuple[int, int], ...]  # (input, output) pairs that may be one array
    source: str

    @property
    def calls(self) -> int:
        return self.source.count("\n")


@dataclass(frozen=True)
class _Request:
    name: str
    narrow_inputs: frozenset[int] | None
    roots: Trees = field(compare=False)
    inputs: tuple[DType, ...] = field(compare=False)


def find_codelet(
    roots: Trees, inputs: tuple[DType, ...], narrow_inputs: frozenset[int] | None = None
) -> Codelet:
    """The cached codelet. Trees that reduce rows say which inputs have one element a row."""
    return _generate(_Request(name_of(roots, inputs), narrow_inputs, roots, inputs))


@lru_cache(maxsize=2048)
def _generate(request: _Request) -> Codelet:
    roots = _spell_out(request.roots, request.inputs)
    return _Writer(roots, request.inputs, request.narrow_inputs).codelet()


def _spell_out(roots: Trees, inputs: tuple[DType, ...]) -> Trees:
    """Replace each operation that has no kernel for its type by its spelling."""
    types = infer_types(roots, inputs)

    def spell(tree: Expr, operands: Sequence[Expr]) -> Expr | None:
        if not isinstance(tree, Apply) or not (spelling := OPERATIONS[tree.operation].spelling):
            return None
        dtype = operand_type(tree, types)
        return spelling(dtype, *(Cast(o, dtype) if isinstance(o, Const) else o for o in operands))

    return rebuild(roots, spell)


class _Call(NamedTuple):
    function: str
    operands: list[str]
    result: str
    in_place: bool  # whether the result may take the place of an operand


class _Writer:
    """Lists the calls with a new name for each result, then lets results share registers."""

    def __init__(
        self, roots: Trees, inputs: tuple[DType, ...], narrow_inputs: frozenset[int] | None
    ) -> None:
        self.roots = roots
        self.input_count = len(inputs)
        self.types = infer_types(roots, inputs)
        self.narrow = frozenset() if narrow_inputs is None else per_row(roots, narrow_inputs)
        self.namespace: dict[str, Any] = {"convert": _convert}
        self.calls: list[_Call] = []
        self.results: dict[str, Register] = {}
        self.names: dict[tuple[Expr, DType], str] = {}  # a subtree, as held in some type
        self.held_as: dict[Expr, DType] = {}

    def codelet(self) -> Codelet:
        for tree in self.types:
            self._compute(tree)
        places = self._store_outputs()
        registers = self._share_registers(places)
        inputs = [f"x{at}" for at in range(self.input_count)]
        outputs = [f"y{at}" for at in range(len(self.roots))]
        lines = [f"def codelet({', '.join([*inputs, *outputs, *registers])}):"]
        for function, operands, result, _ in self.calls:
            arguments = ", ".join(places.get(operand, operand) for operand in operands)
            # A keyword is slower, but these insist on it.
            keyword = "out=" if function in WANT_WHOLE_OPERANDS else ""
            lines.append(f"    {function}({arguments}, {keyword}{places[result]})")
        source = "\n".join(lines)
        exec(source, self.namespace)
        last_read = self._last_reads()
        written = {places[call.result]: at for at, call in enumerate(self.calls)}
        overwrites = tuple(
            (i, o)
            for o, output in enumerate(outputs)
            for i, input in enumerate(inputs)
            if last_read.get(input, -1) <= written[output]
        )
        return Codelet(self.namespace.pop("codelet"), tuple(registers.values()), overwrites, source)

    def _compute(self, tree: Expr) -> None:
        dtype = self.types[tree]
        if isinstance(tree, Placeholder):
            name = f"x{tree.index - 1}"
        elif is_constant(tree):
            return
        elif isinstance(tree, Apply):
            common = working_type(operand_type(tree, self.types))
            wanted = [common, common, BOOL] if tree.operation == "select" else [common] * 3
            whole = tree if tree.operation in WANT_WHOLE_OPERANDS else None
            operands = [self._read(o, wanted[at], whole) for at, o in enumerate(tree.operands)]
            self.namespace[tree.operation] = OPERATIONS[tree.operation].kernel
            dtype = working_type(dtype)
            name = self._call(tree.operation, operands, dtype, tree)
        else:
            [operand] = tree.operands
            held = self.held_as.get(operand, self.types[operand])
            name = self._read(operand, held)
            if held != dtype:
                name = self._call("convert", [name], dtype, tree)
        self.names[tree, dtype], self.held_as[tree] = name, dtype

    def _read(self, tree: Expr, dtype: DType, spread_like: Expr | None = None) -> str:
        """The name of an array that holds `tree` as `dtype`."""
        if is_constant(tree):
            value = constant_array(tree, dtype)
            name = f"c{len(self.namespace) + len(self.results)}"
            if spread_like is None:
                self.namespace[name] = value
            else:
                self.results[name] = Register(dtype, spread_like in self.narrow, value)
            return name
        if (tree, dtype) not in self.names:
            held = self.names[tree, self.held_as[tree]]
            self.names[tree, dtype] = self._call("convert", [held], dtype, tree)
        return self.names[tree, dtype]

    def _call(self, function: str, operands: list[str], dtype: DType, tree: Expr) -> str:
        result = f"r{len(self.calls)}"
        in_place = function not in OPERATIONS or OPERATIONS[function].in_place
        self.calls.append(_Call(function, operands, result, in_place))
        self.results[result] = Register(dtype, tree in self.narrow)
        return result

    def _store_outputs(self) -> dict[str, str]:
        """Have each root computed straight into its output, or else copied there."""
        places: dict[str, str] = {}
        for at, root in enumerate(self.roots):
            name = self._read(root, self.types[root])
            if name not in self.results or name in places:
                name = self._call("convert", [name], self.types[root], root)
            places[name] = f"y{at}"
        return places

    def _last_reads(self) -> dict[str, int]:
        """For each name, the first call whose result may be written over it."""
        return {
            name: at if call.in_place else at + 1
            for at, call in enumerate(self.calls)
            for name in call.operands
        }

    def _share_registers(self, places: dict[str, str]) -> dict[str, Register]:
        """Give every other result a register, and take it back after the result's last use."""
        registers = {name: kind for name, kind in self.results.items() if kind.fill is not None}
        dying: dict[int, list[str]] = {}
        for name, at in self._last_reads().items():
            dying.setdefault(at, []).append(name)
        free: dict[Register, list[str]] = {}
        for at, call in enumerate(self.calls):
            for operand in dying.get(at, ()):
                if places.get(operand) in registers:
                    free.setdefault(self.results[operand], []).append(places[operand])
            if call.result not in places:
                kind = self.results[call.result]
                places[call.result] = free[kind].pop() if free.get(kind) else f"t{len(registers)}"
                registers[places[call.result]] = kind
        return registers


def _convert(x: Array, out: Array) -> None:
    out[...] = x


def is_constant(tree: Expr) -> bool:
    return isinstance(tree.operands[0] if isinstance(tree, Cast) else tree, Const)


def constant_array(tree: Expr, dtype: DType) -> Array:
    with np.errstate(all="ignore"):
        if not isinstance(tree, Const):
            assert isinstance(tree, Cast) and isinstance(tree.operands[0], Const)
            return np.array(tree.operands[0].value).astype(tree.dtype).astype(dtype)
        array = np.array(tree.value).astype(dtype)
    if is_integer(dtype) and array.item() != tree.value:
        raise DeviceError(f"the constant {tree.print_value()} does not fit its sibling's {dtype}")
    return array
