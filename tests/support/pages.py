"""Models for the tests of the pages and of `ipuserve profile`."""

import re
from xml.etree import ElementTree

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


def forest():
    """One tree, which an IPU leaves to its host."""
    return parse(
        """(float[N, 1] x) => (float[N, 1] y) { y = ai.onnx.ml.TreeEnsembleRegressor<
            n_targets = 1, nodes_treeids = [0, 0, 0], nodes_nodeids = [0, 1, 2],
            nodes_featureids = [0, 0, 0], nodes_modes = ["BRANCH_LEQ", "LEAF", "LEAF"],
            nodes_values = [0.5, 0.0, 0.0], nodes_truenodeids = [1, 0, 0],
            nodes_falsenodeids = [2, 0, 0], target_treeids = [0, 0], target_nodeids = [1, 2],
            target_ids = [0, 0], target_weights = [1.0, 2.0]>(x) }""",
        domains={"ai.onnx.ml": 3},
    )


def cut_short():
    """Its profile stops at a shape that depends on data."""
    return parse("(float[N] x) => (int64[1, ?] y) { a = Relu(x) b = NonZero(a) y = Neg(b) }")


def section(page, name):
    """Sections are well-formed XML, so unescaped text fails here."""
    markup = re.search(f'<section id="{name}".*?</section>', page, re.DOTALL)[0]
    return ElementTree.fromstring(markup.replace("\x1b", ""))


def text(element):
    return " ".join("".join(element.itertext()).split())
