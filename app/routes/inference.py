"""Inference. The gate calls `infer` directly, and its route is what /docs shows."""

import asyncio
import re
from collections.abc import Awaitable, Callable

from fastapi import APIRouter, Request, Response

from app.gate import Shortcuts
from app.protocol import schemas
from app.protocol.compression import MAX_COMPRESSED_REPLY, compress, preferred_coding
from app.protocol.interface import Interface
from app.protocol.request import LENGTH_HEADER, InferenceRequest, decode_request
from app.protocol.response import encode_response
from app.repository.served import Served
from app.routes.dependencies import Services, services
from engine.errors import Refusal
from engine.pool import Reply

router = APIRouter(tags=["inference"])

THREAD_BYTES = 1 << 20  # from here on, coding leaves the event loop
_LENGTH_KEY = LENGTH_HEADER.lower().encode()


@router.post(
    "/infer",
    response_model=schemas.InferenceResponse,
    openapi_extra=schemas.json_body(schemas.InferenceRequest),
)
async def infer(request: Request) -> Response:
    """JSON, or JSON followed by binary tensors with `Inference-Header-Content-Length`."""
    app, path = services(request), request.path_params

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
        reply = await body.unless_disconnected(future)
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
