"""Listing, uploading and deleting models, and Triton's index, load and unload."""

from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response

from app.http.routes.dependencies import ADMIN, App, Name, Version
from app.http.routes.models import describe
from app.protocol import schemas
from app.repository.names import check_model_name
from app.repository.records import VersionRecord
from app.repository.registry import Entry
from app.repository.uploads import receive_upload
from engine.errors import Refusal
from engine.options import CompileOptions

router = APIRouter(tags=["repository"])
model_router = APIRouter(tags=["repository"])

_FILE = {"type": "string", "format": "binary"}
_FILES = {"type": "object", "properties": {"file": {"type": "array", "items": _FILE}}}
_UPLOAD = {"application/octet-stream": {"schema": _FILE}, "multipart/form-data": {"schema": _FILES}}


def _state(entry: Entry) -> schemas.ModelState:
    details = [
        schemas.VersionState(version=version, state="UNAVAILABLE", reason=reason)
        for version, reason in entry.reasons.items()
    ] + [
        schemas.VersionState(
            version=version,
            state="READY",
            reason="",
            batched=served.is_batched,
            batching=served.model.batching,
        )
        for version, served in entry.served.items()
    ]
    return schemas.ModelState(
        name=entry.name,
        versions=list(entry.served),
        state="READY" if entry.served else "UNAVAILABLE",
        reason="" if entry.served else entry.reason,
        details=sorted(details, key=lambda detail: int(detail.version)),
    )


@router.get("/v2/models")
async def list_models(app: App) -> schemas.Models:
    return schemas.Models(models=list(map(_state, await app.registry.entries())))


@router.put(
    "/v2/models/{name}",
    status_code=201,
    dependencies=ADMIN,
    response_model=schemas.Uploaded,
    response_model_exclude_unset=True,
    responses={200: {"model": schemas.Uploaded, "description": "The latest version is the same."}},
    openapi_extra={"requestBody": {"required": True, "content": _UPLOAD}},
)
async def upload(
    name: Name,
    options: Annotated[schemas.UploadOptions, Query()],
    request: Request,
    response: Response,
    app: App,
) -> Any:
    """Store and load the next version: the `.onnx` file, or multipart with its other files."""
    check_model_name(name)
    defaults = CompileOptions(enforce_memory=app.settings.enforce_memory)
    with app.store.staging() as staged:
        chunks = app.bodies.open(request, "max_upload_bytes").stream()
        content_type = request.headers.get("content-type", "")
        file = await receive_upload(chunks, content_type, staged, app.settings)
        record = VersionRecord(file=file, options=options.applied_to(defaults), text=options.text)
        served, is_new = await app.registry.upload(name, staged, record)
    response.status_code = 201 if is_new else 200
    return describe(await app.registry.entry(name), served) | {"version": served.version}


@model_router.delete("", dependencies=ADMIN)
async def delete(name: Name, version: Version, app: App) -> schemas.Deleted:
    """Unload and remove one version, or all. Their numbers are not used again."""
    return schemas.Deleted(name=name, versions=await app.registry.delete(name, version))


@router.post(
    "/v2/repository/index", openapi_extra=schemas.json_body(schemas.IndexRequest, required=False)
)
async def index(request: Request, app: App) -> list[schemas.IndexEntry]:
    asked = await app.bodies.parse(request, schemas.IndexRequest)
    return [
        schemas.IndexEntry(name=model.name, version=row.version, state=row.state, reason=row.reason)
        for model in map(_state, await app.registry.entries())
        for row in model.details
        or [schemas.VersionState(version="", state=model.state, reason=model.reason)]
        if row.state == "READY" or not asked.ready
    ]


@router.post(
    "/v2/repository/models/{name}/load",
    dependencies=ADMIN,
    response_class=Response,
    openapi_extra=schemas.json_body(schemas.LoadRequest, required=False),
)
async def load(name: Name, request: Request, app: App) -> None:
    """Load or reload from the repository. A config or files given here are not stored."""
    parameters = (await app.bodies.parse(request, schemas.LoadRequest, "max_load_bytes")).parameters
    config = parameters.pop("config", None)
    if unknown := [key for key in parameters if not key.startswith("file:")]:
        raise Refusal(f"unknown parameters {unknown}; load takes 'config' and 'file:<path>'")
    files = {key.removeprefix("file:"): text for key, text in parameters.items()}
    await app.registry.load(name, config, files)


@router.post("/v2/repository/models/{name}/unload", dependencies=ADMIN, response_class=Response)
async def unload(name: Name, app: App) -> None:
    """Stop serving the model, once accepted requests have finished. Its files stay."""
    await app.registry.unload(name)
