"""A model's graph, profile and advice, for any shapes, device and options. Nothing is run."""

import asyncio
from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Query
from fastapi.responses import HTMLResponse
from pydantic import BaseModel, ConfigDict, Field

from app.http.routes.dependencies import App, ServedVersion
from app.pages.report import render_report
from app.pool import Pool
from app.protocol.schemas import OptionChanges
from app.protocol.shapes import parse_dims, parse_shapes
from app.repository.served import Served
from engine.options import CompileOptions
from engine.profile import Advice, Bounds, Profile
from engine.profile.advice import USUAL_IPUS
from engine.profile.graph import GraphView
from engine.signature import Shapes
from simulator.chip.target import TARGETS

router = APIRouter(tags=["compiler"])


class Subject(BaseModel):
    """The sizes of the inputs, and the chip."""

    model_config = ConfigDict(extra="forbid")

    shape: list[str] = Field([], description="`NAME:1,128`, once for each dynamic input.")
    dim: list[str] = Field([], description="`NAME:8`, once for each named dimension.")
    target: str | None = Field(None, description=", ".join(TARGETS))
    tiles_per_ipu: int | None = None

    @property
    def device(self) -> dict[str, Any]:
        """Only what the query changes."""
        return self.model_dump(include={"target", "ipus", "tiles_per_ipu"}, exclude_none=True)

    def shapes(self, served: Served, *, implies_batch: bool) -> Shapes:
        given, dims = parse_shapes(self.shape), parse_dims(self.dim)
        return served.model.signature.complete(given, dims, implies_batch=implies_batch)


class AdviceQuery(Subject):
    max_ipus: int | None = Field(None, description=f"Default: {USUAL_IPUS}, or as many as needed.")
    max_latency: float | None = Field(None, description="Seconds of one run on the chip.")


class WhatIf(Subject, OptionChanges):
    ipus: int | None = None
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
    options = query.applied_to(served.model.spec.options)
    shapes = query.shapes(served, implies_batch=query.sweep)
    return Inspector(app.pool, served, shapes, query.device, options, query.sweep)


Inspection = Annotated[Inspector, Depends(_inspector)]


@router.get("/graph")
async def graph(inspection: Inspection) -> GraphView:
    """The device program. Its operators and names are diagnostic, and may change."""
    return await inspection.graph()


@router.get("/profile")
async def profile(inspection: Inspection) -> Profile:
    """Estimates of cycles and memory on the IPU, whether or not the model fits."""
    return await inspection.profile()


@router.get("/advice")
async def advice(query: Annotated[AdviceQuery, Query()], served: ServedVersion, app: App) -> Advice:
    """The few choices of IPUs, precision, memory proportion and batch that are worth having."""
    bounds = Bounds(max_ipus=query.max_ipus, max_latency=query.max_latency)
    shapes = query.shapes(served, implies_batch=True)
    return await app.pool.advise(served.model, shapes, query.device, bounds)


@router.get("/report", responses={200: {"content": {"text/html": {}}}})
async def report(inspection: Inspection) -> HTMLResponse:
    """The profile as a web page."""
    served, figures = inspection.served, await inspection.profile()
    return HTMLResponse(
        await asyncio.to_thread(render_report, figures, served.name, served.version)
    )
