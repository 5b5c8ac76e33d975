"""How long one caller's large request makes another wait for /v2/health/live.

    python -m benchmarks.neighbours

It exits with 1 if any wait is over half a second.
"""

import http.client
import json
import struct
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import onnx

from benchmarks.serving import servers
from tests.support.models import parse

MAX_WAIT_SECONDS = 0.5
NODES = 20_000
CHAIN = " ".join(f"v{at + 1} = Tanh(v{at})" for at in range(NODES))
MODELS = {
    "long": f"(float[2] v0) => (float[2] v{NODES}) {{ {CHAIN} }}",
    "sum": "(float[N] x) => (float y) { y = ReduceSum<keepdims = 0>(x) }",
    "fill": "(float[1] x, int64[1] n) => (float[N] y) { y = Expand(x, n) }",
    "echo": "(string[N] x) => (string[N] y) { y = Identity(x) }",
}
BINARY = {"parameters": {"binary_data_output": True}}


def tensor(name, datatype, size, **fields):
    return {"name": name, "datatype": datatype, "shape": [size], **fields}


def inference(model, *inputs, blob=b"", **fields):
    text = json.dumps({"inputs": inputs, **fields}).encode()
    return f"/v2/models/{model}/infer", text + blob, {"Inference-Header-Content-Length": len(text)}


def binary(model, datatype, size, blob):
    x = tensor("x", datatype, size, parameters={"binary_data_size": len(blob)})
    return inference(model, x, blob=blob, **BINARY)


def fill(value, count, **fields):
    x, n = tensor("x", "FP32", 1, data=[value]), tensor("n", "INT64", 1, data=[count])
    return inference("fill", x, n, **fields)


def requests():
    nested = tensor("x", "FP32", 6_000_000, data=[[0.5]] * 6_000_000)
    classes = [{"name": "y", "parameters": {"classification": 250_000}}]
    chat = {"model": "sum", "messages": [{"role": "user", "content": ""}] * 450_000}  # refused
    yield "6 million nested numbers in, as JSON", inference("sum", nested)
    yield "20 million numbers out, as JSON", fill(0.1, 20_000_000)
    yield "20 million infinities out, as JSON", fill("Infinity", 20_000_000)
    yield "250 MB in, as binary", binary("sum", "FP32", 62_500_000, bytes(250_000_000))
    yield "600 MB out, as binary", fill(0.1, 150_000_000, **BINARY)
    strings = (struct.pack("<I", 2) + b"ab") * 3_000_000
    yield "3 million strings in and out", binary("echo", "BYTES", 3_000_000, strings)
    yield "250,000 classes out", fill(0.1, 250_000, outputs=classes)
    yield "A chat of 450,000 messages", ("/v1/chat/completions", json.dumps(chat).encode(), {})
    for view in ("graph", "profile", "report"):
        yield f"The {view} of {NODES:,} nodes", (f"/v2/models/long/{view}?optimize=false",)
    parameters = {"config": "{}", "file:1/model.onnx": "A" * 400_000_000}
    load = json.dumps({"parameters": parameters}).encode()
    yield "A load of 400 MB in base64", ("/v2/repository/models/junk/load", load)


def ask(server, path, body=None, headers=None):
    connection = http.client.HTTPConnection(server.address, timeout=600)
    connection.request("POST" if body else "GET", path, body, headers or {})
    with connection.getresponse() as response:
        while response.read(1 << 20):
            pass
    connection.close()
    return response.status


def longest_wait(server, request):
    waits = []
    with ThreadPoolExecutor(1) as thread:
        status = thread.submit(ask, server, *request)
        while not (waits and status.done()):
            began = time.monotonic()
            ask(server, "/v2/health/live")
            waits.append(time.monotonic() - began)
            time.sleep(0.01)
    return status.result(), max(waits)


def main():
    worst = 0.0
    with tempfile.TemporaryDirectory() as scratch:
        files = {name: Path(scratch, f"{name}.onnx") for name in MODELS}
        for name, text in MODELS.items():
            onnx.save(parse(text), files[name])
        with servers.ipuserve(Path(scratch), files, "--no-enforce-memory") as server:
            print("| Request | Status | Longest wait |\n|---|---|---|")
            for title, request in requests():
                status, wait = longest_wait(server, request)
                print(f"| {title} | {status} | {wait:.2f} s |", flush=True)
                worst = max(worst, wait)
    sys.exit(worst > MAX_WAIT_SECONDS)


if __name__ == "__main__":
    main()
