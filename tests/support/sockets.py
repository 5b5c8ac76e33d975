"""HTTP by hand, for tests of what a client library would not send."""

import json
import socket
from contextlib import contextmanager
from email import message_from_bytes

from tests.support.server import request
from tests.support.serving import ADD_INPUTS


def text(inputs=ADD_INPUTS, *headers, model="add", **fields):
    body = json.dumps(request(inputs, **fields))
    head = [f"POST /v2/models/{model}/infer HTTP/1.1", "Host: localhost", *headers]
    return "\r\n".join([*head, f"Content-Length: {len(body)}", "", body]).encode()


@contextmanager
def connected(server):
    """A function that sends bytes, and one that reads the next answer."""
    host, port = server.address.split(":")
    with socket.create_connection((host, int(port)), 60) as peer, peer.makefile("rb") as answers:
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

        def read():
            if not (status := answers.readline()):
                return None
            headers = message_from_bytes(b"".join(iter(answers.readline, b"\r\n")))
            return (
                int(status.split()[1]),
                dict(headers),
                answers.read(int(headers["content-length"])),
            )

        yield peer.sendall, read


def values(answer):
    status, _, body = answer
    assert status == 200, body
    return json.loads(body)["outputs"][0]["data"]
