"""Inference: decode, submit, encode. `app.http.direct` takes the same steps without ASGI."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import NamedTuple

from fastapi import APIRouter, Request, Response

from app.http.access import Headers
from app.http.latency import record_latency
from app.http.routes.dependencies import Services, services
from app.pool import Reply
from app.protocol import schemas
from app.protocol.compression import MAX_COMPRESSED_REPLY, compress, preferred_coding
from app.protocol.interface import Interface
from app.protocol.request import LENGTH_KEY, InferenceRequest, decode_request
from app.protocol.response import encode_response
from app.repository.served import Served
from engine.errors import Refusal

router = APIRouter(tags=["inference"])

THREAD_BYTES = 1 << 20  # from here on, coding leaves the event loop
SUBMITTED = "ipuserve.submitted"  # the scope's key for a request that its connection began


class Submitted(NamedTuple):
    served: Served
    call: InferenceRequest
    future: asyncio.Future[Reply]
    began: float


@router.post(
    "/infer",
    response_model=schemas.InferenceResponse,
    openapi_extra=schemas.json_body(schemas.InferenceRequest),
)
async def infer(request: Request) -> Response:
    """JSON, or JSON followed by binary tensors with `Inference-Header-Content-Length`."""
    app, path = services(request), request.path_params

    async def find() -> Served:
        version = path.get("version")
        return (await app.registry.entry(path["name"], version)).find(version)

    return await answer(request, app, find)


async def answer(
    request: Request, app: Services, find: Callable[[], Awaitable[Served]]
) -> Response:
    with app.bodies.open(request) as body:
        data = await body.read()
        if SUBMITTED in request.scope:
            served, call, future, began = request.scope[SUBMITTED]
        else:
            served, call = await _decode(data, body.headers.get(LENGTH_KEY), app, find)
            future, began = submit(app, served, call), body.arrived
        reply = await body.unless_disconnected(future)
    coded = partial(encode, call, reply, served.interface, body.headers)
    content, headers = coded() if is_small(reply) else await asyncio.to_thread(coded)
    record_latency(served.model, call, began, reply.times, app.settings)
    response = Response(content)
    response.raw_headers += headers
    return response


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


def submit(app: Services, served: Served, call: InferenceRequest) -> asyncio.Future[Reply]:
    _, outputs, priority, timeout_seconds = call.outline
    return app.pool.submit(served.model, call.inputs, list(outputs), priority, timeout_seconds)


def is_small(reply: Reply) -> bool:
    return sum([array.nbytes for array in reply.outputs.values()]) < THREAD_BYTES


def encode(
    call: InferenceRequest, reply: Reply, model: Interface, asked: Headers
) -> tuple[bytes, list[tuple[bytes, bytes]]]:
    """The body of the answer, and the headers that describe it."""
    body, json_bytes = encode_response(call, reply, model)
    if json_bytes is None:
        headers = [(b"content-type", b"application/json")]
    else:
        headers = [(b"content-type", b"application/octet-stream"), (LENGTH_KEY, b"%d" % json_bytes)]
    accepted = asked.get(b"accept-encoding")
    if accepted and len(body) <= MAX_COMPRESSED_REPLY and (coding := preferred_coding(accepted)):
        return compress(body, coding), [*headers, (b"content-encoding", coding.encode())]
    return body, headers
