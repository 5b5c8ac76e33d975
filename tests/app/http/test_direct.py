"""The fast entry must really be taken. No client can tell, so this server counts ASGI's calls."""

import socket
import threading

import httpx
import pytest
import uvicorn

from app.http.direct import DirectConnection
from app.main import create_app
from app.settings import Settings
from tests.support.server import arrays, request, wait_until
from tests.support.serving import ADD, ADD_INPUTS, lay_out


@pytest.fixture
def counted(tmp_path):
    """A client, and the paths of the requests that went through ASGI."""
    lay_out(tmp_path, {"add/1/model.onnx": ADD})
    app, paths = create_app(Settings(repository=tmp_path, devices=1, api_key="key")), []

    async def counting(scope, receive, send):
        paths.append(scope.get("path"))
        await app(scope, receive, send)

    config = uvicorn.Config(
        counting, http=DirectConnection, lifespan="on", ws="none", log_config=None
    )
    server = uvicorn.Server(config)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            wait_until(lambda: server.started)
            headers = {"Authorization": "Bearer key"}
            with httpx.Client(base_url=url, headers=headers, trust_env=False) as client:
                yield client, paths
        finally:
            server.should_exit = True
            thread.join()


def test_small_inferences_skip_the_app_and_refusals_do_not(counted):
    client, paths = counted
    path, body = "/v2/models/add/infer", request(ADD_INPUTS)
    for _ in range(20):
        assert arrays(client.post(path, json=body))["sum"].tolist() == [4, 8]
    # The client writes head and body apart, and a busy machine may let the app take a slow one.
    assert paths.count(path) < 10
    paths.clear()
    assert client.post(path, json=body, headers={"Authorization": "Bearer no"}).status_code == 401
    assert paths == [path]
