"""A model's compiled graph and profile, for any shapes, device and options. Nothing is run."""

import asyncio
from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Query
from fastapi.responses import HTMLResponse
from pydantic import Field

from app.http.routes.dependencies import App, ServedVersion
from app.pages.report import render_report
from app.pool import Pool
from app.protocol.schemas import OptionChanges
from app.protocol.shapes import parse_dims, parse_shapes
from app.repository.served import Served
from engine.options import CompileOptions
from engine.profile import Profile
from engine.profile.graph import GraphView
from engine.signature import Shapes
from simulator.chip.target import TARGETS

router = APIRouter(tags=["compiler"])


class WhatIf(OptionChanges):
    shape: list[str] = Field([], description="`NAME:1,128`, once for each dynamic input.")
    dim: list[str] = Field([], description="`NAME:8`, once for each named dimension.")
    target: str | None = Field(None, description=", ".join(TARGETS))
    ipus: int | None = None
    tiles_per_ipu: int | None = None
    sweep: bool = Field(False, description="Add the figures at other batch sizes to a profile.")


@dataclass(frozen=True)
class Inspector:
    pool: Pool
    served: Served
    shapes: Shapes
    device: dict[str, Any]  # only what the query changes
    options: CompileOptions
    sweep: bool

    async def graph(self) -> GraphView:
        return await self.pool.graph(self.served.model, self.shapes, self.device, self.options)

    async def profile(self) -> Profile:
        model = self.served.model
        return await self.pool.profile(model, self.shapes, self.device, self.options, self.sweep)


async def _inspector(
    query: Annotated[WhatIf, Query()], served: ServedVersion, app: App
) -> Inspector:
    device = query.model_dump(include={"target", "ipus", "tiles_per_ipu"}, exclude_none=True)
    options = query.applied_to(served.model.spec.options)
    shapes = served.model.signature.complete(
        parse_shapes(query.shape), parse_dims(query.dim), implies_batch=query.sweep
    )
    return Inspector(app.pool, served, shapes, device, options, query.sweep)


Inspection = Annotated[Inspector, Depends(_inspector)]


@router.get("/graph")
async def graph(inspection: Inspection) -> GraphView:
    """The device program. Its operators and names are diagnostic, and may change."""
    return await inspection.graph()


@router.get("/profile")
async def profile(inspection: Inspection) -> Profile:
    """Estimates of cycles and memory on the IPU, whether or not the model fits."""
    return await inspection.profile()


@router.get("/report", responses={200: {"content": {"text/html": {}}}})
async def report(inspection: Inspection) -> HTMLResponse:
    """The profile as a web page."""
    served, figures = inspection.served, await inspection.profile()
    return HTMLResponse(
        await asyncio.to_thread(render_report, figures, served.name, served.version)
    )
