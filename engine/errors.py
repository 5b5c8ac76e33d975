"""Everything the engine raises. Only `app` knows which HTTP status each one earns.

EngineError
├── Refusal                  the caller can mend it
│   ├── InvalidModel
│   │   └── UnsupportedOperators
│   ├── InvalidOption
│   ├── InvalidInput
│   ├── LimitExceeded
│   └── DoesNotFit
├── Unavailable              the pool or the machine could not serve it
│   ├── Overloaded
│   ├── TimedOut
│   └── DeviceLost
└── InternalError            a bug of ours

Each takes its message and nothing else, so that it crosses from a worker process unchanged.
"""

import errno


class EngineError(Exception):
    """The root of the tree."""


class Refusal(EngineError, ValueError):
    """The model, an option or a request is at fault."""


class InvalidModel(Refusal):
    """The file is not ONNX, lacks a part, or describes a computation that cannot be done."""


class UnsupportedOperators(InvalidModel):
    """The model uses operators that have no lowering. The message lists them all."""


class InvalidOption(Refusal):
    """A compile option, a data flow or a builder call breaks a rule."""


class InvalidInput(Refusal):
    """A request's tensors do not suit the model."""


class LimitExceeded(Refusal):
    """Something is larger, or takes longer, than a setting allows. The message names it."""


class DoesNotFit(Refusal):
    """The program needs more memory than some tile of the device has."""


class Unavailable(EngineError):
    """The request may be sound, but it was not served."""


class Overloaded(Unavailable):
    """The queue is full, or the pool is stopping."""


class TimedOut(Unavailable):
    """The request waited in the queue for longer than it asked to."""


class DeviceLost(Unavailable):
    """The worker died under the request, and so did the one that it was retried on."""


class InternalError(EngineError):
    """A fault that nobody foresaw, met in a worker. Its argument is the traceback, for the log."""

    def __str__(self) -> str:
        return "internal error; the server's log has the details"


def unreadable(subject: str, fault: OSError) -> EngineError:
    """A file that is absent, misplaced or locked is the model's fault; the rest, the machine's."""
    of_file = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ELOOP, errno.ENAMETOOLONG)
    kind = InvalidModel if fault.errno in (*of_file, errno.EACCES, errno.EPERM) else Unavailable
    return kind(f"{subject} cannot be read: {fault.strerror}")
