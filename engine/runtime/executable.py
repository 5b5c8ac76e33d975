"""One stage of a model, compiled for one set of shapes."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from engine.compiler import compile_program
from engine.errors import InvalidInput
from engine.frontend.model import Symbol
from engine.frontend.stage import LOWERING_FAULTS, Form, Place, Stage
from engine.host.binder import KernelFault
from engine.host.plan import HostPlan
from engine.options import CompileOptions
from simulator.constant import Constant
from simulator.device import Device
from simulator.dtypes import Array
from simulator.program import TensorType

# What an ONNX value is between stages. A Constant is one that the next stage is traced with.
Data: TypeAlias = "Array | Constant | list[Data] | None"
State: TypeAlias = "dict[Symbol, Data]"


class Executable:
    def __init__(self, stage: Stage, device: Device, options: CompileOptions) -> None:
        self.compiled = compile_program(stage.program, device.target, options)
        self.stage = replace(stage, program=self.compiled.program)
        self.plan = HostPlan(self.compiled.program, device)

    def run(self, state: Mapping[Symbol, Data]) -> tuple[State, int]:
        """The state that the next stage starts from, and the cycles that this one took."""
        try:
            outputs = self.plan.run([array for data in state.values() for array in _arrays(data)])
        except KernelFault as fault:
            sources = " and ".join(f"input {name!r}" for name in fault.inputs)
            raise InvalidInput(f"{fault}; check {sources}" if sources else str(fault)) from fault
        after = {symbol: _fetch(place, outputs) for symbol, place in self.stage.places.items()}
        for node, function, places in self.stage.host_calls:
            try:
                results = function(*(plain(_fetch(place, outputs)) for place in places))
            except LOWERING_FAULTS as fault:
                raise InvalidInput(f"{node.origin}: {fault}") from fault
            results = results if isinstance(results, tuple) else (results,)
            after.update((s, data) for s, data in zip(node.outputs, results, strict=False) if s)
        for symbol in self.stage.pinned:
            if isinstance(array := after[symbol], np.ndarray):
                after[symbol] = Constant.of(array)
        return after, self.compiled.estimate.cycles_of_run(self.plan.bodies_run)


def form_of(data: Data) -> Form:
    if isinstance(data, np.ndarray):
        return TensorType(data.shape, data.dtype)
    return tuple(map(form_of, data)) if isinstance(data, list) else data


def plain(data: Data) -> Any:
    """The same data, with arrays in the place of constants."""
    if isinstance(data, list):
        return list(map(plain, data))
    return data.evaluate() if isinstance(data, Constant) else data


def _arrays(data: Data) -> Iterator[Array]:
    if isinstance(data, np.ndarray):
        yield data
    elif isinstance(data, list):
        for item in data:
            yield from _arrays(item)


def _fetch(place: Place, outputs: list[Array]) -> Data:
    if isinstance(place, int):
        return outputs[place]
    return [_fetch(item, outputs) for item in place] if isinstance(place, list) else place
