"""The answer to a fault: a page for a browser, and JSON for everyone else."""

from starlette.datastructures import Headers
from starlette.responses import HTMLResponse, Response
from starlette.types import Scope

from app.errors import error_response, explain_fault
from app.pages.fault import render_fault


def fault_response(error: Exception, scope: Scope, path: str) -> Response:
    accepted, of_report = Headers(scope=scope).get("accept", ""), path.endswith("/report")
    # Some HTTP libraries, such as Java's, ask for text/html too. Only browsers ask for XHTML.
    page_type = "text/html" if of_report else "application/xhtml+xml"
    if scope["method"] != "GET" or page_type not in accepted:
        return error_response(error, path)
    status, message, headers = explain_fault(error)
    return HTMLResponse(render_fault(status, message, of_report=of_report), status, headers)
