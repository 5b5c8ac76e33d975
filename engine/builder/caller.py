"""Where in the user's script the engine was called."""

from inspect import currentframe
from traceback import walk_stack
from typing import NamedTuple


class Caller(NamedTuple):
    line: str  # as `file:line`
    depth: int  # the frames between it and whoever asks


def find_caller() -> Caller:
    for depth, (frame, line) in enumerate(walk_stack(currentframe()), -1):
        if not frame.f_globals.get("__name__", "").startswith("engine."):
            return Caller(f"{frame.f_code.co_filename}:{line}", depth)
    return Caller("", 0)
