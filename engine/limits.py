"""Bounds on what a model may ask of the compiler."""

from dataclasses import dataclass

from engine.errors import LimitExceeded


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
            flag = "--" + setting.replace("_", "-")
            raise LimitExceeded(f"{subject} is {amount:,}, over the limit of {limit:,} ({flag})")
