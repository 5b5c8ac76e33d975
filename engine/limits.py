"""Bounds on what a model may ask of the compiler."""

from dataclasses import dataclass

from engine.errors import LimitExceeded
from simulator.ir.program import TensorType

NUMPY_RANK = 64


def flag(setting: str) -> str:
    return "--" + setting.replace("_", "-")


def over_limit(subject: str, limit: int, setting: str) -> str:
    """The message of a refusal, which names the flag that would lift it."""
    return f"{subject} over the limit of {limit:,} ({flag(setting)})"


@dataclass(frozen=True, kw_only=True)
class Limits:
    """Each field is a server setting of the same name."""

    max_nodes: int = 200_000
    max_subgraph_depth: int = 16
    max_tensor_rank: int = 16
    max_tensor_bytes: int = 8 << 30
    max_folded_bytes: int = 1 << 30

    def check(self, setting: str, amount: int, subject: str) -> None:
        """Refuse an `amount` over the setting. `subject` says what was counted."""
        limit: int = getattr(self, setting)
        if amount > limit:
            raise LimitExceeded(over_limit(f"{subject} is {amount:,},", limit, setting))

    def check_tensor(self, type: TensorType, name: str) -> None:
        shape, dtype = type
        if len(shape) > self.max_tensor_rank:
            self.check("max_tensor_rank", len(shape), f"the rank of {name!r}")
        if len(shape) > NUMPY_RANK:
            raise LimitExceeded(f"{name!r} has {len(shape)} axes, but numpy allows {NUMPY_RANK}")
        nbytes = dtype.itemsize
        for extent in shape:
            nbytes *= extent or 1  # an empty tensor's other extents must be sane too
        if nbytes > self.max_tensor_bytes:
            self.check("max_tensor_bytes", nbytes, f"the size in bytes of {name!r}, {type},")
