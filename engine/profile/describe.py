"""Puts a simulation into the terms of the user's model."""

from engine.compiler import DeviceProgram
from engine.datatypes import datatype_name
from engine.options import CompileOptions
from engine.profile import records
from simulator.chip.simulation import Simulation, Step, simulate
from simulator.chip.target import Target
from simulator.chip.timing import host_seconds
from simulator.ir.program import Node

LARGEST_TENSORS = 8


def describe(
    compiled: DeviceProgram, target: Target, options: CompileOptions, *, complete: bool = True
) -> records.Profile:
    """An executable keeps only its totals, so the details are simulated again."""
    program, plain = compiled.program, compiled.without_recomputation
    half_partials = options.partials == "fp16"
    simulation = now = simulate(program, target, half_partials=half_partials)
    before = now if plain is program else simulate(plain, target, half_partials=half_partials)
    assumptions = list(simulation.assumptions)
    if not complete:
        assumptions.append("A shape depends on data: the steps that need it are left out.")
    return records.Profile(
        target=target.name,
        ipus=target.ipus,
        tiles_per_ipu=target.tiles_per_ipu,
        clock_hz=target.clock_hz,
        shapes={value.name: list(value.shape) for value in program.inputs},
        options=options,
        fits=now.estimate.fits,
        complete=complete,
        cycles=now.estimate.cycles,
        seconds=now.estimate.cycles / target.clock_hz,
        transfer_seconds=sum(
            host_seconds(sum(value.nbytes for value in values), target)
            for values in (program.inputs, program.outputs)
        ),
        load_seconds=host_seconds(sum(ipu.resident_bytes for ipu in simulation.ipus), target),
        memory=_memory(simulation, target),
        steps=[
            _step(node, step) for node, step in zip(program.nodes, simulation.steps, strict=True)
        ],
        stages=_stages(simulation),
        passes=compiled.passes,
        recomputation=records.Recomputation(
            steps_added=sum(n.mark == "recomputed" for p in program.nested() for n in p.nodes),
            cycles_added=now.estimate.cycles - before.estimate.cycles,
            bytes_saved=before.peak_bytes - now.peak_bytes,
            tile_bytes_saved=before.peak_tile_bytes - now.peak_tile_bytes,
        ),
        assumptions=assumptions,
        remedies=[],
    )


def _step(node: Node, step: Step) -> records.Step:
    return records.Step(
        op=node.primitive.name,
        name=node.origins[0].name if node.origins else node.primitive.name,
        origin=[origin.name for origin in node.origins],
        operators=[origin.operator for origin in node.origins],
        ipu=step.ipu,
        recompute=node.mark == "recomputed",
        cycles=step.cost.cycles,
        sync_cycles=step.cost.sync,
        exchange_cycles=step.cost.exchange,
        compute_cycles=step.cost.compute,
        live_tile_bytes=step.tile_bytes,
        live_bytes=step.total_bytes,
    )


def _stages(simulation: Simulation) -> list[records.Stage]:
    return [
        records.Stage(
            ipu=number,
            first_step=ipu.steps.start,
            step_count=len(ipu.steps),
            cycles=sum(simulation.steps[at].cost.cycles for at in ipu.steps),
            weight_bytes=sum(weight.nbytes for weight in ipu.weights),
            link_bytes=ipu.link_bytes,
            always_live_tile_bytes=ipu.always_live_tile_bytes,
            peak_tile_bytes=ipu.peak.tile_bytes,
        )
        for number, ipu in enumerate(simulation.ipus)
    ]


def _memory(simulation: Simulation, target: Target) -> records.Memory:
    ipu = max(simulation.ipus, key=lambda ipu: ipu.peak.tile_bytes)
    peak = ipu.peak
    tile = int(peak.held.argmax())
    weights = int(ipu.weight_tiles[tile])
    temporaries, exchange = peak.cost.temporary_bytes, peak.cost.exchange_bytes
    activations = peak.tile_bytes - weights - temporaries - exchange - ipu.code_bytes
    tensors = [
        records.LiveTensor(v.name, kind, datatype_name(v.dtype), list(v.shape), v.nbytes)
        for kind, values in (("activation", peak.live), ("weight", ipu.weights))
        for v in values
    ]
    return records.Memory(
        tile_bytes=target.tile_bytes,
        peak_tile_bytes=peak.tile_bytes,
        peak_bytes=simulation.peak_bytes,
        peak_ipu=simulation.ipus.index(ipu),
        peak_tile=tile,
        peak_step=peak.step,
        breakdown=records.Breakdown(weights, activations, temporaries, exchange, ipu.code_bytes),
        largest_tensors=sorted(tensors, key=lambda tensor: -tensor.bytes)[:LARGEST_TENSORS],
        per_tile_bytes=[each.peak.tiles.tolist() for each in simulation.ipus],
    )
