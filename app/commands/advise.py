"""`ipuserve advise`: the few ways to run a model that are worth having, with no server."""

import dataclasses
import json
import sys
from typing import Annotated

from typer import Option

from app.commands.model_file import (
    DimFlag,
    ModelArgument,
    OptimizeFlag,
    RecomputeFlag,
    ShapeFlag,
    TargetFlag,
    TilesFlag,
    exiting_on_refusal,
    given_shapes,
    open_model,
)
from app.pages.terminal import print_advice
from engine import profile
from engine.options import CompileOptions
from engine.profile.advice import USUAL_IPUS
from simulator import Device


def advise(
    model: ModelArgument,
    shape: ShapeFlag = None,
    dim: DimFlag = None,
    target: TargetFlag = "mk2",
    tiles_per_ipu: TilesFlag = None,
    optimize: OptimizeFlag = True,
    recompute: RecomputeFlag = "auto",
    max_ipus: Annotated[
        int | None, Option(help=f"Default: {USUAL_IPUS}, or as many as the model needs.")
    ] = None,
    max_latency: Annotated[
        float | None, Option(metavar="SECONDS", help="The most that one run may take on the chip.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print the choices as JSON.")] = False,
) -> None:
    """Search IPUs, precision, partials, memory proportion and batch for the best estimates.

    \b
    Examples:
      ipuserve advise resnet50.onnx --target c600
      ipuserve advise bert.onnx --dim sequence:128 --max-ipus 2 --max-latency 0.005
    """
    with exiting_on_refusal():
        bounds = profile.Bounds(max_ipus=max_ipus, max_latency=max_latency)
        options = CompileOptions(optimize=optimize, recompute=recompute)
        compiled = open_model(model, Device(target, 1, tiles_per_ipu), options)
        shapes = given_shapes(compiled, shape, dim, implies_batch=True)
        advice = profile.advise(compiled, shapes, bounds, _show_progress)
    if as_json:
        print(json.dumps(dataclasses.asdict(advice)))
    else:
        print_advice(advice, model)


def _show_progress(searching: str) -> None:
    print(f"Searching {searching}", file=sys.stderr, flush=True)
