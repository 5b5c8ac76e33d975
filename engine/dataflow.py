"""Which tensors a session returns, and for which batches of a step. The rules are PopART's."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from engine.errors import InvalidOption

KINDS = {kind.lower(): kind for kind in ("All", "Final", "Sum", "EveryN")}


@dataclass(frozen=True)
class AnchorReturnType:
    """`All`, `Final`, `Sum`, or `EveryN` with a period. Case is ignored."""

    kind: str = "All"
    period: int | None = None

    def __post_init__(self) -> None:
        kind = KINDS.get(self.kind.lower())
        if kind is None:
            raise InvalidOption(
                f"unknown anchor return type {self.kind!r}; use All, Final, Sum or EveryN"
            )
        if kind != "EveryN" and self.period is not None:
            raise InvalidOption(f"only EveryN takes a period, but {kind} was given {self.period}")
        if kind == "EveryN" and (self.period is None or self.period <= 0):
            raise InvalidOption(f"EveryN needs a period of 1 or more, got {self.period}")
        object.__setattr__(self, "kind", kind)


def returned_count(anchor: AnchorReturnType, batches_per_step: int) -> int:
    """How many tensors a step gives for the anchor."""
    return batches_per_step // (anchor.period or 1) if anchor.kind in ("All", "EveryN") else 1


@dataclass(frozen=True)
class DataFlow:
    """How many batches one run takes, and what it returns. No anchors: every output, `All`."""

    batches_per_step: int = 1
    anchors: Mapping[str, AnchorReturnType] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.batches_per_step <= 0:
            raise InvalidOption(f"batches_per_step must be 1 or more, got {self.batches_per_step}")
        if not isinstance(self.anchors, Mapping):
            raise InvalidOption(
                f"anchors must map names to AnchorReturnTypes, got {self.anchors!r}; write "
                "{name: AnchorReturnType('All')}, or use engine.popart.DataFlow, which takes a list"
            )
        for name, anchor in self.anchors.items():
            if not isinstance(anchor, AnchorReturnType):
                raise InvalidOption(f"anchor {name!r} must be an AnchorReturnType, got {anchor!r}")
            if anchor.period and self.batches_per_step % anchor.period:
                raise InvalidOption(
                    f"anchor {name!r} has period {anchor.period}, which must divide "
                    f"batches_per_step ({self.batches_per_step})"
                )
        object.__setattr__(self, "anchors", dict(self.anchors))
