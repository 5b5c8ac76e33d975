"""What every request passes: an id, the access checks, the answer to a fault, and a log line."""

import itertools
import logging
import re
import secrets
import time
from collections.abc import Awaitable, Callable, Mapping

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from app.errors import error_response
from app.http.access import Access, Headers
from app.logs import bugs, log, request_id

Shortcuts = Mapping[re.Pattern[str], Callable[[Request], Awaitable[Response]]]

_GUARDED = re.compile(r"/v2(?!/health/)|/metrics")
_CALLERS_ID = re.compile(rb"[\w.:-]{1,128}")
_ids = map(f"{secrets.token_hex(4)}-%d".encode().__mod__, itertools.count(1))


def choose_id(headers: Headers) -> bytes:
    id = headers.get(b"x-request-id")
    return id if id and _CALLERS_ID.fullmatch(id) else next(_ids)


class Gate:
    """A POST whose path is among `shortcuts` goes straight to its endpoint.

    FastAPI's routing and dependencies would cost more than a small inference does.
    """

    def __init__(self, app: ASGIApp, access: Access, shortcuts: Shortcuts) -> None:
        self._app, self._access, self._shortcuts = app, access, shortcuts

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        began, status, fault = time.monotonic(), 0, None
        headers = dict(scope["headers"])
        id = choose_id(headers)
        request_id.set(id.decode())

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", id)]
            await send(message)

        path = scope["path"].removeprefix(scope.get("root_path", ""))
        is_routine = scope["method"] in ("GET", "HEAD")
        try:
            self._access.check_source(headers)
            if _GUARDED.match(path):
                self._access.check_reader(headers)
            respond = self._app
            if scope["method"] == "POST":
                for pattern, endpoint in self._shortcuts.items():
                    if match := pattern.fullmatch(path):
                        scope["path_params"], is_routine = match.groupdict(), True
                        respond = await endpoint(Request(scope, receive))
                        break
            await respond(scope, receive, send_with_id)
        except Exception as error:
            if status:
                raise
            # The message may quote a tensor's values, so the log gets only the kind.
            response, fault = error_response(error), type(error).__name__
            if response.status_code == 500:
                bugs.report(error)
            await response(scope, receive, send_with_id)

        level = logging.DEBUG if is_routine and status < 400 else logging.INFO
        if log.isEnabledFor(level):
            fields = {"method": scope["method"], "path": path, "status": status, "fault": fault}
            seconds = round(time.monotonic() - began, 6)
            log.log(level, "request", extra={**fields, "seconds": seconds})
        return None
