"""Clients that offer an upgrade, pipeline, idle or never finish their headers."""

import json
import subprocess
import time
from contextlib import suppress

import numpy as np
import pytest

from app.http.connection import MAX_HEADER_BYTES
from app.settings import Settings
from tests.support.server import Server, request, wait_until
from tests.support.serving import ADD, ADD_INPUTS, HOLDING, ROW, metric, times
from tests.support.sockets import connected, text, values
from tests.support.workloads import wait_for_queue

OFFER = ("Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: AAMAAABk")


def test_curl_may_offer_http2(server):
    url, body = f"{server.url}/v2/models/add/infer", json.dumps(request(ADD_INPUTS))
    reply = subprocess.check_output(["curl", "-s", "--noproxy", "*", "--http2", url, "-d", body])
    assert json.loads(reply)["outputs"][0]["data"] == [4, 8]


def test_an_offer_is_ignored_however_the_request_is_cut(server):
    whole = text(ADD_INPUTS, *OFFER)
    end_of_head = whole.index(b"\r\n\r\n") + 4
    with connected(server) as (send, read):
        for cut in (0, 70, end_of_head - 1, end_of_head, end_of_head + 9):
            send(whole[:cut])
            time.sleep(0.02)
            send(whole[cut:])
            assert values(read()) == [4, 8]
        send(whole * 3)
        assert [values(read()) for _ in range(3)] == [[4, 8]] * 3
        send(text(ADD_INPUTS, "Connection: Upgrade, close", "Upgrade: websocket"))
        assert values(read()) == [4, 8] and read() is None
    assert "upgrade" not in server.log.lower()


def test_an_upload_in_chunks_may_offer_it_too(server, name):
    headers = dict(line.split(": ") for line in OFFER)
    chunks = iter([ADD.SerializeToString()])
    assert server.http.put(f"/v2/models/{name}", content=chunks, headers=headers).status_code == 201


def test_connect_is_refused(server):
    with connected(server) as (send, read):
        send(b"CONNECT /v2 HTTP/1.1\r\nUpgrade: h2c\r\n\r\n")
        assert read()[0] == 405


def test_a_client_that_pipelines_and_leaves_is_dropped_in_silence(tmp_path):
    with Server(tmp_path) as server:
        server.put("held", times(2), {"config.pbtxt": HOLDING.format("")})
        with connected(server) as (send, _):
            send(text(ROW, model="held") * 2)
            wait_for_queue(server, "held", 1)
        wait_until(lambda: metric(server, "nv_inference_request_failure", reason="CANCELED"), 10)
        server.infer("held", {"x": np.ones((4, 3), np.float32)})
        assert "traceback" not in server.log


def test_an_idle_connection_outlasts_a_balancers_minute():
    assert Settings().keep_alive_timeout > 60


def test_headers_without_end_are_refused(server):
    with connected(server) as (send, read), suppress(ConnectionError):
        send(b"GET /v2 HTTP/1.1\r\nCookie: " + b"x" * MAX_HEADER_BYTES)
        assert read()[0] == 400
    assert "headers are over" in server.log


@pytest.mark.parametrize("kind", ["src", "href"])
def test_the_docs_page_needs_only_this_server(server, kind):
    page = server.http.get("/docs").text
    links = [part.split('"')[0] for part in page.split(f'{kind}="')[1:]]
    assert links and all(link.startswith("/") for link in links)
    assert all(server.http.get(link).status_code == 200 for link in links)
