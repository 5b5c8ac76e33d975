"""The faults that a model or a request can cause. Any other is a bug of ours, and passes."""

from collections.abc import Iterator
from contextlib import contextmanager

from engine.errors import InvalidModel, LimitExceeded, Refusal
from simulator.ir.errors import DeviceError


@contextmanager
def refusing(doing: str, kind: type[Refusal] = InvalidModel) -> Iterator[None]:
    """Turn what the device refuses, and what the host has no room for, into a refusal."""
    try:
        yield
    except DeviceError as fault:
        raise kind(f"while {doing}: {fault}") from fault
    except MemoryError as fault:
        raise LimitExceeded(f"the host ran out of memory while {doing}") from fault
    except RecursionError as fault:
        raise LimitExceeded(f"something is nested too deeply, found while {doing}") from fault
