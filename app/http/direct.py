"""Answers small inferences straight from their connection.

The tasks and messages of ASGI cost more than such a request does, so a connection keeps its bytes
back from uvicorn and serves it by callbacks. If anything unusual happens, at any point, it hands
those bytes over after all. So the app has the only code for refusals and large bodies.
"""

import asyncio
import logging
import re
import time
from functools import lru_cache
from typing import Any

import httptools

from app.http.connection import Connection
from app.http.gate import choose_id
from app.http.latency import record_latency
from app.http.routes.dependencies import Services
from app.http.routes.inference import SUBMITTED, Submitted, submit
from app.logs import log
from app.pool import Reply
from app.protocol.compression import preferred_coding
from app.protocol.content import SMALL_REPLY_BYTES, HeaderPairs
from app.protocol.request import LENGTH_KEY, decode_request
from app.protocol.response import encode_response, expected_bytes
from engine.errors import EngineError

MAX_HEAD_BYTES, MAX_BODY_BYTES = 4 << 10, 64 << 10
END_OF_HEAD = b"\r\n\r\n"
_OK = b"HTTP/1.1 200 OK\r\n%bx-request-id: %b\r\ncontent-length: %d\r\n\r\n%b"
INFER_PATH = re.compile(r"/v2/models/([\w.-]+)(?:/versions/(\d+))?/infer")
UNUSUAL_HEADERS = frozenset({b"content-encoding", b"expect", b"transfer-encoding", b"upgrade"})


class Head:
    """The start of a request, as httptools reads it. `model` is None unless it can go directly."""

    def __init__(self, text: bytes) -> None:
        self.size = len(text)
        self.headers: dict[bytes, bytes] = {}
        self.model: tuple[str, ...] | None = None  # its name and version
        self.body_bytes = 0
        self.path = ""
        self.admitted_by: Services | None = None
        self._parser = httptools.HttpRequestParser(self)
        try:
            self._parser.feed_data(text)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self.model = None
        del self._parser
        self.json_length = self.headers.get(LENGTH_KEY)
        self.coding = preferred_coding(self.headers.get(b"accept-encoding", b""))

    def on_url(self, url: bytes) -> None:
        self.path += url.decode("ascii")

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers[name.lower()] = value.rstrip(b" \t")

    def on_headers_complete(self) -> None:
        self.body_bytes = int(self.headers.get(b"content-length", 0))
        if (
            (self._parser.get_method(), self._parser.get_http_version()) == (b"POST", "1.1")
            and self._parser.should_keep_alive()
            and 0 < self.body_bytes <= MAX_BODY_BYTES
            and UNUSUAL_HEADERS.isdisjoint(self.headers)
            and (path := INFER_PATH.fullmatch(self.path))
        ):
            self.model = path.groups()


_read_head = lru_cache(maxsize=1024)(Head)  # a client sends the same few again and again


@lru_cache(maxsize=1024)
def _lines(headers: HeaderPairs) -> bytes:
    return b"".join(b"%b: %b\r\n" % header for header in headers)


class DirectConnection(Connection):
    _head: Head

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._held = b""  # the request that uvicorn has not seen
        self._submitted: Submitted | None = None
        self._has_answered = False  # since the idle timer was set

    def data_received(self, data: bytes) -> None:
        if not (self._held or self._may_hold(data)):
            return super().data_received(data)
        self._held += data
        missing = self._head.size + self._head.body_bytes - len(self._held)
        if missing > 0:
            self._services.bodies.patience.set(self._end_patience)
        elif missing < 0:  # the next request has come already
            self._hand_over()
        else:  # after the loop has read its other connections, so one look at the disk serves all
            self.loop.call_soon(self._begin, self._held)
        return None

    def connection_lost(self, exc: Exception | None) -> None:
        if self._submitted:
            _, _, future, _ = self._submitted
            future.cancel()
        self._hand_over()
        super().connection_lost(exc)

    def shutdown(self) -> None:
        self._hand_over()
        super().shutdown()

    def timeout_keep_alive_handler(self) -> None:
        """Setting the timer again when it rings is cheaper than doing so for every request."""
        if self._held or self._has_answered:
            self._has_answered = False
            self.on_response_complete()
        else:
            super().timeout_keep_alive_handler()

    def on_message_begin(self) -> None:
        super().on_message_begin()
        if self._submitted:
            self.scope[SUBMITTED] = self._submitted  # type: ignore[literal-required]
            self._release()

    def _may_hold(self, data: bytes) -> bool:
        if self._is_parsing or (self.cycle and not self.cycle.response_complete):
            return False
        end = data.find(END_OF_HEAD, 0, MAX_HEAD_BYTES)
        if end < 0 or not data.startswith(b"POST ") or log.isEnabledFor(logging.DEBUG):
            return False
        self._head = _read_head(data[: end + len(END_OF_HEAD)])
        return self._head.model is not None

    def _end_patience(self) -> None:
        if not self._submitted:  # the app times a body that stalls
            self._hand_over()

    def _hand_over(self) -> None:
        data, self._held = self._held, b""
        if data:
            super().data_received(data)

    def _begin(self, data: bytes) -> None:
        if data is not self._held:
            return None
        app, head, began = self._services, self._head, time.monotonic()
        name, version = head.model or ()
        try:
            if head.admitted_by is not app or app.access.can_change:
                app.access.check(head.path, head.headers)
                app.bodies.check_size(head.body_bytes)
                head.admitted_by = app
            if (entry := app.registry.current(name)) is None:
                return self._hand_over()
            served, length = entry.find(version), head.json_length
            call = decode_request(data[head.size :], length, served.interface, app.settings)
            app.bodies.hold(head.body_bytes)
        except Exception:  # nothing has been done yet, and the app will meet the same fault
            return self._hand_over()
        try:
            future = submit(app, served, call)
        except EngineError as error:
            future = self.loop.create_future()
            future.set_exception(error)
        self._submitted = served, call, future, began
        return future.add_done_callback(self._finish)

    def _release(self) -> None:
        self._services.bodies.release(self._head.body_bytes)
        self._submitted = None

    def _finish(self, future: asyncio.Future[Reply]) -> None:
        has_failed = future.cancelled() or future.exception()
        if not self._submitted:
            return None
        served, call, awaited, began = self._submitted
        if awaited is not future:
            return None
        if has_failed or self.flow.write_paused:
            return self._hand_over()
        reply = future.result()
        if expected_bytes(call, reply) >= SMALL_REPLY_BYTES:
            return self._hand_over()
        try:
            content = encode_response(call, reply, served.interface, self._head.coding)
        except Exception:
            return self._hand_over()
        self._release()
        self._held, id = b"", choose_id(self._head.headers)
        record_latency(served.model, call, began, reply, self._services.settings, id)
        body = b"".join(content.parts)
        self.transport.write(_OK % (_lines(content.headers), id, len(body), body))
        self._has_answered = True
        return None if self.timeout_keep_alive_task else self.on_response_complete()
