"""A step: several batches run one after another, with each anchor gathered as it asks."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from engine.dataflow import AnchorReturnType, DataFlow
from engine.errors import InvalidInput
from engine.runtime.compiled import CompiledModel, RunResult
from engine.signature import Signature, TensorSpec


def run_step(compiled: CompiledModel, dataflow: DataFlow, inputs: Mapping[str, Any]) -> RunResult:
    count = dataflow.batches_per_step
    if count == 1:
        return compiled.run(inputs)
    for name, array in inputs.items():
        if np.shape(array)[:1] != (count,):
            raise InvalidInput(
                f"input {name!r} has shape {list(np.shape(array))}, but its first axis must be "
                f"batches_per_step ({count})"
            )
    runs = [compiled.run({name: x[at] for name, x in inputs.items()}) for at in range(count)]
    outputs = {}
    for name in runs[0].outputs:
        anchor = dataflow.anchors.get(name, AnchorReturnType())
        period = _period(anchor, count)
        batches = np.stack([run.outputs[name] for run in runs])
        if anchor.kind == "Sum":
            batches = batches.sum(axis=0, dtype=batches.dtype, keepdims=True)
        else:
            batches = batches[period - 1 :: period]
        outputs[name] = batches[0, ...] if period == count else batches
    return RunResult(outputs, sum(run.cycles for run in runs), sum(run.seconds for run in runs))


def step_signature(signature: Signature, dataflow: DataFlow) -> Signature:
    """What one step takes and gives."""
    count = dataflow.batches_per_step

    def stacked(spec: TensorSpec, batches: int) -> TensorSpec:
        if batches == 1 or spec.shape is None:
            return spec
        return replace(spec, shape=(batches, *spec.shape))

    return Signature(
        tuple(stacked(spec, count) for spec in signature.inputs),
        tuple(
            stacked(
                spec, count // _period(dataflow.anchors.get(spec.name, AnchorReturnType()), count)
            )
            for spec in signature.outputs
        ),
    )


def _period(anchor: AnchorReturnType, batches_per_step: int) -> int:
    return anchor.period or (1 if anchor.kind == "All" else batches_per_step)
