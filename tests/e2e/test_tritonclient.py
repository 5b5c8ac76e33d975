"""NVIDIA's client, unmodified, in its blocking and its asyncio form."""

import asyncio
import inspect
import json

import numpy as np
import pytest
import tritonclient.http as triton
import tritonclient.http.aio
from onnx import TensorProto, helper
from tritonclient.utils import InferenceServerException

from engine.datatypes import DTYPES
from tests.support.models import assert_close, oracle, parse
from tests.support.networks import tokens, transformer
from tests.support.serving import ADD_INPUTS, HOLDING, ROW, times
from tests.support.triton_client import tensors


class Blocking:
    """Makes the asyncio client's calls look like the other's."""

    def __init__(self, runner, address):
        async def connect():
            return tritonclient.http.aio.InferenceServerClient(address)

        self._runner, self._client = runner, runner.run(connect())

    def __getattr__(self, method):
        def call(*args, **kwargs):
            result = getattr(self._client, method)(*args, **kwargs)
            return self._runner.run(result) if inspect.iscoroutine(result) else result

        return call


@pytest.fixture(params=["sync", "aio"])
def client(request, server):
    with asyncio.Runner() as runner:
        is_sync = request.param == "sync"
        address = server.address
        client = triton.InferenceServerClient(address) if is_sync else Blocking(runner, address)
        yield client
        client.close()


def test_health_and_metadata(client):
    assert client.is_server_live() and client.is_server_ready()
    assert client.is_model_ready("add") and client.is_model_ready("add", "1")
    assert not client.is_model_ready("add", "2") and not client.is_model_ready("absent")
    assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
    outputs = client.get_model_metadata("add")["outputs"]
    assert outputs == [{"name": "sum", "datatype": "FP32", "shape": [2]}]
    config = client.get_model_config("add")
    assert (config["max_batch_size"], config["input"][0]["dims"]) == (0, [2])
    with pytest.raises(InferenceServerException, match="no model 'absent'"):
        client.get_model_metadata("absent")


@pytest.mark.parametrize("binary_in", [True, False])
@pytest.mark.parametrize("binary_out", [True, False])
def test_add(client, binary_in, binary_out):
    outputs = [triton.InferRequestedOutput("sum", binary_out)]
    result = client.infer("add", tensors(ADD_INPUTS, binary_in), outputs=outputs, request_id="r1")
    assert result.as_numpy("sum").tolist() == [4, 8]
    response = result.get_response()
    assert (response["id"], response["model_version"]) == ("r1", "1")
    assert response["parameters"]["ipu_cycles"] > 0
    assert ("data" in response["outputs"][0]) != binary_out


@pytest.mark.parametrize("coding", ["gzip", "deflate"])
def test_compression(client, coding):
    codings = {"request_compression_algorithm": coding, "response_compression_algorithm": coding}
    assert client.infer("add", tensors(ADD_INPUTS), **codings).as_numpy("sum").tolist() == [4, 8]


def test_every_datatype(client, server):
    def declare(prefix):
        codes = {name: helper.np_dtype_to_tensor_dtype(dtype) for name, dtype in DTYPES.items()}
        codes["BYTES"] = TensorProto.STRING
        return [helper.make_tensor_value_info(prefix + n, code, [2]) for n, code in codes.items()]

    nodes = [helper.make_node("Identity", [name], [f"out{name}"]) for name in DTYPES]
    server.put(
        "echo", helper.make_model(helper.make_graph(nodes, "g", declare(""), declare("out")))
    )
    arrays = {name: np.array([0, 1], dtype) for name, dtype in DTYPES.items()}
    for name, dtype in DTYPES.items():
        if dtype.kind in "iu":
            arrays[name] = np.array([np.iinfo(dtype).min, np.iinfo(dtype).max], dtype)
    arrays["BYTES"] = np.array([b"\xff\x00", b""], object)
    result = client.infer("echo", tensors(arrays))
    for name, array in arrays.items():
        assert result.as_numpy(f"out{name}").tolist() == array.tolist()

    arrays["BYTES"] = np.array(["é", ""], object)
    bfloat = {"BF16": arrays.pop("BF16")}  # which the client sends only as binary
    outputs = [triton.InferRequestedOutput(f"out{name}", False) for name in arrays]
    result = client.infer("echo", tensors(arrays, False) + tensors(bfloat), outputs=outputs)
    for name, array in arrays.items():
        assert result.as_numpy(f"out{name}").tolist() == array.tolist()


def test_nan_and_infinity_cross_in_json(client, server):
    server.put("log", parse("(float[N] x) => (float[N] y) { y = Log(x) }"))
    inputs = tensors({"x": np.float32([-1, 0, 1, np.inf, np.nan])}, binary=False)
    result = client.infer("log", inputs, outputs=[triton.InferRequestedOutput("y", False)])
    np.testing.assert_array_equal(result.as_numpy("y"), [np.nan, -np.inf, 0, np.inf, np.nan])


def test_a_transformer(client, server):
    model, inputs = transformer(layers=1), tokens(5, 3)
    server.put("transformer", model)
    result = client.infer("transformer", tensors(inputs))
    for name, expected in oracle(model, inputs).items():
        assert_close(result.as_numpy(name), expected)


def test_classification(client, server, name):
    config = b'output { name: "y" label_filename: "labels.txt" }'
    server.put(name, times(1), {"config.pbtxt": config, "labels.txt": b"ant\r\nbee\r\ncat\r\n"})
    inputs = tensors({"x": np.float32([[1, 3.3, 2], [9, 8, 7]])})
    result = client.infer(name, inputs, outputs=[triton.InferRequestedOutput("y", class_count=2)])
    assert result.as_numpy("y").tolist() == [
        [b"3.300000:1:bee", b"2.000000:2:cat"],
        [b"9.000000:0:ant", b"8.000000:1:bee"],
    ]


def test_statistics(client, server, name):
    server.put(name, times(1))
    client.infer(name, tensors({"x": np.ones((2, 3), np.float32)}))
    with pytest.raises(InferenceServerException, match="expects shape"):
        client.infer(name, tensors({"x": np.ones((2, 4), np.float32)}))
    [stats] = client.get_inference_statistics(name)["model_stats"]
    assert (stats["inference_count"], stats["execution_count"]) == (2, 1)
    counts = {key: duration["count"] for key, duration in stats["inference_stats"].items()}
    assert (counts["success"], counts["fail"], counts["queue"]) == (1, 1, 1)
    assert [batch["batch_size"] for batch in stats["batch_stats"]] == [2]
    assert stats in client.get_inference_statistics()["model_stats"]


def test_timeout_and_priority(client, server, name):
    config = HOLDING.format("priority_levels: 2 default_priority_level: 2")
    server.put(name, times(2), {"config.pbtxt": config})
    with pytest.raises(InferenceServerException) as caught:
        client.infer(name, tensors(ROW), timeout=1000)
    assert caught.value.status() == "503"
    full = tensors({"x": np.ones((4, 3), np.float32)})
    assert client.infer(name, full, priority=1).as_numpy("y").sum() == 24


def test_unload_index_and_load(client, server, name):
    server.put(name, times(2))
    client.unload_model(name)
    assert not client.is_model_ready(name)
    row = {"name": name, "version": "1", "state": "UNAVAILABLE", "reason": "unloaded"}
    assert row in client.get_model_repository_index()
    client.load_model(name)
    assert row | {"state": "READY", "reason": ""} in client.get_model_repository_index()

    client.load_model(
        name, config=json.dumps(client.get_model_config(name) | {"max_batch_size": 1})
    )
    with pytest.raises(InferenceServerException, match="max_batch_size 1"):
        client.infer(name, tensors({"x": np.ones((2, 3), np.float32)}))


def test_load_with_files(client, server, name):
    def factor():
        return client.infer(name, tensors(ROW), model_version="7").as_numpy("y")[0, 0]

    for k in (2, 3):
        client.load_model(
            name, config="{}", files={"file:7/model.onnx": times(k).SerializeToString()}
        )
        assert factor() == k
    with pytest.raises(InferenceServerException, match="ONNX"):
        client.load_model(name, config="{}", files={"file:7/model.onnx": b"junk"})
    assert factor() == 3
    assert not (server.repository / name).exists()
    assert server.http.delete(f"/v2/models/{name}").json()["versions"] == ["7"]
    assert not client.is_model_ready(name)
