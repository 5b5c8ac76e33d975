"""Concurrent callers of a real server get the answers that they would get alone."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import hf_hub_download

from tests.support.models import assert_close, normal, oracle, parse
from tests.support.networks import tokens, transformer
from tests.support.server import Server, arrays, refused
from tests.support.workloads import DOUBLE, stopped, wait_for_busy, wait_for_queue

CALLERS = 9
LAYER = "(float[N, 4] x) => (float[N, 4] y) { h = MatMul(x, w)  y = Softmax<axis = 1>(h) }"
QUANTISED = """(float[N, 4] x) => (float[N, 4] y) {
    q, scale, zero = DynamicQuantizeLinear(x)  y = DequantizeLinear(q, scale, zero) }"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("models")) as server:
        yield server


def at_once(server, name, requests):
    """The first holds up the device until all the others are in the queue."""
    with ThreadPoolExecutor(len(requests)) as threads:
        with stopped(server):
            calls = [threads.submit(server.post, name, **requests[0])]
            wait_for_busy(server)
            calls += [threads.submit(server.post, name, **request) for request in requests[1:]]
            wait_for_queue(server, name, len(requests) - 1)
        return [call.result() for call in calls]


@pytest.mark.parametrize(("name", "text", "samples"), [("layer", LAYER, 8), ("int8", QUANTISED, 1)])
def test_requests_are_merged_only_where_no_answer_changes(server, name, text, samples):
    model = parse(text, w=normal(4, 4))
    server.put(name, model)
    inputs = [{"x": normal(1, 4, seed=n) * np.float32(1 + n * n)} for n in range(CALLERS)]
    responses = at_once(server, name, [{"inputs": x} for x in inputs])
    for x, response in zip(inputs, responses, strict=True):
        assert_close(arrays(response)["y"], oracle(model, x)["y"])
    assert [r.json()["parameters"]["batch_size"] for r in responses] == [1] + [samples] * 8
    [proof] = [e for e in server.events if e.get("model") == name and "proved" in e]
    assert ("DynamicQuantizeLinear_q" in proof["reason"]) == (samples == 1)


def test_each_caller_of_a_batch_gets_the_outputs_that_it_asked_for(server):
    server.put("double", parse(DOUBLE))
    wanted = ["y", "z", "y"]
    requests = [{"inputs": {"x": normal(1, 2)}, "outputs": [{"name": name}]} for name in wanted]
    responses = at_once(server, "double", requests)
    assert [list(arrays(response)) for response in responses] == [[name] for name in wanted]
    assert responses[-1].json()["parameters"]["batch_size"] == 2


def check_each_gets_its_solo_answer(server, name, requests, output, tolerance):
    """Twice: all at once behind a stopped worker, and then as callers who keep coming."""
    alone = [server.post(name, inputs) for inputs in requests]
    assert sorted({response.status_code for response in alone}) == [200, 400]
    together = at_once(server, name, [{"inputs": inputs} for inputs in requests])
    with ThreadPoolExecutor(8) as threads:
        together += threads.map(lambda inputs: server.post(name, inputs), requests * 3)
    for solo, response in zip(alone * 4, together, strict=True):
        if solo.is_success:
            assert_close(arrays(response)[output], arrays(solo)[output], tolerance)
            ours, solos = (r.json()["parameters"] for r in (response, solo))
            assert ours["batch_size"] > 1 or ours["ipu_cycles"] == solos["ipu_cycles"]
        else:
            assert refused(response) == refused(solo)


def test_callers_of_every_length_get_their_solo_answers(server):
    server.put("encoder", transformer())
    requests = [tokens(length) for length in (4, 9, 1, 6, 4, 3, 12, 7, 2, 5)]
    requests[3]["ids"][0, 0] = 999
    check_each_gets_its_solo_answer(server, "encoder", requests, "y", 1e-5)


@pytest.mark.models
def test_callers_of_the_published_8_bit_minilm_get_their_solo_answers(server):
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")
    server.put("minilm8", Path(path).read_bytes())
    ids = [np.random.default_rng(n).integers(1000, 30_000, (1, n)) for n in (*range(5, 20), 7)]
    ids[4][0, 1] = 99_999
    requests = [{"input_ids": x, "attention_mask": x // x, "token_type_ids": 0 * x} for x in ids]
    check_each_gets_its_solo_answer(server, "minilm8", requests, "last_hidden_state", 1e-6)
