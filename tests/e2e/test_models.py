"""Uploading, versions and deleting."""

import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import numpy as np
import onnx
import pytest
from onnx import helper

from tests.support.models import normal, parse
from tests.support.server import ROOT, refused, succeeded
from tests.support.serving import ROW, factor_of, lay_out, listing, times


def test_smoke_script(server):
    done = subprocess.run(
        ["sh", ROOT / "tests/smoke.sh", server.url], capture_output=True, text=True
    )
    assert (done.returncode, done.stdout.count("ok: "), done.stderr) == (0, 6, "")


def test_versions_stay_addressable_and_numbers_are_not_reused(server, name):
    answers = [server.upload(name, times(k)) for k in (10, 20, 20)]
    assert [(r.status_code, r.json()["version"]) for r in answers] == [
        (201, "1"),
        (201, "2"),
        (200, "2"),
    ]
    assert server.put(name, times(20), optimize=False) == "3"
    assert (factor_of(server, name), factor_of(server, f"{name}/versions/1")) == (20, 10)

    succeeded(server.http.delete(f"/v2/models/{name}/versions/3"))
    [listed] = [model for model in server.get("/v2/models")["models"] if model["name"] == name]
    assert (listed["versions"], listed["state"]) == (["1", "2"], "READY")
    assert "['1', '2']" in refused(server.post(f"{name}/versions/3", ROW), 404)

    succeeded(server.http.delete(f"/v2/models/{name}"))
    refused(server.post(name, ROW), 404)
    refused(server.http.delete(f"/v2/models/{name}"), 404)
    assert not (server.repository / name).exists()
    assert server.put(name, times(30)) == "4"


def test_concurrent_uploads_get_different_versions(server, name):
    with ThreadPoolExecutor(6) as threads:
        versions = list(threads.map(lambda k: server.put(name, times(k)), range(6)))
    assert sorted(versions) == list("123456")
    assert [factor_of(server, f"{name}/versions/{v}") for v in versions] == list(range(6))


def test_versions_swap_with_no_failed_request(server, name):
    server.put(name, times(1))
    stop = Event()

    def keep_asking():
        answers = [succeeded(server.post(name, ROW))]
        while not stop.is_set():
            answers.append(succeeded(server.post(name, ROW)))
        return answers

    with ThreadPoolExecutor(3) as threads:
        clients = [threads.submit(keep_asking) for _ in range(3)]
        try:
            for version in range(2, 6):
                server.put(name, times(version))
                succeeded(server.http.delete(f"/v2/models/{name}/versions/{version - 1}"))
                assert server.http.post(f"/v2/repository/models/{name}/load").status_code == 200
        finally:
            stop.set()
    answers = [answer for client in clients for answer in client.result()]
    assert all(a["outputs"][0]["data"][0] == int(a["model_version"]) for a in answers)
    assert len({answer["model_version"] for answer in answers}) > 1


LABELLED = 'output { name: "y" label_filename: "l" }'
BAD_UPLOADS = {
    "not onnx": ({"model": b"<html>"}, "ONNX"),
    "empty": ({"model": b""}, "empty"),
    "operators": (
        {
            "model": parse(
                "(float[2] x) => (float[2] z) { y = my.One(x) z = my.Two(y) }", domains={"my": 1}
            )
        },
        r"(?s)One.*Two",
    ),
    "never runs": (
        {"model": parse("(float[2] a, float[3] b) => (float[2] y) { y = Add(a, b) }")},
        "Add",
    ),
    "sequence": (
        {"model": parse("(seq(float[2]) s) => (seq(float[2]) t) { t = Identity(s) }")},
        "sequence",
    ),
    "option value": ({"recompute": "sometimes"}, "recompute.*'norm_only'"),
    "option name": ({"optimise": "false"}, "optimise"),
    "config": ({"files": {"config.pbtxt": "max_batchsize: 1"}}, "max_batchsize"),
    "labels": ({"files": {"config.pbtxt": LABELLED}}, "'l' cannot"),
    "empty labels": ({"files": {"config.pbtxt": LABELLED, "l": ""}}, "'l' is empty"),
    "utf-16 labels": ({"files": {"config.pbtxt": LABELLED, "l": "é".encode("utf-16")}}, "UTF-8"),
    "reserved file": ({"files": {"ipuserve.json": "{}"}}, "reserved"),
    "file as folder": ({"files": {"model.onnx/x": "1"}}, "clashes"),
}


@pytest.mark.parametrize("case", BAD_UPLOADS)
def test_a_failed_upload_changes_nothing(server, case):
    arguments, message = BAD_UPLOADS[case]
    server.put("steady", times(2))
    before = listing(server.repository)
    for name in ("steady", "fresh"):
        assert re.search(message, refused(server.upload(name, **{"model": times(3), **arguments})))
    assert listing(server.repository) == before
    assert factor_of(server, "steady") == 2


def test_external_data(server, name, tmp_path):
    weights = normal(3, 400)
    model = parse("(float[N,3] x) => (float[N,400] y) { y = MatMul(x, w) }", w=weights)
    onnx.save(model, tmp_path / "net.onnx", save_as_external_data=True, location="net.onnx.data")
    files = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    assert "net.onnx.data" in refused(server.upload(name, files["net.onnx"]))
    parts = [("file", part) for part in files.items()]
    assert server.http.put(f"/v2/models/{name}", files=parts).status_code == 201
    np.testing.assert_allclose(server.infer(name, ROW)["y"], ROW["x"] @ weights, atol=1e-5)


def test_malformed_multipart(server, name):
    def put(**body):
        return refused(server.http.put(f"/v2/models/{name}", **body))

    model = ("a.onnx", times(1).SerializeToString())
    assert "exactly one" in put(files=[("f", model), ("f", ("b.onnx", b"x"))])
    assert "query" in put(files={"f": model}, data={"optimize": "false"})
    headers = {"content-type": "multipart/form-data; boundary=B"}
    cut = b'--B\r\nContent-Disposition: form-data; name="f"; filename="a.onnx"\r\n\r\n' + model[1]
    assert "ends before" in put(content=cut, headers=headers)
    assert "malformed" in put(content=b"--B junk", headers=headers)


def test_zipmap_is_served_as_probabilities_with_labels(server, name):
    scores = helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, [])
    maps = helper.make_sequence_type_proto(
        helper.make_map_type_proto(onnx.TensorProto.STRING, scores)
    )
    model = parse("(float[N,3] x) => (float[N,3] p) { p = Relu(x) }", domains={"ai.onnx.ml": 1})
    labels = ["ant", "bee", "cat"]
    zipmap = helper.make_node(
        "ZipMap", ["p"], ["y"], domain="ai.onnx.ml", classlabels_strings=labels
    )
    model.graph.node.append(zipmap)
    model.graph.output[0].CopyFrom(helper.make_value_info("y", maps))
    server.put(name, model)
    [output] = succeeded(server.post(name, ROW))["outputs"]
    assert (output["name"], output["data"]) == ("y", [1, 2, 3])
    assert output["parameters"] == {"class_labels": labels}


def test_a_folder_copied_in_waits_for_load(server, name):
    lay_out(server.repository / name, {"1/model.onnx": times(5)})
    refused(server.post(name, ROW), 404)
    index = succeeded(server.http.post("/v2/repository/index"))
    assert [row["state"] for row in index if row["name"] == name] == ["UNAVAILABLE"]
    assert server.http.post(f"/v2/repository/models/{name}/load").status_code == 200
    assert factor_of(server, name) == 5
    assert server.put(name, times(6)) == "2"
    refused(server.http.post("/v2/repository/models/absent/load"), 404)


def test_graph_profile_and_report_take_what_ifs(server, name):
    server.put(name, parse("(float[N,3] x) => (float[N,3] y) { r = Relu(x) y = Neg(r) }"))
    base, shape = f"/v2/models/{name}", {"shape": "x:4,3"}
    [fused] = server.get(f"{base}/graph", **shape)["nodes"]
    assert fused["origin"] == ["Relu_r", "Neg_y"]
    assert len(server.get(f"{base}/versions/1/graph", **shape, optimize=False)["nodes"]) == 2

    assert server.get(f"{base}/profile", **shape)["fits"]
    small = server.get(f"{base}/profile", shape="x:1000000,3", target="mk1", tiles_per_ipu=1)
    assert (small["fits"], small["memory"]["tile_bytes"]) == (False, 262_144)
    assert name in server.http.get(f"{base}/report", params=shape).text
    assert server.get(f"{base}/stats")["model_stats"][0]["execution_count"] == 0

    for query, message in [
        ({}, "'x'"),
        ({"shape": "x=4,3"}, "NAME:1,128"),
        ({"shape": "x:4,4"}, "expects shape"),
        ({**shape, "target": "mk9"}, "mk9"),
        ({**shape, "ipus": 0}, "ipus"),
        ({**shape, "tiles": 4}, "tiles"),
    ]:
        assert message in refused(server.http.get(f"{base}/profile", params=query))
