"""What went wrong, as a page for a person whose browser asked."""

from http.client import responses

from app.pages.render import asset, by_hash, content_policy, templates

STYLE = asset("base.css", "report.css")


def render_fault(status: int, message: str, *, of_report: bool) -> str:
    return templates.get_template("fault.html").render(
        policy=content_policy(style=by_hash(STYLE)),
        style=STYLE,
        status=f"{status} {responses.get(status, '')}",
        message=message,
        of_report=of_report,
    )
