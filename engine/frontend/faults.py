"""The faults that a model or a request can cause. Any other is a bug of ours, and passes."""

from collections.abc import Iterator
from contextlib import contextmanager

from engine.errors import InvalidModel, LimitExceeded, Refusal
from simulator.ir.errors import DeviceError

FORESEEN = (DeviceError, MemoryError, RecursionError)


def refusal(fault: Exception, doing: str, kind: type[Refusal] = InvalidModel) -> Refusal:
    """What to raise for one of `FORESEEN`, met while `doing` something."""
    if isinstance(fault, MemoryError):
        return LimitExceeded(f"the host ran out of memory while {doing}")
    if isinstance(fault, RecursionError):
        return LimitExceeded(f"something is nested too deeply, found while {doing}")
    return kind(f"while {doing}: {fault}")


@contextmanager
def refusing(doing: str, kind: type[Refusal] = InvalidModel) -> Iterator[None]:
    try:
        yield
    except FORESEEN as fault:
        raise refusal(fault, doing, kind) from fault
