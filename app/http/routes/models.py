"""What can be read of one model. Each route also exists under /versions/{version}."""

from typing import Any

from fastapi import APIRouter

from app.http.metrics import statistics
from app.http.routes.dependencies import App, Model, ServedVersion, Version
from app.protocol.schemas import ModelMetadata
from app.repository.entry import Entry
from app.repository.reconcile import completed_config
from app.repository.served import Served

router = APIRouter(tags=["models"])


def describe(model: Entry, served: Served) -> dict[str, Any]:
    header = {"name": served.name, "versions": model.versions, "platform": "onnx_onnxv1"}
    return header | served.interface.tensors()


@router.get("", response_model=ModelMetadata, response_model_exclude_unset=True)
async def metadata(model: Model, served: ServedVersion) -> Any:
    return describe(model, served)


@router.get("/ready")
async def model_ready(served: ServedVersion, app: App) -> dict[str, str | bool]:
    await app.pool.check(served.model)
    return {"name": served.name, "ready": True}


@router.get("/config")
async def config(served: ServedVersion) -> dict[str, Any]:
    """Triton's model configuration, filled in from the model."""
    return completed_config(served.config, served.interface, served.is_batched)


@router.get("/stats")
async def model_statistics(model: Model, version: Version) -> dict[str, list[dict[str, Any]]]:
    """Of every version, unless one is named."""
    versions = [model.find(version)] if version else model.served.values()
    return {"model_stats": list(map(statistics, versions))}
