"""The wire, without a client library."""

import json

import numpy as np
import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from prometheus_client.parser import text_string_to_metric_families

from tests.support.models import normal
from tests.support.server import refused, request
from tests.support.serving import ADD, ADD_INPUTS, metric, times

LENGTH = "inference-header-content-length"


@pytest.mark.parametrize("type", [None, "application/x-www-form-urlencoded", "text/plain"])
def test_content_type_is_ignored(server, type):
    body, headers = json.dumps(request(ADD_INPUTS)), {"content-type": type} if type else {}
    response = server.http.post("/v2/models/add/infer", content=body, headers=headers)
    assert response.json()["outputs"][0]["data"] == [4, 8]
    assert "id" not in response.json() and LENGTH not in response.headers


def test_routing_faults_have_the_protocols_body(server):
    refused(server.http.get("/v3/models"), 404)
    refused(server.http.get("/v2/models/add/infer"), 405)
    refused(server.http.get("/v2/models/add/versions/01"), 404)


def test_a_raw_request(server, name):
    server.put(name, times(2))
    raw = {"content": np.float32([1, 2, 3]).tobytes(), "headers": {LENGTH: "0"}}
    response = server.http.post(f"/v2/models/{name}/infer", **raw)
    assert response.content[int(response.headers[LENGTH]) :] == np.float32([2, 4, 6]).tobytes()


def test_large_and_empty_batches(server, name):
    server.put(name, times(2))
    for x in (normal(100_000, 3), normal(0, 3)):
        np.testing.assert_array_equal(server.infer(name, {"x": x})["y"], 2 * x, strict=True)


def test_only_inference_is_compressed(server):
    def coding(response):
        return response.headers.get("content-encoding")

    gzip = {"headers": {"accept-encoding": "gzip"}}
    assert (
        coding(server.http.post("/v2/models/add/infer", json=request(ADD_INPUTS), **gzip)) == "gzip"
    )
    assert coding(server.http.post("/v2/models/add/infer", json={}, **gzip)) is None
    assert coding(server.http.get("/v2/models/add", **gzip)) is None


def test_metrics_and_devices(server, name):
    server.put(name, ADD)
    server.infer(name, ADD_INPUTS)
    assert metric(server, "nv_inference_request_success", model=name, version=1) == 1
    families = {f.name for f in text_string_to_metric_families(server.http.get("/metrics").text)}
    assert {"nv_gpu_utilization", "ipuserve_compiles", "ipuserve_cache_hits"} <= families
    [device] = server.get("/v2/devices")["devices"]
    assert device["pid"] != server.process.pid
    assert name in [model["name"] for model in device["models"]]


def test_generated_requests_find_no_server_error(server):
    """Every operation of the OpenAPI schema, aimed at a model that exists."""
    schema = schemathesis.openapi.from_dict(server.get("/openapi.json"))
    target = {"name": "generated"}
    for result in schema.get_all_operations():
        operation = result.ok()
        if "{version}" in operation.path and operation.method.lower() != "delete":
            continue  # the same endpoint as without it
        target["version"] = server.put("generated", ADD)

        @given(operation.as_strategy())
        @settings(
            max_examples=6,
            derandomize=True,
            deadline=None,
            database=None,
            phases=[Phase.generate],
            suppress_health_check=list(HealthCheck),
        )
        def check(case):
            for key, value in target.items():
                if key in case.path_parameters:
                    case.path_parameters[key] = value
            checks = [
                schemathesis.checks.not_a_server_error,
                schemathesis.checks.response_schema_conformance,
            ]
            case.call_and_validate(base_url=server.url, checks=checks, timeout=60)

        check()
