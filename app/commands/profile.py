"""`ipuserve profile`: whether a model fits and how fast it would run, with no server."""

import dataclasses
import json
import shlex
import sys
from collections.abc import Mapping
from itertools import zip_longest
from pathlib import Path
from typing import Annotated, NoReturn

from typer import Argument, Exit, Option

from app.pages.findings import verdict
from app.pages.report import render_report
from app.pages.terminal import print_profile, printable
from app.protocol.shapes import parse_dims, parse_shapes
from engine.errors import InvalidInput, Refusal
from engine.frontend.load import load_model
from engine.options import CompileOptions, Partials, Precision, Recompute
from engine.profile import profile_model, sweep_batches
from engine.runtime.compiled import CompiledModel
from engine.signature import DYNAMIC, Shapes, Signature
from simulator import Device
from simulator.chip.target import TARGETS
from simulator.ir.errors import DeviceError


def profile(
    model: Annotated[Path, Argument(metavar="MODEL.onnx", exists=True, dir_okay=False)],
    shape: Annotated[
        list[str] | None,
        Option(metavar="NAME:1,128", help="An input's shape, once for each dynamic input."),
    ] = None,
    dim: Annotated[
        list[str] | None,
        Option(metavar="NAME:8", help="A named dimension's size, in every input that has it."),
    ] = None,
    sweep: Annotated[
        bool, Option("--sweep", help="Try batch sizes, to find the largest that fits.")
    ] = False,
    target: Annotated[str, Option(help=f"The chip: {', '.join(TARGETS)}.")] = "mk2",
    ipus: Annotated[int, Option(help="How many chips share the model.")] = 1,
    tiles_per_ipu: Annotated[int | None, Option(help="Use only so many of a chip's tiles.")] = None,
    optimize: Annotated[bool, Option(help="Run the optimising passes.")] = True,
    recompute: Annotated[Recompute, Option(help="What to compute twice, for memory.")] = "auto",
    precision: Annotated[Precision, Option(help="fp16 converts a float32 model.")] = "model",
    partials: Annotated[Partials, Option(help="The type that fp16 matmuls sum in.")] = "fp32",
    enforce_memory: Annotated[bool, Option(help="A profile is given either way.")] = True,
    as_json: Annotated[bool, Option("--json", help="Print the whole profile as JSON.")] = False,
    html: Annotated[Path | None, Option(metavar="FILE", help="Write the report there.")] = None,
) -> None:
    """Estimate whether a model fits on an IPU, and how fast it would run.

    \b
    Examples:
      ipuserve profile resnet50.onnx --shape pixel_values:4,3,224,224
      ipuserve profile resnet50.onnx --sweep --target c600 --precision fp16
      ipuserve profile bert.onnx --dim batch:1 --dim sequence:256 --ipus 4 --html bert.html
    """
    if html and html.resolve() == model.resolve():
        _refuse(f"--html would overwrite the model {str(model)!r}; name another file")
    try:
        device = Device(target, ipus, tiles_per_ipu)
        options = CompileOptions(
            optimize=optimize,
            recompute=recompute,
            precision=precision,
            partials=partials,
            enforce_memory=enforce_memory,
        )
        given, dims = parse_shapes(shape or []), parse_dims(dim or [])
        compiled = CompiledModel(load_model(model), device, options)
        shapes = compiled.model.signature.complete(given, dims, implies_batch=sweep)
        _require_shapes(compiled.model.signature, shapes, dims)
        found = (sweep_batches if sweep else profile_model)(compiled, shapes)
        if html:
            html.write_text(render_report(found, model.name), "utf-8")
    except (Refusal, DeviceError, OSError) as fault:
        _refuse(str(fault))
    if as_json:
        print(json.dumps(dataclasses.asdict(found)))
    elif html:
        print(f"{verdict(found).headline}, by estimate. The report is in {html}")
    else:
        print_profile(found, model.name)


def _require_shapes(signature: Signature, shapes: Shapes, dims: Mapping[str, int]) -> None:
    """Ask for all the missing sizes at once, as flags that can be pasted."""
    missing = [s for s in signature.inputs if not (s.is_static or s.optional or s.name in shapes)]
    if not missing:
        return
    by_shape, by_dim = [], {}
    for spec in missing:
        sizes = spec.sized(dims) or (DYNAMIC,)
        pattern = ",".join("N" if size == DYNAMIC else str(size) for size in sizes)
        by_shape.append(f"--shape {shlex.quote(f'{spec.name}:{pattern}')}")
        for name, size in zip_longest(spec.dim_names, sizes):
            if size == DYNAMIC:
                by_dim[name] = f"--dim {shlex.quote(f'{name}:N')}"
    are_all_named = all(by_dim)
    alternative = f"; or add {' '.join(by_dim.values())}" if are_all_named else ""
    raise InvalidInput(
        f"some sizes are dynamic; add {' '.join(by_shape)} with a size for each N{alternative}"
    )


def _refuse(message: str) -> NoReturn:
    print(f"ipuserve: {printable(message)}", file=sys.stderr)
    raise Exit(2)
