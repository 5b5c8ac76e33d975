"""How a model is compiled."""

from dataclasses import dataclass
from typing import Literal, get_args

from engine.errors import InvalidOption
from simulator.chip.planner import DEFAULT_PROPORTION

Recompute = Literal["auto", "none", "standard", "norm_only", "all"]
Precision = Literal["model", "fp16", "fp32"]
Partials = Literal["fp32", "fp16"]


@dataclass(frozen=True, kw_only=True)
class CompileOptions:
    """The choices that shape the device program. docs/compiler.md explains each."""

    optimize: bool = True
    recompute: Recompute = "auto"
    precision: Precision = "model"
    partials: Partials = "fp32"
    available_memory_proportion: float = DEFAULT_PROPORTION
    enforce_memory: bool = True

    def __post_init__(self) -> None:
        choices = {
            "optimize": (True, False),
            "recompute": get_args(Recompute),
            "precision": get_args(Precision),
            "partials": get_args(Partials),
            "enforce_memory": (True, False),
        }
        for name, allowed in choices.items():
            if (given := getattr(self, name)) not in allowed:
                listed = ", ".join(map(repr, allowed))
                raise InvalidOption(f"{name} is {given!r}, but must be one of {listed}")
        share = self.available_memory_proportion
        if isinstance(share, bool) or not isinstance(share, int | float) or not 0 < share <= 1:
            raise InvalidOption(
                f"available_memory_proportion is {share!r}, but must be above 0 and at most 1"
            )
