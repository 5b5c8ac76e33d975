import numpy as np
import pytest

from tests.support.models import parse
from tests.support.server import arrays, refused, request, succeeded
from tests.support.serving import ADD_INPUTS, ROW, times

CHAIN = parse("(float[2] x) => (float[2] y) { a = Neg(x) b = Add(a, a) c = Abs(b) y = Add(c, x) }")


def open_session(server, **fields):
    response = server.http.post("/v2/sessions", json=fields)
    assert response.status_code == 201, response.text
    return f"/v2/sessions/{response.json()['id']}"


def run(server, session, inputs):
    return server.http.post(f"{session}/run", json=request(inputs))


def test_the_default_is_every_output(server):
    session = open_session(server, model="add")
    assert server.get(session)["anchors"] == {"sum": "All"}
    assert arrays(run(server, session, ADD_INPUTS))["sum"].tolist() == [4, 8]


def test_anchors_on_tensors_that_fusion_would_remove(server, name):
    server.put(name, CHAIN)
    anchors = {"a": "All", "b": "Final", "c": "EveryN:2", "y": "Sum"}
    session = open_session(server, model=name, batches_per_step=4, anchors=anchors)
    x = np.arange(8, dtype=np.float32).reshape(4, 2)
    outputs = arrays(run(server, session, {"x": x}))
    expected = {"a": -x, "b": -2 * x[3], "c": 2 * x[1::2], "y": 3 * x.sum(axis=0)}
    assert {k: v.tolist() for k, v in outputs.items()} == {
        k: v.tolist() for k, v in expected.items()
    }
    assert "[4, 2]" in refused(run(server, session, {"x": x[0]}))


def test_a_session_keeps_its_version(server, name):
    server.put(name, times(2))
    session = open_session(server, model=name)
    server.put(name, times(3))
    assert arrays(run(server, session, ROW))["y"][0, 0] == 2
    for target in (name, f"{name}/versions/1"):
        assert session[-32:] in refused(server.http.delete(f"/v2/models/{target}"), 409)
    succeeded(server.http.delete(f"/v2/models/{name}/versions/2"))
    succeeded(server.http.delete(session))
    refused(run(server, session, ROW), 404)
    refused(server.http.delete(session), 404)
    succeeded(server.http.delete(f"/v2/models/{name}"))


@pytest.mark.parametrize(
    ("fields", "status", "message"),
    [
        ({"model": "absent"}, 404, "absent"),
        ({"version": 9}, 404, "'9'"),
        ({"anchors": {"nothing": "All"}}, 400, "nothing"),
        ({"anchors": {"sum": "Most"}}, 400, "Most"),
        ({"anchors": {"sum": "EveryN"}}, 400, "period"),
        ({"anchors": {"sum": "EveryN:two"}}, 400, "EveryN:2"),
        ({"anchors": {"sum": "EveryN:3"}, "batches_per_step": 4}, 400, "divide"),
        ({"batches_per_step": 0}, 400, "batches_per_step"),
        ({"options": {"precision": "int3"}}, 400, "options.precision"),
        ({"anchor": {}}, 400, "anchor"),
    ],
)
def test_refusals(server, fields, status, message):
    answer = server.http.post("/v2/sessions", json={"model": "add", **fields})
    assert message in refused(answer, status)
