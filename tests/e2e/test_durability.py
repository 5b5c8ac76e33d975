"""Crashes, restarts, full disks, and two servers on one folder."""

import json
import resource
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from select import select

import numpy as np

from tests.support.server import Server, arrays, refused, request, succeeded, wait_until
from tests.support.serving import ADD_INPUTS, ROW, factor_of, listing, start_request, times, waiting

FIXTURE = Path(__file__).with_name("repository-format-1")


def test_a_crash_keeps_what_was_answered_and_nothing_else(tmp_path):
    with Server(tmp_path) as server:
        server.put("m", times(2), optimize=False)
        server.put("m", times(3))
        session = succeeded(server.http.post("/v2/sessions", json={"model": "m", "version": "1"}))
        succeeded(server.http.delete("/v2/models/m/versions/2"))
        before = listing(tmp_path)
        with start_request(server, "PUT /v2/models/m", bytes(100), 1000):
            wait_until(lambda: list(tmp_path.glob(".staging-*/files/model.onnx")))
            server.process.kill()
            server.process.wait()

    with Server(tmp_path) as server:
        assert listing(tmp_path) == before
        assert server.get(f"/v2/sessions/{session['id']}") == session
        assert factor_of(server, "m") == 2
        repeat = server.upload("m", times(2), optimize=False)
        assert (repeat.status_code, repeat.json()["version"]) == (200, "1")

        # To the server, a cap on the size of its files looks like a full disk.
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (100_000, 100_000))
        assert "nothing was changed" in refused(server.upload("m", bytes(200_000)), 507)
        assert listing(tmp_path) == before
        assert server.put("m", times(4)) == "3"

        # Room for the model, but none to tell other servers of it.
        with (tmp_path / ".ipuserve" / "changes").open("a") as journal:
            journal.write("\n" * 100_000)
        before = listing(tmp_path)
        assert "nothing was changed" in refused(server.upload("m", times(5)), 507)
        assert listing(tmp_path) == before


def test_the_first_format_still_opens_and_sigterm_finishes_what_was_accepted(tmp_path):
    """The fixture is what release 0.1 wrote. Never regenerate it: add another beside it."""
    shutil.copytree(FIXTURE, tmp_path, dirs_exist_ok=True)
    with Server(tmp_path) as server:
        assert server.infer("add", ADD_INPUTS)["sum"].tolist() == [4, 8]
        assert server.get("/v2/models/scale")["versions"] == ["1", "2"]
        assert factor_of(server, "scale/versions/1") == 2
        outputs = [{"name": "y", "parameters": {"classification": 1}}]
        assert server.infer("scale", ROW, outputs=outputs)["y"].tolist() == [["9.000000:2:cat"]]
        [session] = (path.stem for path in tmp_path.glob(".ipuserve/sessions/*"))
        assert server.get(f"/v2/sessions/{session}")["options"]["optimize"] is False
        step = request({"x": np.ones((2, 1, 3), np.float32)})
        summed = arrays(server.http.post(f"/v2/sessions/{session}/run", json=step))
        assert summed["y"].tolist() == [[4, 4, 4]]

        config = "max_batch_size: 2 dynamic_batching { max_queue_delay_microseconds: 2000000 }"
        assert server.put("scale", times(5), {"config.pbtxt": config}) == "4"
        body = json.dumps(request(ROW)).encode()
        with start_request(server, "POST /v2/models/scale/infer", body) as connection:
            # On a slow machine the delay may pass between two looks at the queue.
            wait_until(lambda: waiting(server, "scale") or select([connection], [], [], 0)[0])
            server.process.terminate()
            with connection.makefile("rb") as reply:
                assert b"[5.0,10.0,15.0]" in reply.read()
        assert server.process.wait(60) == 0


def test_two_servers_share_one_folder(tmp_path):
    with Server(tmp_path) as one, Server(tmp_path) as two:
        assert one.put("m", times(2)) == "1"
        assert factor_of(two, "m") == 2
        assert two.put("m", times(3)) == "2"
        assert factor_of(one, "m") == 3

        created = succeeded(one.http.post("/v2/sessions", json={"model": "m"}))
        session = f"/v2/sessions/{created['id']}"
        assert arrays(two.http.post(f"{session}/run", json=request(ROW)))["y"][0, 0] == 3
        refused(two.http.delete("/v2/models/m"), 409)
        succeeded(two.http.delete(session))
        refused(one.http.post(f"{session}/run", json=request(ROW)), 404)

        succeeded(one.http.delete("/v2/models/m/versions/2"))
        assert factor_of(two, "m") == 2
        succeeded(two.http.delete("/v2/models/m"))
        assert one.get("/v2/models") == {"models": []}

        with ThreadPoolExecutor(6) as threads:
            versions = list(threads.map(lambda k: (one, two)[k % 2].put("m", times(k)), range(6)))
        assert sorted(versions) == list("345678")
        for replica in (one, two):
            assert [factor_of(replica, f"m/versions/{v}") for v in versions] == list(range(6))


def test_an_upload_that_repeats_a_version_of_the_first_format_is_that_version(tmp_path):
    shutil.copytree(FIXTURE, tmp_path, dirs_exist_ok=True)
    with Server(tmp_path) as server:
        assert server.put("add", (FIXTURE / "add/1/model.onnx").read_bytes()) == "1"
