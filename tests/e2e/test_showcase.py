"""Add-Mul-Add and the image example, through a real server."""

import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from tests.support.add_mul_add import CASES
from tests.support.models import oracle
from tests.support.networks import cnn
from tests.support.server import ROOT, Server


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("models")) as server:
        yield server


@pytest.mark.parametrize("case", CASES, ids=str)
def test_add_mul_add_is_one_node_and_exact(server, case):
    server.put("fused", case.model)
    graph = server.get("/v2/models/fused/graph")
    sizes = [len(graph[part]) for part in ("inputs", "constants", "nodes", "outputs")]
    assert sizes == [2, 2, 1, len(case.outputs)]
    np.testing.assert_equal(server.infer("fused", case.inputs), case.expected)


def test_the_image_example_prints_the_best_classes(server, tmp_path):
    server.put("resnet50", cnn())
    Image.new("RGB", (300, 240), "white").save(tmp_path / "white.png")
    script = ROOT / "examples/clients/classify_image.py"
    command = [sys.executable, script, "--server", server.address, tmp_path / "white.png"]
    lines = subprocess.check_output(command, text=True).splitlines()

    white = (1 - np.float32([0.485, 0.456, 0.406])) / np.float32([0.229, 0.224, 0.225])
    [scores] = oracle(cnn(), {"x": np.tile(white[:, None, None], (1, 1, 224, 224))})["y"]
    assert [int(line.split(":")[1]) for line in lines[:5]] == list(np.argsort(-scores)[:5])
