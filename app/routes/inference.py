"""Inference. The gate calls `infer` directly, and its route is what /docs shows."""

import asyncio
import re
from collections.abc import Awaitable, Callable

from fastapi import APIRouter, Request, Response
from starlette.types import Message

from app.errors import Disconnected
from app.gate import Shortcuts
from app.protocol import schemas
from app.protocol.compression import MAX_COMPRESSED_REPLY, compress, preferred_coding
from app.protocol.interface import Interface
from app.protocol.request import LENGTH_HEADER, InferenceRequest, decode_request
from app.protocol.response import encode_response
from app.repository.served import Served
from app.routes.dependencies import Services
from engine.errors import Refusal
from engine.pool import Reply

router = APIRouter(tags=["inference"])

THREAD_BYTES = 1 << 20  # from here on, coding leaves the event loop
PATIENCE_SECONDS = 0.02  # most replies come sooner than it is worth watching the connection
_LENGTH_KEY = LENGTH_HEADER.lower().encode()


@router.post(
    "/infer",
    response_model=schemas.InferenceResponse,
    openapi_extra=schemas.json_body(schemas.InferenceRequest),
)
async def infer(request: Request) -> Response:
    """JSON, or JSON followed by binary tensors with `Inference-Header-Content-Length`."""
    app: Services = request.app.state.services
    path = request.path_params

    async def find() -> Served:
        return (await app.registry.entry(path["name"])).find(path.get("version"))

    return await answer(request, app, find)


async def answer(
    request: Request, app: Services, find: Callable[[], Awaitable[Served]]
) -> Response:
    with app.bodies.open(request) as body:
        data, length = await body.read(), body.headers.get(_LENGTH_KEY)
        served, call = await _decode(data, length, app, find)
        future = app.pool.submit(
            served.model, call.inputs, list(call.outputs), call.priority, call.timeout_seconds
        )
        reply = await _unless_disconnected(future, request)
    accepted = body.headers.get(b"accept-encoding")
    coding = preferred_coding(accepted) if accepted else None
    if sum(array.nbytes for array in reply.outputs.values()) < THREAD_BYTES:
        return _encode(call, reply, served.interface, coding)
    return await asyncio.to_thread(_encode, call, reply, served.interface, coding)


async def _decode(
    data: bytes, length: bytes | None, app: Services, find: Callable[[], Awaitable[Served]]
) -> tuple[Served, InferenceRequest]:
    """The version is current when this returns, even if another took over while it decoded."""
    served = await find()
    try:
        if len(data) < THREAD_BYTES:
            return served, decode_request(data, length, served.interface, app.settings)
        call = await asyncio.to_thread(decode_request, data, length, served.interface, app.settings)
    except Refusal:
        served.model.stats.add_failure("OTHER")
        raise
    return (served, call) if await find() is served else await _decode(data, length, app, find)


async def _unless_disconnected(future: asyncio.Future[Reply], request: Request) -> Reply:
    """Drop the work if the client leaves. After the body, that is all that it can do."""
    watcher: asyncio.Future[Message] | None = None

    def watch() -> None:
        nonlocal watcher
        watcher = asyncio.ensure_future(request.receive())
        watcher.add_done_callback(lambda _: future.cancel())

    timer = future.get_loop().call_later(PATIENCE_SECONDS, watch)
    try:
        return await future
    except asyncio.CancelledError:
        if watcher and watcher.done():
            raise Disconnected("the client left before its answer") from None
        raise
    finally:
        timer.cancel()
        if watcher:
            watcher.cancel()


def _encode(call: InferenceRequest, reply: Reply, model: Interface, coding: str | None) -> Response:
    body, json_bytes = encode_response(call, reply, model)
    headers = {} if json_bytes is None else {LENGTH_HEADER: str(json_bytes)}
    if coding and len(body) <= MAX_COMPRESSED_REPLY:
        body, headers["Content-Encoding"] = compress(body, coding), coding
    kind = "application/json" if json_bytes is None else "application/octet-stream"
    return Response(body, headers=headers or None, media_type=kind)


SHORTCUTS: Shortcuts = {
    re.compile(r"/v2/models/(?P<name>[^/]+)(?:/versions/(?P<version>[^/]+))?/infer"): infer
}
