"""Reads request bodies within their limits, which hold while streaming and after decompression."""

import asyncio
import zlib
from collections.abc import AsyncIterator, Iterator
from typing import Self, TypeVar

from pydantic import BaseModel, ValidationError
from starlette.requests import Request

from app.errors import Disconnected, Stalled, TooLarge, UnknownEncoding, as_refusal
from app.protocol.compression import WINDOW_BITS
from app.protocol.documents import parse_object
from app.settings import MIB, Settings
from engine.errors import Overloaded, Refusal

Schema = TypeVar("Schema", bound=BaseModel)


class Bodies:
    """One for the server, as it counts the bytes that all requests hold together."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.buffered_bytes = 0

    def open(self, request: Request, setting: str = "max_request_bytes") -> "Body":
        return Body(self, request, setting)

    async def parse(
        self, request: Request, schema: type[Schema], setting: str = "max_request_bytes"
    ) -> Schema:
        """A JSON body, whatever its Content-Type. No body is an empty object."""
        with self.open(request, setting) as body:
            document = parse_object(await body.read() or b"{}", self.settings)
        try:
            return schema.model_validate(document)
        except ValidationError as error:
            raise as_refusal(error) from error


class Body:
    """What `read` returns counts against --max-buffered-bytes until the `with` block ends."""

    def __init__(self, bodies: Bodies, request: Request, setting: str) -> None:
        self.headers: dict[bytes, bytes] = dict(request.scope["headers"])
        self._bodies, self._receive, self._setting = bodies, request.receive, setting
        self._limit: int = getattr(bodies.settings, setting)
        self._held_bytes = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._bodies.buffered_bytes -= self._held_bytes

    async def read(self) -> bytes:
        bodies, chunks = self._bodies, []
        async for chunk in self.stream():
            chunks.append(chunk)
            self._held_bytes += len(chunk)
            bodies.buffered_bytes += len(chunk)
            if bodies.buffered_bytes > bodies.settings.max_buffered_bytes:
                subject = "the size of the requests in progress"
                raise Overloaded(bodies.settings.over_limit("max_buffered_bytes", subject))
        return b"".join(chunks)

    async def stream(self) -> AsyncIterator[bytes]:
        self._check(int(self.headers.get(b"content-length", 0)))
        encoding = self.headers.get(b"content-encoding", b"").strip().lower()
        inflater = None if encoding in (b"", b"identity") else _Inflater(encoding.decode("latin-1"))
        timeout = self._bodies.settings.read_timeout
        received = inflated = 0
        while True:
            try:
                async with asyncio.timeout(timeout):
                    message = await self._receive()
            except TimeoutError:
                raise Stalled(f"the body stalled for {timeout:g} s (--read-timeout)") from None
            if message["type"] == "http.disconnect":
                raise Disconnected("the client left before it had sent the body")
            chunk = message.get("body", b"")
            self._check(received := received + len(chunk))
            if inflater is None:
                yield chunk
            else:
                for piece in inflater.feed(chunk):
                    self._check(inflated := inflated + len(piece))
                    yield piece
                    await asyncio.sleep(0)  # one chunk can inflate a thousand times over
            if not message.get("more_body"):
                break
        if inflater:
            inflater.finish()

    def _check(self, size: int) -> None:
        if size > self._limit:
            subject = f"the body, of {size:,} bytes or more,"
            raise TooLarge(self._bodies.settings.over_limit(self._setting, subject))


class _Inflater:
    def __init__(self, encoding: str) -> None:
        if encoding not in WINDOW_BITS:
            raise UnknownEncoding(
                f"Content-Encoding is {encoding!r}, but must be one of gzip, deflate or identity"
            )
        self._encoding = encoding
        self._stream = zlib.decompressobj(WINDOW_BITS[encoding])

    def feed(self, chunk: bytes) -> Iterator[bytes]:
        try:
            while piece := self._stream.decompress(chunk, MIB):
                yield piece
                chunk = self._stream.unconsumed_tail
        except zlib.error as error:
            raise Refusal(f"the body is not valid {self._encoding}: {error}") from error
        if self._stream.unused_data:
            raise Refusal(f"the body goes on after the end of its {self._encoding} stream")

    def finish(self) -> None:
        if not self._stream.eof:
            raise Refusal(f"the body's {self._encoding} stream is cut short")
