"""A bug of ours is a 500 that is logged and counted. This server's operators are given some."""

import os

import numpy as np
import pytest

from tests.support.models import parse
from tests.support.server import ROOT, Server, refused

# Python imports this file when the server and its workers start.
SITECUSTOMIZE = """
import engine
from engine.frontend.registry import operator
from engine.frontend.tensor import Tensor

@operator("Faulty", domain="test")
def faulty(x: Tensor, *, width: int) -> Tensor:
    return {}["secret internals"] if x.shape[1] == width else -x
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    (site / "sitecustomize.py").write_text(SITECUSTOMIZE)
    environment = {"PYTHONPATH": os.pathsep.join([str(ROOT), str(site)])}
    with Server(tmp_path_factory.mktemp("models"), env=environment) as server:
        yield server


def faulty(shape, width):
    text = f"(float{shape} x) => (float{shape} y) {{ y = test.Faulty<width = {width}>(x) }}"
    return parse(text, domains={"test": 1})


def count(server):
    lines = server.http.get("/metrics").text.splitlines()
    [line] = [line for line in lines if line.startswith("ipuserve_internal_errors_total")]
    return float(line.split()[-1])


def check_is_ours(server, send):
    before, response = count(server), send()
    assert "secret" not in refused(response, 500) and "KeyError" not in response.text
    id = response.headers["x-request-id"]
    [event] = [e for e in server.events if e.get("request_id") == id and "traceback" in e]
    assert "KeyError: 'secret internals'" in event["traceback"]
    assert count(server) == before + 1


def test_a_bug_met_by_a_request_fails_only_that_request(server):
    server.put("open", faulty("[N, M]", 5))
    check_is_ours(server, lambda: server.post("open", {"x": np.ones((1, 5), np.float32)}))
    assert server.infer("open", {"x": np.ones((1, 2), np.float32)})["y"].tolist() == [[-1, -1]]


def test_a_bug_met_by_an_upload_is_not_blamed_on_the_model(server):
    check_is_ours(server, lambda: server.upload("fixed", faulty("[1, 5]", 5)))


def test_a_bug_at_the_proofs_guessed_shapes_declines_it_and_fails_no_load(server):
    before = count(server)
    server.put("guessed", faulty("[N, M]", 32))
    assert server.infer("guessed", {"x": np.ones((1, 1), np.float32)})["y"].tolist() == [[-1]]
    assert count(server) == before + 1
    [proof] = [e for e in server.events if e.get("model") == "guessed" and "reason" in e]
    assert not proof.get("proved")
