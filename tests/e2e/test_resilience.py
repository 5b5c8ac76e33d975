"""A real server under overload, signals and the death of its workers."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np
import pytest

from tests.support.models import parse
from tests.support.server import Server, arrays, refused, request, wait_until
from tests.support.workloads import (
    COUNT,
    DOUBLE,
    ENDLESS,
    stopped,
    wait_for_busy,
    wait_for_queue,
    worker_pid,
)

X = {"x": np.float32([[1, 2]])}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("models"), "--max-queue", 2) as server:
        yield server


@pytest.fixture
def threads():
    with ThreadPoolExecutor(4) as threads:
        yield threads


def has_ended(pid):
    try:
        return "State:\tZ" in Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return True


def test_a_full_queue_answers_503_while_health_checks_go_on(server, threads):
    server.put("flooded", parse(DOUBLE))
    with stopped(server):
        accepted = [threads.submit(server.post, "flooded", X)]
        wait_for_busy(server)
        accepted += [threads.submit(server.post, "flooded", X) for _ in range(2)]
        wait_for_queue(server, "flooded", 2)
        response = server.post("flooded", X)
        assert "--max-queue" in refused(response, 503)
        assert int(response.headers["retry-after"]) > 0
        assert server.get("/v2/health/ready") == {"ready": True}
    assert all(arrays(call.result())["y"].tolist() == [[2, 4]] for call in accepted)


def test_queued_work_is_dropped_when_its_client_goes_or_its_timeout_passes(server, threads):
    server.put("dropped", parse(DOUBLE))
    with stopped(server):
        first = threads.submit(server.post, "dropped", X)
        wait_for_busy(server)
        assert "timeout" in refused(server.post("dropped", X, parameters={"timeout": 1000}), 503)
        with pytest.raises(httpx.ReadTimeout):
            server.http.post("/v2/models/dropped/infer", json=request(X), timeout=0.5)
        wait_for_queue(server, "dropped", 0)
    first.result()
    [stats] = server.get("/v2/models/dropped/stats")["model_stats"]
    assert stats["inference_count"] == 1


def test_a_request_survives_the_death_of_its_worker(server, threads):
    server.put("survivor", parse(DOUBLE))
    pid = worker_pid(server)
    os.kill(pid, signal.SIGSTOP)
    call = threads.submit(server.infer, "survivor", X)
    wait_for_busy(server)
    os.kill(pid, signal.SIGKILL)
    assert call.result()["y"].tolist() == [[2, 4]]
    assert worker_pid(server) != pid


def test_sigterm_finishes_what_was_accepted(tmp_path, threads):
    with Server(tmp_path) as server:
        server.put("last", parse(DOUBLE))
        pid = worker_pid(server)
        with stopped(server):
            calls = [threads.submit(server.infer, "last", X)]
            wait_for_busy(server)
            calls.append(threads.submit(server.infer, "last", X))
            wait_for_queue(server, "last", 1)
            server.process.terminate()
        assert all(call.result()["y"].tolist() == [[2, 4]] for call in calls)
        server.process.wait(60)
        assert has_ended(pid)


def test_a_busy_worker_does_not_outlive_a_server_that_is_killed(tmp_path, threads):
    with Server(tmp_path) as server:
        server.put("endless", parse(COUNT))
        pid = worker_pid(server)
        threads.submit(server.post, "endless", {"trips": np.array(ENDLESS)})
        wait_for_busy(server)
        server.process.kill()
        wait_until(lambda: has_ended(pid))
