"""Queues that fill, clients that leave, and requests that fail among others."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from tests.support.models import parse
from tests.support.server import arrays, refused, request, wait_until
from tests.support.serving import HOLDING, ROW, metric, start_request, times, waiting


def test_a_full_queue_answers_503_and_a_client_that_leaves_frees_its_place(server, name):
    config = HOLDING.format("default_queue_policy { max_queue_size: 1 }")
    server.put(name, times(2), {"config.pbtxt": config})
    with start_request(server, f"POST /v2/models/{name}/infer", json.dumps(request(ROW)).encode()):
        wait_until(lambda: waiting(server, name) == 1)
        response = server.post(name, ROW)
        assert "max_queue_size" in refused(response, 503)
        assert response.headers["retry-after"] == "1"
        assert server.get("/v2/health/ready") == {"ready": True}
    wait_until(lambda: waiting(server, name) == 0)
    for reason in ("REJECTED", "CANCELED"):
        assert metric(server, "nv_inference_request_failure", model=name, reason=reason) == 1
    assert metric(server, "nv_inference_exec_count", model=name) == 0


def test_merged_callers_get_their_own_rows_outputs_and_faults(server, name):
    graph = "(int64[N] i) => (float[N] y, float[N] z) { y = Gather(w, i) z = Neg(y) }"
    server.put(name, parse(graph, w=np.float32([5, 6, 7, 8])), {"config.pbtxt": HOLDING.format("")})

    def ask(index, output):
        return server.post(name, {"i": np.int64([index])}, outputs=[{"name": output}])

    with ThreadPoolExecutor(4) as threads:
        good = list(threads.map(ask, [0, 1, 2, 3], "yzyz"))
        *neighbours, bad = threads.map(ask, [0, 1, 2, 99], "yyyy")
    answers = [{key: x.item() for key, x in arrays(response).items()} for response in good]
    assert answers == [{"y": 5}, {"z": -6}, {"y": 7}, {"z": -8}]
    assert {response.json()["parameters"]["batch_size"] for response in good} == {4}
    assert [arrays(response)["y"].item() for response in neighbours] == [5, 6, 7]
    assert "99" in refused(bad)
