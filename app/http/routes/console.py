"""The console. The page holds no data, so it needs no key: its script calls the API for that."""

from functools import cache
from typing import get_args

from fastapi import APIRouter
from fastapi.responses import HTMLResponse

from app.pages import report
from app.pages.render import asset, by_hash, content_policy, templates
from engine.options import Partials, Precision, Recompute
from simulator.chip.target import TARGETS

SCRIPTS = ("server", "elements", "curl", "version", "upload", "console")
STYLE = asset("base.css", "console/console.css")
SCRIPT = asset(*(f"console/{name}.js" for name in SCRIPTS))
# A report that the console shows is under the console's policy as well as its own.
POLICY = content_policy(
    style=by_hash(STYLE, report.STYLE), script=by_hash(SCRIPT), connect="'self'"
)
CHOICES = {
    "target": tuple(TARGETS),
    "precision": get_args(Precision),
    "partials": get_args(Partials),
    "recompute": get_args(Recompute),
    "optimize": ("true", "false"),
    "enforce_memory": ("true", "false"),
}

router = APIRouter()


@router.get("/", include_in_schema=False)
async def console() -> HTMLResponse:
    # Only a header can stop other sites from framing a page.
    headers = {"Content-Security-Policy": f"{POLICY}; frame-ancestors 'none'"}
    return HTMLResponse(_page(), headers=headers)


@cache
def _page() -> str:
    template = templates.get_template("console.html")
    return template.render(policy=POLICY, style=STYLE, script=SCRIPT, choices=CHOICES)
