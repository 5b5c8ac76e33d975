"""Models and folders for tests of the server."""

import os
import socket

import numpy as np

from tests.support.models import parse

ADD = parse("(float[2] a, float[2] b) => (float[2] sum) { sum = Add(a, b) }")
ADD_INPUTS = {"a": np.float32([1, 3]), "b": np.float32([3, 5])}
ROW = {"x": np.float32([[1, 2, 3]])}

# A request waits until four rows are there, so a test decides when the queue moves.
HOLDING = "max_batch_size: 4 dynamic_batching {{ max_queue_delay_microseconds: 600000000 {} }}"


def times(factor):
    return parse("(float[N,3] x) => (float[N,3] y) { y = Mul(x, k) }", k=np.float32(factor))


def factor_of(server, model):
    """Which `times` model answers."""
    return server.infer(model, ROW)["y"][0, 0]


def listed(server, name):
    [model] = [model for model in server.get("/v2/models")["models"] if model["name"] == name]
    return model


def promote(server, name, version):
    return server.http.post(f"/v2/models/{name}/versions/{version}/promote")


def lay_out(folder, files):
    """Write text, bytes and models under their relative names."""
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        data = content.encode() if isinstance(content, str) else content
        (folder / name).write_bytes(data if isinstance(data, bytes) else data.SerializeToString())


def listing(folder):
    """Unlike `rglob`, this survives the server removing a folder meanwhile."""
    return sorted(
        os.path.relpath(f"{parent}/{name}", folder)
        for parent, folders, files in os.walk(folder)
        for name in folders + files
    )


def start_request(server, line, body, length=None, key="none"):
    """A connection on which a request has been sent, or begun if `length` promises more."""
    host, port = server.address.split(":")
    connection = socket.create_connection((host, int(port)), timeout=60)
    head = f"{line} HTTP/1.1\r\nHost: {host}\r\nAuthorization: Bearer {key}\r\n"
    head += f"Content-Length: {length or len(body)}\r\n\r\n"
    connection.sendall(head.encode() + body)
    return connection


def metric(server, name, **labels):
    lines = server.http.get("/metrics").text.splitlines()
    wanted = [f"{name}{{", *(f'{key}="{value}"' for key, value in labels.items())]
    values = [float(line.split()[-1]) for line in lines if all(part in line for part in wanted)]
    assert values, f"no sample of {name} has {labels}"
    return sum(values)


def waiting(server, model):
    return metric(server, "nv_inference_pending_request_count", model=model)
