"""Helpers for lowerings with many, or very large, attributes."""

from collections.abc import Callable, Hashable
from inspect import signature
from typing import Any, TypeVar, cast

from engine.frontend.registry import Function
from engine.frontend.trace import Trace

Built = TypeVar("Built")


def forwards_attributes(*receivers: Callable[..., Any]) -> Callable[[Function], Function]:
    """Declare that a lowering's `**attributes` are the keywords of `receivers`, and no others."""

    def declare(lowering: Function) -> Function:
        own = signature(lowering, eval_str=True)
        parameters = [p for p in own.parameters.values() if p.kind != p.VAR_KEYWORD]
        for receiver in receivers:
            forwarded = signature(receiver).parameters.values()
            parameters += [p for p in forwarded if p.kind == p.KEYWORD_ONLY]
        vars(lowering)["__signature__"] = own.replace(parameters=parameters)
        return lowering

    return declare


def once_per_node(trace: Trace, build: Callable[[], Built], key: Hashable = None) -> Built:
    """What `build` makes of the current node's attributes, shared by every shape of the model."""
    results = trace.node.built
    if key not in results:
        results[key] = build()
    return cast(Built, results[key])
