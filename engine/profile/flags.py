"""Spells a setup as the flags of `ipuserve profile`."""

import shlex

from engine.limits import flag
from engine.options import CompileOptions
from engine.profile.what_if import Setup, WhatIf
from engine.signature import Shapes, Signature
from simulator.chip.target import TARGETS


def profile_flags(what_if: WhatIf, setup: Setup) -> str:
    sizes = _size_flags(what_if.signature, what_if.shapes(setup))
    return shlex.join([*sizes, *_setup_flags(setup)])


def _size_flags(signature: Signature, shapes: Shapes) -> list[str]:
    """By the names of the dimensions, where those say it all."""
    sizes = {
        (dim, size)
        for name, shape in shapes.items()
        for dim, size in zip(signature.inputs_by_name[name].dim_names, shape, strict=False)
        if dim
    }
    dims = dict(sorted(sizes))
    if len(dims) == len(sizes) and signature.complete({}, dims) == shapes:
        return [word for dim, size in dims.items() for word in ("--dim", f"{dim}:{size}")]
    spelled = (f"{name}:{','.join(map(str, shape))}" for name, shape in shapes.items())
    return [word for shape in spelled for word in ("--shape", shape)]


def _setup_flags(setup: Setup) -> list[str]:
    """The chip, and whatever else is not the default."""
    target, options, usual = setup.target, setup.options, CompileOptions()
    words = ["--target", target.name]
    for name in ("ipus", "tiles_per_ipu"):
        if getattr(target, name) != getattr(TARGETS[target.name], name):
            words += [flag(name), str(getattr(target, name))]
    for name in ("precision", "partials", "available_memory_proportion", "recompute"):
        if getattr(options, name) != getattr(usual, name):
            words += [flag(name), str(getattr(options, name))]
    return words if options.optimize else [*words, "--no-optimize"]
