"""Turns whatever a malformed model trips over into a refusal."""

from engine.errors import EngineError, InvalidModel, LimitExceeded, Refusal

# Lowerings and kernels check what is worth a message of its own; the rest ends as one of these.
LOWERING_FAULTS = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError)
FAULTS = (*LOWERING_FAULTS, MemoryError, RecursionError)


def refusal(fault: Exception, doing: str, kind: type[Refusal] = InvalidModel) -> EngineError:
    """What to raise in the place of one of `FAULTS`, met while `doing` something."""
    if isinstance(fault, EngineError):
        return type(fault)(*fault.args)
    if isinstance(fault, MemoryError):
        return LimitExceeded(f"the host ran out of memory while {doing}")
    if isinstance(fault, RecursionError):
        return LimitExceeded(f"something is nested too deeply, found while {doing}")
    return kind(f"while {doing}: {fault}")
