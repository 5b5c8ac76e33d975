"""A model's profile as a web page."""

import asyncio

from fastapi import APIRouter
from fastapi.responses import HTMLResponse

from app.pages.report import render_report
from app.routes.inspection import Inspection

router = APIRouter(tags=["compiler"])


@router.get("/report", responses={200: {"content": {"text/html": {}}}})
async def report(inspection: Inspection) -> HTMLResponse:
    """The profile as one self-contained page."""
    profile, served = await inspection.profile(), inspection.served
    page = await asyncio.to_thread(render_report, profile, served.name, served.version)
    return HTMLResponse(page)
