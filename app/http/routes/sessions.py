"""Sessions: a model run in steps of several batches, returning any of its tensors."""

from typing import Any

from fastapi import APIRouter, Request, Response

from app.errors import Conflict
from app.http.routes.dependencies import App
from app.http.routes.inference import answer
from app.protocol import schemas
from app.repository.records import SessionRecord
from app.repository.served import Served
from app.repository.sessions import Session

router = APIRouter(prefix="/v2/sessions", tags=["sessions"])


def _describe(session: Session) -> dict[str, Any]:
    interface = session.served.interface
    anchors = session.record.anchors or dict.fromkeys(interface.outputs, "All")
    return {"id": session.id, **dict(session.record), "anchors": anchors, **interface.tensors()}


@router.post(
    "",
    status_code=201,
    response_model=schemas.Session,
    response_model_exclude_unset=True,
    openapi_extra=schemas.json_body(schemas.SessionRequest),
)
async def create_session(request: Request, app: App) -> Any:
    """The session keeps its version, and lasts until it is deleted."""
    asked = await app.bodies.parse(request, schemas.SessionRequest)
    model = await app.registry.entry(asked.model, asked.version)
    served = model.find(asked.version)
    if model.files:
        raise Conflict(f"model {model.name!r} came in a load request and is not stored; PUT it")
    record = SessionRecord(
        model=served.name,
        version=served.version,
        batches_per_step=asked.batches_per_step,
        anchors=asked.anchors,
        options=asked.options.applied_to(served.model.spec.options),
    )
    return _describe(await app.sessions.create(record))


@router.get("/{id}", response_model=schemas.Session, response_model_exclude_unset=True)
async def session(id: str, app: App) -> Any:
    return _describe(await app.sessions.find(id))


@router.delete("/{id}")
async def delete_session(id: str, app: App) -> dict[str, str]:
    await app.sessions.delete(id)
    return {"id": id}


@router.post(
    "/{id}/run",
    response_model=schemas.InferenceResponse,
    openapi_extra=schemas.json_body(schemas.InferenceRequest),
)
async def run_session(id: str, request: Request, app: App) -> Response:
    """One step. Above 1, `batches_per_step` is the first axis of every input."""

    async def find() -> Served:
        return (await app.sessions.find(id)).served

    return await answer(request, app, find)
