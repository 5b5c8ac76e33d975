"""Where a request's time went: in its reply, in /metrics and in the log."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support import decoders
from tests.support.server import Server, request, succeeded
from tests.support.serving import ADD, ADD_INPUTS, HOLDING, ROW, metric, times
from tests.support.text import embedder_folder, upload_folder
from tests.support.workloads import wait_for_queue

TIMES = ("queue_seconds", "compile_seconds", "run_seconds")


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    """To this server, every request is slow."""
    with Server(tmp_path_factory.mktemp("repository"), "--slow-request-seconds", 0) as server:
        yield server


def slow_lines(server, model):
    return [e for e in server.events if e["event"] == "slow request" and e["model"] == model]


def test_only_the_first_request_of_a_shape_compiles(server, name):
    server.put(name, times(2))
    wide = {"x": np.ones((7, 3), np.float32)}
    first, second = (succeeded(server.post(name, wide))["parameters"] for _ in range(2))
    assert first["compile_seconds"] > 0 == second["compile_seconds"]
    assert first["run_seconds"] > 0 < second["run_seconds"]
    assert not slow_lines(server, name)


def test_a_wait_shows_in_the_reply_and_in_the_histogram(server, name):
    server.put(name, times(2), {"config.pbtxt": HOLDING.format("")})
    with ThreadPoolExecutor() as threads:
        early = threads.submit(server.post, name, ROW)
        wait_for_queue(server, name, 1)
        time.sleep(0.3)
        late = server.post(name, {"x": np.ones((3, 3), np.float32)})
    waits = [succeeded(reply)["parameters"]["queue_seconds"] for reply in (early.result(), late)]
    assert waits[0] >= waits[1] + 0.3
    assert server.post(name, {}).status_code == 400

    families = text_string_to_metric_families(server.http.get("/metrics").text)
    [family] = [family for family in families if family.name == "ipuserve_request_seconds"]
    *buckets, count, total = [s for s in family.samples if s.labels["model"] == name]
    assert (family.type, count.labels["version"], count.value) == ("histogram", "1", 2)
    assert total.value > sum(waits)
    within = {bucket.labels["le"]: bucket.value for bucket in buckets}
    assert within["0.25"] <= 1 and within["500.0"] == within["+Inf"] == 2
    assert list(within.values()) == sorted(within.values())


@pytest.mark.parametrize("query", ["", "?through-the-app"])
def test_a_slow_request_logs_one_line(watched, name, query):
    watched.put(name, ADD)
    reply = watched.http.post(f"/v2/models/{name}/infer{query}", json=request(ADD_INPUTS))
    [line] = slow_lines(watched, name)
    assert line["request_id"] == reply.headers["x-request-id"]
    assert line["shapes"] == {"a": [2], "b": [2]}
    assert [line[key] for key in TIMES] == [reply.json()["parameters"][key] for key in TIMES]
    assert line["seconds"] > sum(line[key] for key in TIMES)


def test_embeddings_are_one_request_however_many_texts(watched, name):
    succeeded(upload_folder(watched, name, embedder_folder()))
    for _ in range(2):
        body = {"model": name, "input": ["hi", "the red kite"]}
        succeeded(watched.http.post("/v1/embeddings", json=body))
    first, second = slow_lines(watched, name)
    assert first["shapes"] == {"texts": [2, 5]} and first["request_id"] != second["request_id"]
    assert first["compile_seconds"] > second["compile_seconds"]
    assert first["seconds"] >= sum(first[key] for key in TIMES)
    assert metric(watched, "ipuserve_request_seconds_count", model=name) == 2


@pytest.mark.parametrize("stream", [False, True])
def test_generation_has_its_first_token_and_its_rate(watched, name, stream):
    succeeded(upload_folder(watched, name, decoders.decoder_folder(decoders.optimum_decoder())))
    prompts = [decoders.spelled([5, 6, 7]), decoders.spelled([8])]
    body = {"model": name, "prompt": prompts, "max_tokens": 4, "temperature": 0, "stream": stream}
    assert watched.http.post("/v1/completions", json=body).is_success
    [line] = slow_lines(watched, name)
    assert line["shapes"] == {"prompts": [2, 3], "completions": [2, 4]}
    expected = {
        "request_seconds_count": 1,
        "first_token_seconds_count": 2,
        "tokens_per_second_count": 2,
        "prompt_tokens_total": 4,
        "generated_tokens_total": 8,
    }
    assert {key: metric(watched, f"ipuserve_{key}", model=name) for key in expected} == expected
    assert metric(watched, "ipuserve_first_token_seconds_sum", model=name) < 2 * line["seconds"]
