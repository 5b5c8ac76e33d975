"""Keys, limits and names, on one server that has them all set low."""

import gzip
import json
import zlib

import numpy as np
import onnx
import pytest

from tests.support.models import parse
from tests.support.server import Server, refused, request, succeeded, wait_until
from tests.support.serving import ADD, ADD_INPUTS, ROW, listing, start_request, times
from tests.support.text import refused_text

LIMITS = {
    "max-request-bytes": 5000,
    "max-upload-bytes": 20_000,
    "max-upload-files": 3,
    "max-load-bytes": 3000,
    "max-buffered-bytes": 6000,
    "max-models": 3,
    "max-versions": 2,
    "max-repository-bytes": 15_000,
    "max-sessions": 1,
    "max-warmup-runs": 2,
    "max-nodes": 20,
    "max-tensor-bytes": 1_000_000,
    "read-timeout": 2,
}
INFER, BODY = "/v2/models/add/infer", json.dumps(request(ADD_INPUTS)).encode()


def bearer(key):
    return {"authorization": f"Bearer {key}"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Its client has the admin key."""
    folder = tmp_path_factory.mktemp("guarded")
    (folder / "keys").write_text("\ufeffreader\r\nsecond\r\n", "utf-8")
    flags = [f"--{name}={value}" for name, value in LIMITS.items()]
    flags += ["--api-key-file", folder / "keys", "--allowed-hosts", "one.test, Two.test:80"]
    flags += ["--log-level", "debug"]
    with Server(folder / "models", *flags, env={"IPUSERVE_ADMIN_KEY": "admin"}) as server:
        server.http.headers.update(bearer("admin"))
        server.put("add", ADD)
        yield server


@pytest.fixture(autouse=True)
def tidy(server):
    """Each test has the model name `m`, and must leave nothing beside the repository."""
    yield
    server.http.delete("/v2/models/m")
    assert {path.name for path in server.repository.parent.iterdir()} == {"keys", "models"}
    assert {path.name for path in server.repository.iterdir()} == {".ipuserve", "add"}


def test_a_request_with_text_is_bounded_as_any_inference_is(server):
    response = server.http.post("/v1/embeddings", content=b" " * 5001)
    assert "--max-request-bytes" in refused_text(response, 413)


def test_every_route_has_the_key_of_its_role(server):
    for path, methods in server.get("/openapi.json")["paths"].items():
        for method in methods:
            url = path.format(name="m", version="1", id="0")
            nobody, reader = (
                server.http.request(method, url, headers=bearer(key)).status_code
                for key in ("wrong", "reader")
            )
            is_open = path == "/" or "/health/" in path
            is_admin = path.endswith(("load", "promote")) or (
                method in ("put", "delete") and "models" in path
            )
            assert (nobody == 401, reader == 403) == (not is_open, is_admin), (method, path)


def test_keys_rotate_without_a_restart(server):
    def status(key):
        return server.http.post(INFER, content=BODY, headers=bearer(key)).status_code

    assert (status("second"), status("third")) == (200, 401)
    (server.repository.parent / "keys").write_text("reader\nthird\n")
    assert (status("second"), status("third")) == (401, 200)


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"host": "localhost:1"}, 200),
        ({"host": "[::1]:1"}, 200),
        ({"host": "two.test"}, 200),
        ({"host": "localhost:1", "origin": "http://localhost:1"}, 200),
        ({"origin": "https://one.test"}, 200),
        ({"host": "rebound.test", "origin": "http://rebound.test"}, 403),
        ({"host": "localhost:1", "origin": "http://localhost:2"}, 403),
        ({"origin": "null"}, 403),
        ({"origin": "http://["}, 403),
    ],
)
def test_a_web_page_cannot_drive_it(server, headers, status):
    response = server.http.post(INFER, content=BODY, headers=headers)
    assert response.status_code == status
    assert "access-control-allow-origin" not in response.headers


@pytest.mark.parametrize("name", ["%2e%2e", ".hidden", "a%00", "a%5Cb", "a%0A", "stats", "a" * 129])
def test_model_names_are_not_paths(server, name):
    assert "cannot name a model" in refused(server.upload(name, ADD))
    refused(server.http.post(f"/v2/repository/models/{name}/load"))
    refused(server.http.delete(f"/v2/models/{name}"), 404)
    refused(server.http.delete(f"/v2/models/add/versions/{name}"), 404)
    refused(server.http.delete(f"/v2/sessions/{name}"), 404)


@pytest.mark.parametrize("file", ["../../../keys", "../../../new", "{folder}/new", "a\\b", "."])
def test_file_names_stay_in_the_models_folder(server, file):
    file = file.format(folder=server.repository.parent)
    assert "model's folder" in refused(server.upload("m", ADD, {file: b"x"}))
    load = {"parameters": {f"file:{file}": "eA=="}}
    assert "model's folder" in refused(server.http.post("/v2/repository/models/m/load", json=load))
    config = f'output {{ name: "sum" label_filename: {json.dumps(file)} }}'
    assert "model's folder" in refused(server.upload("m", ADD, {"config.pbtxt": config}))
    load = {"parameters": {"config": json.dumps({"default_model_filename": file})}}
    assert "model's folder" in refused(
        server.http.post("/v2/repository/models/add/load", json=load)
    )


def test_a_link_does_not_lead_out(server):
    (link := server.repository / "add/labels").symlink_to(server.repository.parent / "keys")
    config = json.dumps({"output": [{"name": "sum", "label_filename": "labels"}]})
    load = server.http.post(
        "/v2/repository/models/add/load", json={"parameters": {"config": config}}
    )
    link.unlink()
    assert "link" in refused(load)


@pytest.mark.parametrize(
    ("location", "offset"), [("../../../keys", 0), ("{url}/v2", 0), ("w", 99), ("w", -4)]
)
def test_external_data_comes_only_from_the_upload(server, location, offset):
    model = times(1)
    [tensor] = model.graph.initializer
    onnx.external_data_helper.set_external_data(tensor, location.format(url=server.url), offset)
    tensor.ClearField("raw_data")
    assert "'k'" in refused(server.upload("m", model, {"w": bytes(8)}))


def test_bodies_are_capped_while_streaming_and_after_inflating(server):
    padded = BODY + b" " * 5000
    gzipped = {"content": gzip.compress(padded), "headers": {"content-encoding": "gzip"}}
    for body in ({"content": padded}, {"content": iter([BODY, padded])}, gzipped):
        assert "--max-request-bytes" in refused(server.http.post(INFER, **body), 413)
    upload = server.http.put("/v2/models/m", content=iter([bytes(15_000)] * 2))
    assert "--max-upload-bytes" in refused(upload, 413)
    load = server.http.post("/v2/repository/models/m/load", content=bytes(3001))
    assert "--max-load-bytes" in refused(load, 413)


@pytest.mark.parametrize(
    ("coding", "content", "status", "message"),
    [
        ("gzip", gzip.compress(BODY)[:-4], 400, "cut short"),
        ("gzip", gzip.compress(BODY) + b"more", 400, "goes on"),
        ("gzip", zlib.compress(BODY), 400, "not valid gzip"),
        ("gzip, gzip", gzip.compress(gzip.compress(BODY)), 415, "one of gzip"),
        ("br", BODY, 415, "'br'"),
    ],
    ids=["truncated", "trailing", "mislabelled", "stacked", "unknown"],
)
def test_bad_compression(server, coding, content, status, message):
    response = server.http.post(INFER, content=content, headers={"content-encoding": coding})
    assert message in refused(response, status)


def test_stalled_bodies_share_a_budget_and_hold_it_only_until_the_timeout(server):
    def stall():
        return start_request(server, f"POST {INFER}", bytes(4000), 4500, key="admin")

    with stall() as one, stall() as two:
        assert {one.recv(1000).split()[1], two.recv(1000).split()[1]} == {b"408", b"503"}
    succeeded(server.http.post(INFER, content=BODY + b" " * 3000))


def test_counts_are_bounded(server):
    server.put("m", times(1))
    assert "--max-repository-bytes" in refused(server.upload("m", ADD, {"x": bytes(16_000)}), 409)
    server.put("m", times(2))
    assert "--max-versions" in refused(server.upload("m", times(3)), 409)
    server.put("third", ADD)
    assert "--max-models" in refused(server.upload("fourth", ADD), 409)
    succeeded(server.http.delete("/v2/models/third"))

    session = succeeded(server.http.post("/v2/sessions", json={"model": "add"}))
    assert "--max-sessions" in refused(server.http.post("/v2/sessions", json={"model": "add"}), 409)
    succeeded(server.http.delete(f"/v2/sessions/{session['id']}"))

    assert "--max-upload-files" in refused(server.upload("add", ADD, dict.fromkeys("abc", b"x")))
    warmup = {"config.pbtxt": "model_warmup { count: 3 }"}
    assert "--max-warmup-runs" in refused(server.upload("add", ADD, warmup))


def test_graphs_are_bounded(server):
    chain = " ".join(f"t{n + 1} = Neg(t{n})" for n in range(21))
    long = parse(f"(float[2] t0) => (float[2] t21) {{ {chain} }}")
    assert "--max-nodes" in refused(server.upload("m", long))
    wide = parse("(float[1] x) => (float[N] y) { y = Expand(x, s) }", s=np.int64([10**12]))
    assert "--max-tensor-bytes" in refused(server.upload("m", wide))


def test_an_abandoned_upload_leaves_nothing(server):
    before = listing(server.repository)
    with start_request(server, "PUT /v2/models/m", bytes(100), 1000, key="admin"):
        wait_until(lambda: listing(server.repository) != before)
    wait_until(lambda: listing(server.repository) == before)


@pytest.mark.parametrize("path", ["systemsharedmemory/status", "logging", "trace/setting"])
def test_routes_that_would_reach_into_the_host_are_absent(server, path):
    refused(server.http.post(f"/v2/{path}"), 404)


def test_logs_and_metrics_hold_no_data_keys_or_unknown_names(server):
    server.put(
        "m", parse("(int64[N] i) => (float[N] y) { y = Gather(w, i) }", w=np.float32([1, 2]))
    )
    body, headers = request({"i": np.int64([987654321])}), {"x-request-id": "mine"}
    response = server.http.post("/v2/models/m/infer", json=body, headers=headers)
    assert "987654321" in refused(response).replace(",", "")
    assert response.headers["x-request-id"] == "mine"
    refused(server.post("no%0Asuch", ROW), 404)
    assert "such" not in server.http.get("/metrics").text

    [line] = [event for event in server.events if event.get("request_id") == "mine"]
    assert (line["path"], line["status"]) == ("/v2/models/m/infer", 400)
    assert not any(secret in server.log for secret in ("987654321", "987,654", "Bearer", "reader"))
