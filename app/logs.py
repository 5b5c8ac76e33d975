"""One line of JSON for each event. The message names the event, and `extra` gives its fields."""

import json
import logging
from contextvars import ContextVar
from datetime import UTC, datetime
from traceback import format_exception

from engine.errors import InternalError

log = logging.getLogger("ipuserve")
request_id: ContextVar[str | None] = ContextVar("request_id", default=None)

_STANDARD = {*vars(logging.makeLogRecord({})), "message", "color_message"}


class Bugs:
    """The faults of this process and its workers that nobody foresaw."""

    def __init__(self) -> None:
        self.count = 0

    def report(self, fault: BaseException, **fields: object) -> None:
        self.count += 1
        from_worker = isinstance(fault, InternalError)
        traceback = fault.args[0] if from_worker else "".join(format_exception(fault))
        log.error("internal error", extra={**fields, "traceback": traceback})


bugs = Bugs()


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "event": record.getMessage(),
            "request_id": request_id.get(),
            **{key: value for key, value in vars(record).items() if key not in _STANDARD},
        }
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps({k: v for k, v in line.items() if v is not None}, default=str)


def log_to_stderr(level: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter())
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
    logging.captureWarnings(True)
    log.setLevel(level.upper())
