"""Models for the tests of the pages and of `ipuserve profile`."""

from onnx import compose

from tests.support.models import normal, parse

# Markup for a page, a terminal, a template and a shell, and a control character.
AWKWARD = '</title><img src=x>[/bold]{{ 7*7 }} it\'s "$(echo)"\x1b[31m:é'


def two_layers():
    return parse(
        """(float[N, 64] x) => (float[N, 8] y) {
            wide = MatMul(x, up)
            active = Relu(wide)
            y = MatMul(active, down)
        }""",
        up=normal(64, 256),
        down=normal(256, 8),
    )


def awkwardly_named():
    """Every node and tensor begins with `AWKWARD`."""
    return compose.add_prefix(two_layers(), AWKWARD)
