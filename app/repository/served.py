"""Brings one version of a model into service."""

import asyncio
import time
from dataclasses import dataclass, replace
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from app.logs import log
from app.pool import ModelSpec, ModelStats, Pool, PooledModel
from app.protocol.interface import Interface
from app.protocol.outline import checked_shape
from app.protocol.tensors import from_binary
from app.repository.config import Config
from app.repository.names import path_within, read_within
from app.repository.reconcile import build_interface
from app.repository.records import VersionRecord
from app.repository.store import CONFIG_FILE, RECORD_FILE
from app.settings import Settings
from engine.errors import InvalidModel, LimitExceeded, Refusal
from engine.options import CompileOptions
from engine.signature import TensorSpec
from engine.text.description import TextOptions
from simulator.ir.dtypes import STRING, Array


@dataclass(eq=False)
class Served:
    model: PooledModel
    interface: Interface
    config: Config

    @property
    def name(self) -> str:
        return self.interface.name

    @property
    def version(self) -> str:
        return self.interface.version

    @property
    def is_batched(self) -> bool:
        """Real shapes can disprove what was undecided at the load."""
        model = self.model
        return model.merges and (
            model.spec.scheduling.insists or model.batching.proved is not False
        )

    def check_text_options(self) -> None:
        """An upload that gives any means to take text, so it fails if it cannot."""
        if self.model.spec.text != TextOptions() and not self.model.text.tasks:
            raise InvalidModel(f"model {self.name!r} takes no text: {self.model.text.reason}")

    def move(self, folder: Path) -> None:
        """Follow an upload from where it was staged to its numbered folder."""
        self.model.move(folder)
        self.interface = replace(self.interface, version=folder.name)


def locate(name: str, folder: Path, shared: Config | None = None) -> tuple[ModelSpec, Config]:
    """What to load for the version in `folder`. An upload's own config precedes the model's."""
    record = VersionRecord.read(folder / RECORD_FILE)
    if record and (folder / CONFIG_FILE).exists():
        config = Config.read(folder)
    else:
        config = shared or Config.read(folder.parent)
    config.check(name)
    spec = ModelSpec(
        name=name,
        version=folder.name,
        path=path_within(folder, record.file) if record else config.model_file(folder),
        folder=folder,
        text=record.text if record else TextOptions(),
        options=record.options if record else CompileOptions(enforce_memory=False),
        scheduling=config.scheduling,
    )
    return spec, config


async def load_version(pool: Pool, spec: ModelSpec, config: Config, settings: Settings) -> Served:
    began = time.monotonic()
    model = await pool.load(spec)
    try:
        interface = await asyncio.to_thread(build_interface, model, config, settings.max_batch)
        served = Served(model, interface, config)
        await _warm_up(pool, served, settings)
    except BaseException:
        await pool.unload(model)
        raise
    if config.ignored:
        fields = {**model.labels, "settings": config.ignored}
        log.info("ignoring config settings that have no meaning here", extra=fields)
    if not spec.options.enforce_memory and spec.dataflow is None:
        log.warning(
            "enforce_memory is off: it is served even if it does not fit", extra=model.labels
        )
    log.info("loaded", extra={**model.labels, "seconds": round(time.monotonic() - began, 3)})
    return served


async def _warm_up(pool: Pool, served: Served, settings: Settings) -> None:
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
        values = _warmup_values(entry, spec, prod(entry.dims), served.config.folder)
        inputs[name] = np.tile(values, prod(batch)).reshape(shape)
        if name in interface.input_reshapes:
            inputs[name] = interface.input_reshapes[name].apply(name, inputs[name])
    return inputs


def _warmup_values(entry: Any, spec: TensorSpec, count: int, folder: Path) -> Array:
    if entry.input_data_file:
        data = read_within(folder, f"warmup/{entry.input_data_file}")
        return from_binary(spec, memoryview(data), count)
    if entry.random_data and spec.dtype.kind == "f":  # random integers would be wild indices
        return np.random.default_rng(0).random(count, np.float32).astype(spec.dtype)
    return np.full(count, "" if spec.dtype == STRING else 0, spec.dtype)
