"""A config's `model_warmup`: runs that are made before a version serves."""

import asyncio
from math import prod
from typing import Any

import numpy as np

from app.pool import ModelStats, Pool
from app.protocol.outline import checked_shape
from app.protocol.tensors import from_binary
from app.repository.config import Config
from app.repository.served import Served
from app.settings import Settings
from engine.errors import InvalidModel, LimitExceeded, Refusal
from engine.signature import TensorSpec
from simulator.ir.dtypes import STRING, Array


async def warm_up(pool: Pool, served: Served, settings: Settings) -> None:
    samples = served.config.message.model_warmup
    if sum(sample.count or 1 for sample in samples) > settings.max_warmup_runs:
        raise LimitExceeded(settings.over_limit("max_warmup_runs", "the count in model_warmup"))
    for sample in samples:
        try:
            inputs = await asyncio.to_thread(_warmup_inputs, sample, served, settings)
            for _ in range(sample.count or 1):
                await pool.submit(served.model, inputs)
        except Refusal as error:
            raise InvalidModel(f"model_warmup {sample.name!r} failed: {error}") from error
    served.model.stats = ModelStats()  # warming up is not traffic


def _warmup_inputs(sample: Any, served: Served, settings: Settings) -> dict[str, Array]:
    interface, inputs = served.interface, {}
    interface.signature.check_names(list(sample.inputs))
    batch = [sample.batch_size or 1] if interface.max_batch_size else []
    for name, entry in sample.inputs.items():
        spec = interface.signature.inputs_by_name[name]
        shape = checked_shape(spec, [*batch, *entry.dims], settings)
        if prod(shape) * spec.dtype.itemsize > settings.max_request_bytes:
            raise LimitExceeded(settings.over_limit("max_request_bytes", f"input {name!r}"))
        values = _warmup_values(entry, spec, prod(entry.dims), served.config)
        inputs[name] = np.tile(values, prod(batch)).reshape(shape)
        if name in interface.input_reshapes:
            inputs[name] = interface.input_reshapes[name].apply(name, inputs[name])
    return inputs


def _warmup_values(entry: Any, spec: TensorSpec, count: int, config: Config) -> Array:
    if entry.input_data_file:
        data = config.read_bytes(f"warmup/{entry.input_data_file}")
        return from_binary(spec, memoryview(data), count)
    if entry.random_data and spec.dtype.kind == "f":  # random integers would be wild indices
        return np.random.default_rng(0).random(count, np.float32).astype(spec.dtype)
    return np.full(count, "" if spec.dtype == STRING else 0, spec.dtype)
