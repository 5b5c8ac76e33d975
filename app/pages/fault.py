"""What went wrong, as a page for a person whose browser asked."""

from http.client import responses

from app.pages.render import scriptless_page
from app.pages.report import STYLE


def render_fault(status: int, message: str, *, of_report: bool) -> str:
    return scriptless_page(
        "fault.html",
        STYLE,
        status=f"{status} {responses.get(status, '')}",
        message=message,
        of_report=of_report,
        is_mistyped=status == 404 or (of_report and status == 400),
    )
