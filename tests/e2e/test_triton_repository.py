"""A folder that was laid out for Triton, served as it is."""

import os
import random
from base64 import b64encode

import numpy as np
import pytest

from tests.support.models import parse
from tests.support.server import Server, refused, succeeded
from tests.support.serving import ROW, factor_of, lay_out, listing, times

TENSORS = """
input [ { name: "x", data_type: TYPE_FP32, dims: [ 3 ] } ]
output [ { name: "y", data_type: TYPE_FP32, dims: [ 3 ], label_filename: "labels.txt" } ]
"""
TYPICAL = f"""\ufeff# Saved on Windows
name: "typical"
platform: "onnxruntime_onnx"
max_batch_size: 2
{TENSORS}
dynamic_batching {{ preferred_batch_size: [ 2 ] max_queue_delay_microseconds: 100 }}
instance_group [ {{ count: 2, kind: KIND_GPU, gpus: [ 0 ] }} ]
optimization {{ execution_accelerators {{ gpu_execution_accelerator : [ {{
  name : "tensorrt" parameters {{ key: "precision_mode" value: "FP16" }} }} ] }} }}
parameters {{ key: "intra_op_thread_count" value: {{ string_value: "1" }} }}
model_warmup [ {{ name: "w" batch_size: 2 count: 2
  inputs {{ key: "x" value: {{ data_type: TYPE_FP32 dims: [3] input_data_file: "x" }} }} }} ]
""".replace("\n", "\r\n")
RESHAPED = """max_batch_size: 8
input { name: "x" data_type: TYPE_FP32 dims: [1] reshape { shape: [] } }
output { name: "y" data_type: TYPE_FP32 dims: [1] reshape { shape: [] } }"""
BROKEN = {
    "sequence_batching": "sequence_batching { oldest { max_candidate_sequences: 4 } }",
    "ensemble_scheduling": 'platform: "ensemble" ensemble_scheduling { step { model_name: "a" } }',
    "scheduling": 'ensemble_scheduling { step [ { model_name: "a[0]" }, { model_name: "b" } ] }',
    "batching": "sequence_batching { state # why\n [ { dims: [ -1 ] initial_state [ {} ] } ] }",
    "repository_agents": "model_repository_agents { agents [ { parameters [ {} ] } ] }",
    "allow_ragged_batch": 'input { name: "x" allow_ragged_batch: true }',
    "python": 'backend: "python"',
    "another": 'name: "another_model"',
    "TYPE_INT32": 'input { name: "x" data_type: TYPE_INT32 }',
    "axis": 'max_batch_size: 4 input { name: "x" dims: [-1, 3] }',
    "nameless": 'input { name: "nameless" }',
    "model_warmup": 'model_warmup { inputs { key: "x" value { dims: [7] zero_data: true } } }',
    "configuration": "input [ {",
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("triton")
    versions = {f"{v}/model.onnx": times(int(v)) for v in ("1", "2", "10", "011")}
    models = {
        "bare": versions,
        "all": versions | {"config.pbtxt": "version_policy: { all { } }"},
        "two": versions | {"config.pbtxt": "version_policy { latest { num_versions: 2 } }"},
        "specific": versions | {"config.pbtxt": "version_policy { specific { versions: [1] } }"},
        "typical": {
            "1/model.onnx/model.onnx": times(1),
            "config.pbtxt": TYPICAL,
            "labels.txt": "\ufeffant\r\nbee\r\ncrème brûlée",
            "warmup/x": bytes(12),
        },
        "reshaped": {
            "1/net.onnx": parse(
                "(float[N] x) => (float[N] y, float[N] z) { y = Neg(x) z = Abs(x) }"
            ),
            "config.pbtxt": RESHAPED + ' default_model_filename: "net.onnx"',
        },
        "corrupt": {"1/model.onnx": b"junk"},
        "not a name": versions,
    } | {name: {"1/model.onnx": times(1), "config.pbtxt": text} for name, text in BROKEN.items()}
    for name, files in models.items():
        lay_out(root / name, files)
    before = listing(root)
    root.chmod(0o555)
    with Server(root) as server:
        yield server
    root.chmod(0o755)
    assert listing(root) == before


def test_version_policies(server):
    served = {model["name"]: model["versions"] for model in server.get("/v2/models")["models"]}
    expected = {"bare": ["10"], "all": ["1", "2", "10"], "two": ["2", "10"], "specific": ["1"]}
    assert {name: served[name] for name in expected} == expected
    assert factor_of(server, "all") == 10
    assert "version_policy" in refused(server.post("bare/versions/1", ROW), 404)


def test_a_config_is_derived_when_there_is_none(server):
    config = server.get("/v2/models/bare/config")
    assert (config["max_batch_size"], config["input"][0]["dims"]) == (32, [3])
    assert server.infer("bare", {"x": np.ones((40, 3), np.float32)})["y"].shape == (40, 3)


def test_a_typical_config(server):
    assert server.get("/v2/models/typical")["inputs"][0]["shape"] == [-1, 3]
    config = server.get("/v2/models/typical/config")
    assert config["dynamic_batching"]["max_queue_delay_microseconds"] == 100
    assert config["instance_group"][0]["kind"] == "KIND_GPU"
    assert server.get("/v2/models/typical/stats")["model_stats"][0]["inference_count"] == 0

    outputs = [{"name": "y", "parameters": {"classification": 9}}]
    classes = server.infer("typical", ROW, outputs=outputs)["y"].tolist()
    assert classes == [["3.000000:2:crème brûlée", "2.000000:1:bee", "1.000000:0:ant"]]
    assert "max_batch_size 2" in refused(server.post("typical", {"x": np.ones((3, 3), np.float32)}))
    [ignored] = [
        e["settings"] for e in server.events if "settings" in e and e["model"] == "typical"
    ]
    assert ignored == ["instance_group", "optimization", "parameters"]


def test_reshape_and_hidden_outputs(server):
    outputs = server.infer("reshaped", {"x": np.float32([[1], [2]])})
    assert {name: y.tolist() for name, y in outputs.items()} == {"y": [[-1], [-2]]}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_model_says_why_and_stops_no_other(server, name):
    index = succeeded(server.http.post("/v2/repository/index"))
    [row] = [row for row in index if row["name"] == name]
    assert row["state"] == "UNAVAILABLE" and name in row["reason"]
    assert ("not a valid" in row["reason"]) == (name == "configuration")
    assert row["reason"] in refused(server.post(name, ROW), 503)
    assert row["reason"] == refused(server.http.post(f"/v2/repository/models/{name}/load"))
    assert server.get("/v2/health/ready") == {"ready": True}


def test_a_read_only_folder_refuses_changes(server):
    if os.access(server.repository, os.W_OK):
        pytest.skip("the superuser can write anywhere")
    assert "read-only" in refused(server.upload("bare", times(1)), 409)
    assert "read-only" in refused(server.http.delete("/v2/models/bare"), 409)
    assert "read-only" in refused(server.http.post("/v2/sessions", json={"model": "bare"}), 409)
    assert factor_of(server, "bare") == 10


def test_mutated_configs_are_loaded_or_refused(server):
    rng, statuses = random.Random(0), set()
    words = TYPICAL.replace('name: "typical"', "").split(" ")
    odd = [
        "",
        "-1",
        "0",
        "9" * 18,
        "9" * 30,
        "{",
        "}",
        "]",
        '"y"',
        '"\\377"',
        "true",
        "[]",
        "dims:",
    ]
    files = {
        "1/model.onnx": times(1).SerializeToString(),
        "labels.txt": b"a",
        "warmup/x": bytes(12),
    }
    for _ in range(100):
        mutant = list(words)
        mutant[rng.randrange(len(words))] = rng.choice(odd)
        files["config.pbtxt"] = " ".join(mutant).encode()
        encoded = {f"file:{name}": b64encode(data).decode() for name, data in files.items()}
        load = server.http.post("/v2/repository/models/mutant/load", json={"parameters": encoded})
        statuses.add(load.status_code)
    succeeded(server.http.delete("/v2/models/mutant"))
    assert statuses == {200, 400}


def test_the_index_can_list_only_what_is_ready(server):
    index = succeeded(server.http.post("/v2/repository/index", json={"ready": True}))
    assert {row["name"] for row in index} == {
        "bare",
        "all",
        "two",
        "specific",
        "typical",
        "reshaped",
    }
