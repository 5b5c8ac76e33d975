"""Makes a template and its assets into one document that can load nothing else."""

import base64
import hashlib
from functools import cache
from importlib.resources import files

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from app.pages import units

templates = Environment(
    loader=PackageLoader("app.pages"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
templates.filters.update(
    bytes=units.BYTES,
    seconds=units.SECONDS,
    figure=units.figure,
    share=units.share,
    counted=units.counted,
    number="{:,}".format,
)


@cache
def asset(*names: str) -> Markup:
    """Style sheets or scripts of our own, joined, to be placed inline as they are."""
    folder = files("app.pages") / "assets"
    return Markup("\n".join((folder / name).read_text("utf-8") for name in names))


def scriptless_page(template: str, style: str, **values: object) -> str:
    policy = content_policy(style=by_hash(style))
    return templates.get_template(template).render(policy=policy, style=style, **values)


def content_policy(**sources: str) -> str:
    """A Content-Security-Policy that allows nothing but the given kinds of source."""
    directives = ["default-src 'none'", "base-uri 'none'", "form-action 'none'", "img-src data:"]
    return "; ".join(directives + [f"{kind}-src {allowed}" for kind, allowed in sources.items()])


def by_hash(*assets: str) -> str:
    """How a policy names inline assets."""
    digests = (hashlib.sha256(text.encode()).digest() for text in assets)
    return " ".join(f"'sha256-{base64.b64encode(digest).decode()}'" for digest in digests)
