"""Sends a reply. A large one counts against --max-buffered-bytes until its client has taken it."""

import asyncio

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from app.http.bodies import Bodies
from app.protocol.content import SMALL_REPLY_BYTES, Content, check_reply_size

SLICE_BYTES = 512 << 10


def respond(content: Content, bodies: Bodies) -> Response:
    if content.size >= SMALL_REPLY_BYTES:
        return _LargeResponse(content, bodies)
    response = Response(b"".join(content.parts))
    response.raw_headers += content.headers
    return response


class _LargeResponse(Response):
    def __init__(self, content: Content, bodies: Bodies) -> None:
        check_reply_size(content.size, bodies.settings)
        self.background = None
        self._content, self._bodies = content, bodies

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        size = self._content.size
        headers = [*self._content.headers, (b"content-length", b"%d" % size)]
        self._bodies.hold(size)
        try:
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            for part in self._content.parts:
                for at in range(0, len(part), SLICE_BYTES):
                    piece = bytes(part[at : at + SLICE_BYTES])
                    await send({"type": "http.response.body", "body": piece, "more_body": True})
                    await asyncio.sleep(0)  # a fast reader never makes `send` wait
            await send({"type": "http.response.body"})
        finally:
            self._bodies.release(size)
