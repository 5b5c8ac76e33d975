"""A model's graph, profile and advice, for any shapes, device and options. Nothing is run."""

import asyncio
from dataclasses import dataclass, replace
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Query
from fastapi.responses import HTMLResponse
from pydantic import Field

from app.http.routes.dependencies import App, ServedVersion
from app.pages.report import render_report
from app.pool import Pool
from app.protocol.what_if import Configuration, Subject, parse_versus
from app.repository.served import Served
from engine.options import CompileOptions
from engine.profile import Advice, Bounds, Profile, Review
from engine.profile.advice import USUAL_IPUS
from engine.profile.graph import GraphView
from engine.signature import Shapes

router = APIRouter(tags=["compiler"])


class AdviceQuery(Subject):
    max_ipus: int | None = Field(None, description=f"Default: {USUAL_IPUS}, or as many as needed.")
    max_latency: float | None = Field(None, description="Seconds of one run on the chip.")


class WhatIf(Configuration):
    sweep: bool = Field(False, description="Add the figures at other batch sizes to a profile.")


class ReportQuery(WhatIf):
    versus: list[str] = Field(
        [], description="`precision:fp16`, once for each field in which a second one differs."
    )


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

    async def review(self) -> Review:
        model = self.served.model
        return await self.pool.review(model, self.shapes, self.device, self.options, self.sweep)

    def changed(self, changes: Configuration) -> "Inspector":
        return replace(
            self,
            shapes=changes.reshaped(self.served.model.signature, self.shapes),
            device=self.device | changes.device,
            options=changes.applied_to(self.options),
        )


async def _inspector(
    query: Annotated[WhatIf, Query()], served: ServedVersion, app: App
) -> Inspector:
    options = query.applied_to(served.model.spec.options)
    shapes = query.shapes(served.model.signature, implies_batch=query.sweep)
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
    shapes = query.shapes(served.model.signature, implies_batch=True)
    return await app.pool.advise(served.model, shapes, query.device, bounds)


@router.get("/report", responses={200: {"content": {"text/html": {}}}})
async def report(
    query: Annotated[ReportQuery, Query()], served: ServedVersion, app: App
) -> HTMLResponse:
    """The profile and its advice as a web page, or two of them side by side."""
    inspectors = [first := await _inspector(query, served, app)]
    if query.versus:
        inspectors.append(first.changed(parse_versus(query.versus)))
    reviews = [await inspector.review() for inspector in inspectors]
    return HTMLResponse(
        await asyncio.to_thread(render_report, reviews, served.name, served.version)
    )
