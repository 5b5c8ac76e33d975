"""Writes docs/operators.md from the registry: python -m tests.support.operators_page"""

from collections import defaultdict
from pathlib import Path
from textwrap import fill

from onnx import defs

import engine.frontend.ops  # noqa: F401  (registers the lowerings)
from engine.frontend.functions import body_version
from engine.frontend.registry import LOWERINGS

PAGE = Path(__file__).parents[2] / "docs" / "operators.md"
MARKER = "<!-- The rest is written by `python -m tests.support.operators_page`. -->"
LOWERED, BY_BODY, REFUSED = "Lowered directly", "Traced through ONNX's definition", "Refused"


def operators_by_domain():
    known = {(schema.domain, schema.name) for schema in defs.get_all_schemas()}
    domains = defaultdict(lambda: {LOWERED: [], BY_BODY: [], REFUSED: []})
    for domain, name in sorted(known | LOWERINGS.keys()):
        if (domain, name) in LOWERINGS:
            support = LOWERED
        else:
            support = BY_BODY if body_version(domain, name, defs.onnx_opset_version()) else REFUSED
        domains[domain or "ai.onnx"][support].append(name)
    return domains


def current_page():
    """The page's prose as it stands, followed by today's lists."""
    parts = [PAGE.read_text().partition(MARKER)[0] + MARKER]
    for domain, groups in operators_by_domain().items():
        parts.append(f"## {domain}")
        parts += [
            fill(f"**{support}** ({len(names)}): {', '.join(names)}.", 100)
            for support, names in groups.items()
            if names
        ]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(current_page())
