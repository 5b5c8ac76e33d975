"""Two Ray nodes over one repository. `make test-cluster` gives this a network of its own."""

import json
import socket
import subprocess
import sys
from itertools import islice
from pathlib import Path

import httpx
import pytest

from tests.support import decoders
from tests.support.models import parse
from tests.support.server import wait_until
from tests.support.text import as_files

pytestmark = [pytest.mark.cluster, pytest.mark.filterwarnings("ignore")]

CONFIG = Path(__file__).parents[2] / "deploy" / "ray-serve.yaml"
REQUEST = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [2], "data": [1, 2]}]}


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    from ray.cluster_utils import Cluster

    interfaces = [name for _, name in socket.if_nameindex()]
    assert interfaces == ["lo"], "Ray listens on every interface: run this by `make test-cluster`"
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_SERVE_PROXY_PREFER_LOCAL_NODE_ROUTING", "0")
    monkeypatch.setenv("IPUSERVE_REPOSITORY", str(tmp_path / "models"))
    monkeypatch.setenv("IPUSERVE_ADMIN_KEY", "secret")
    monkeypatch.setenv("IPUSERVE_DEVICES", "1")
    nodes = Cluster()
    try:
        for _ in range(2):
            nodes.add_node(num_cpus=1, node_ip_address="127.0.0.1", include_dashboard=False)
        serve = Path(sys.executable).with_name("serve")
        command = [serve, "run", "--non-blocking", "--address", nodes.address, CONFIG]
        subprocess.run(command, check=True, timeout=300)
        yield nodes
    finally:
        nodes.shutdown()


def scaled_by(factor):
    constant = f"k = Constant<value_float={factor}.0>()"
    return parse(f"(float[2] x) => (float[2] y) {{ {constant} y = Mul(x, k) }}").SerializeToString()


def test_replicas_share_the_repository_and_outlive_each_other(cluster):
    admin = {"Authorization": "Bearer secret"}
    with httpx.Client(base_url="http://127.0.0.1:8000/v2", timeout=60) as client:

        def answers(path, count=40):
            """Ray picks a replica at random, so this many requests reach both."""
            replies = [client.post(path, json=REQUEST) for _ in range(count)]
            return {
                tuple(r.json()["outputs"][0]["data"]) if r.is_success else r.status_code
                for r in replies
            }

        def runs_by_device():
            replies = [client.get("/devices") for _ in range(40)]
            devices = [d for r in replies if r.is_success for d in r.json()["devices"]]
            return {device["pid"]: device["cache_hits"] for device in devices}

        wait_until(lambda: len(runs_by_device()) == 2, 120)
        assert client.put("/models/m", content=scaled_by(2)).status_code in (401, 403)
        assert client.put("/models/m", content=scaled_by(2), headers=admin).status_code == 201
        assert answers("/models/m/infer") == {(2, 4)}
        assert [runs > 0 for runs in runs_by_device().values()] == [True, True]

        session = client.post("/sessions", json={"model": "m"}, headers=admin).json()["id"]
        assert client.put("/models/m", content=scaled_by(3), headers=admin).status_code == 201
        assert answers("/models/m/infer") == {(3, 6)}
        assert answers(f"/sessions/{session}/run") == {(2, 4)}

        assert client.delete("/models/m/versions/2", headers=admin).is_success
        assert answers("/models/m/versions/2/infer") == {404}

        [second] = cluster.worker_nodes
        cluster.remove_node(second, allow_graceful=False)
        # A replica outlives its node for a moment, and its answers would prove nothing.
        wait_until(lambda: len(runs_by_device()) == 1, 120)
        wait_until(lambda: answers("/models/m/infer") == {(2, 4)}, 120)
        assert len(runs_by_device()) == 1


def test_a_completion_arrives_through_the_proxy_while_it_is_generated(cluster):
    folder = {
        "model.onnx": decoders.scripted_decoder({0: 1, 1: 2, 2: 0}, 3),
        "tokenizer.json": decoders.piece_tokenizer(["x", "y", "z"]),
        "config.json": {"max_position_embeddings": 1 << 20},
    }
    files = [("file", part) for part in as_files(folder).items()]
    # It would take many minutes to end, so a proxy that held the reply back would time out.
    asked = {"model": "m", "prompt": "x", "temperature": 0, "max_tokens": 1_000_000, "stream": True}
    admin = {"Authorization": "Bearer secret"}
    with httpx.Client(base_url="http://127.0.0.1:8000", timeout=60) as client:
        wait_until(lambda: client.get("/v2/health/ready").is_success, 120)
        assert client.put("/v2/models/m", files=files, headers=admin).status_code == 201
        with client.stream("POST", "/v1/completions", json=asked) as reply:
            events = (line.removeprefix("data: ") for line in reply.iter_lines() if line)
            pieces = [json.loads(event)["choices"][0]["text"] for event in islice(events, 6)]
        assert pieces == list("yzxyzx")

        def cache_bytes():
            replies = [client.get("/v2/devices").json() for _ in range(40)]
            return {reply["devices"][0]["memory"]["cache_bytes"] for reply in replies}

        wait_until(lambda: cache_bytes() == {0})  # hanging up ends it
