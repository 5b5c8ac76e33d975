"""One segment of a model, compiled for one set of shapes."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from engine.compiler import compile_program
from engine.frontend.model import Symbol
from engine.frontend.segment import Form, Place, Segment
from engine.options import CompileOptions
from engine.plan.plan import Plan
from engine.plan.tune import plan_passes
from simulator.device import Device
from simulator.ir.constant import Constant
from simulator.ir.dtypes import Array
from simulator.ir.program import TensorType

# What an ONNX value is between segments. A Constant is one that later segments are traced with.
Data: TypeAlias = "Array | Constant | list[Any] | None"
State: TypeAlias = "dict[Symbol, Data]"


class Executable:
    def __init__(self, segment: Segment, device: Device, options: CompileOptions) -> None:
        self.compiled = compile_program(segment.program, device.target, options)
        self.segment = replace(segment, program=self.compiled.program)
        self.plan = Plan(self.compiled.program, device, plan_passes(optimize=options.optimize))
        self.refusal = ""  # why it does not fit, once that has been put into words
        # Where the program's outputs are all there is to the segment, their names.
        is_plain = segment.is_last and all(isinstance(at, int) for at in segment.places.values())
        self.output_names = [symbol.name for symbol in segment.places] if is_plain else []

    def run(self, given: Mapping[Symbol, Data]) -> tuple[list[Array], int]:
        """The program's outputs, and the cycles that it took."""
        outputs = self.plan.run([x for x in given.values() if isinstance(x, np.ndarray)])
        return outputs, self.compiled.estimate.cycles_of_run(self.plan.bodies_run)


def forms_of(state: Mapping[Symbol, Data]) -> dict[Symbol, Form]:
    forms: dict[Symbol, Form] = {}
    for symbol, data in state.items():
        if isinstance(data, np.ndarray):
            forms[symbol] = TensorType(data.shape, data.dtype)
        else:
            forms[symbol] = symbol if isinstance(data, list) else data
    return forms


def fetch(place: Place, given: Mapping[Symbol, Data], outputs: list[Array]) -> Data:
    if isinstance(place, int):
        return outputs[place]
    if isinstance(place, list):
        return [plain(fetch(item, given, outputs)) for item in place]
    return given[place] if isinstance(place, Symbol) else place


def plain(data: Data) -> Any:
    return data.evaluate() if isinstance(data, Constant) else data


def owned(data: Data) -> Any:
    """A copy for the caller: between segments a value may be an input, a weight or a view."""
    if isinstance(data, list):
        return list(map(owned, data))
    return None if data is None else plain(data).copy()
